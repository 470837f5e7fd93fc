"""`certify` beside the fixed test of Cohen et al. with 100,000 draws, and beside ART's time for that test.

The fixed test is written out here. It skips the images whose first 100 votes pick a wrong class, which changes none of
its figures, and its passes are counted without them. ART spends the same on every image, so it is timed on a few.
"""

import argparse
import time

import numpy as np
import scipy.stats
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from timing import hardware, named_model, reference_models

import bandprobe as bp

DRAWS, SELECTION, ALPHA, BATCH = 100_000, 100, 0.001, 200


@torch.no_grad()
def fixed_radii(model, x, y, sigma):
    """Each image's certified radius, and how many images needed the draws. They share their noise, to save time."""
    torch.manual_seed(0)
    noise = sigma * torch.randn(SELECTION, *x.shape[1:])
    rows = [row for row in range(len(x)) if model(x[row] + noise).argmax(1).mode().values == y[row]]
    hits = np.zeros(len(x))
    for _ in range(DRAWS // BATCH):
        noise = (sigma * torch.randn(BATCH, *x.shape[1:])).contiguous(memory_format=torch.channels_last)
        for row in rows:
            hits[row] += int((model(noise + x[row]).argmax(1) == y[row]).sum())
    lower = np.nan_to_num(scipy.stats.beta.ppf(ALPHA, hits, DRAWS - hits + 1))
    return sigma * scipy.stats.norm.ppf(lower), len(rows)


def art_seconds(model, x, sigma):
    smoothed = PyTorchRandomizedSmoothing(
        model, torch.nn.CrossEntropyLoss(), x.shape[1:], 10, device_type="cpu", sample_size=SELECTION, scale=sigma,
        alpha=ALPHA,
    )  # fmt: skip
    started = time.process_time()
    for image in x:
        smoothed.certify(image[None].numpy(), n=DRAWS, batch_size=BATCH)
    return (time.process_time() - started) / len(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="cifar_resnet2b")
    parser.add_argument("--sigma", type=float, default=0.125)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--art-images", type=int, default=2)
    options = parser.parse_args()
    model, (x, y) = named_model(options.model), reference_models().images("cifar10_test", options.images)
    print(hardware())
    started = time.process_time()
    result = bp.certify(model, (x, y), options.sigma, device="cpu")
    ours, passes = (time.process_time() - started) / len(x), sum(result.summary["passes"].values()) / len(x)
    theirs = art_seconds(model, x[: options.art_images], options.sigma)
    print(f"CPU seconds per image, with the attack: {ours:.3g}. ART: {theirs:.3g}, or {theirs / ours:.0f} times that")
    print(f"Passes per image: {passes:,.0f}, of which {result.summary['votes_per_image']:,.0f} votes", flush=True)
    radii, tested = fixed_radii(model, x, y, options.sigma)
    print(f"The fixed test: {DRAWS:,} per image, or {DRAWS * tested / len(x):,.0f} if it skips the wrong ones")
    for radius in result.summary["settings"]["radii"]:
        proven, attacked = result.bounds_at(radius)
        print(
            f"Radius {radius}: proven {proven:.1%}, fixed test {(radii > radius).mean():.1%}, attacked {attacked:.1%}"
        )


if __name__ == "__main__":
    main()
