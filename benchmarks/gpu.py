"""The CUDA tests and the main benchmarks, as a table for the manual. It needs no data and no network.

The images are crops of the photographs that come with scikit-image, and their labels are the model's own answers.
It exits with 1 if a test fails, or if TF32 or half precision changes a verdict.
"""

import argparse
import functools
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import skimage.data
import torch
import torchattacks
import torchvision
from pyautoattack import AutoAttack
from torchvision.transforms import v2

import bandprobe as bp
from bandprobe.views import accelerated

EPS, TOLERANCE = 4 / 255, 0.002
TEST_SECONDS = 300


def crops(count, side, device):
    torch.manual_seed(0)
    names, crop = ("astronaut", "chelsea", "coffee", "rocket"), v2.RandomResizedCrop(side, (0.05, 1.0))
    photos = [torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) for name in names]
    return torch.stack([crop(photos[number % len(photos)]) for number in range(count)]).to(device) / 255


def timed(work, device, warm_up=True):
    for _ in range(1 + warm_up):
        torch.get_device_module(device).synchronize()
        started, result = time.perf_counter(), work()
        torch.get_device_module(device).synchronize()
    return time.perf_counter() - started, result


def row(work, ours, peer="", theirs=None, note=""):
    beside = f"{peer}: {theirs / ours:.1f} times as long" if peer else ""
    print(f"| {work} | {ours:.3g} s | {beside} | {note} |", flush=True)


def allow_tf32(allowed):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


@torch.no_grad()
def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


def precisions_agree(model, x, y, device):
    """Each run's images are judged again in full precision, and must do as well as those of the run in it."""
    figures = []
    for tf32, half in ((False, False), (True, False), (False, True), (True, True)):
        allow_tf32(tf32)
        with mock.patch.object(accelerated, "DEVICES", ("cuda",) * half):
            taken, result = timed(lambda: bp.evaluate(model, (x, y), bp.Threat(EPS), device=device), device)
        allow_tf32(False)
        figures += [result.robust_accuracy, accuracy(model, result.adversarial.to(device), y)]
        name = f"`auto`, {len(x):,} images, TF32 {'on' if tf32 else 'off'}, half precision {'on' if half else 'off'}"
        row(name, taken, note="{:.1%}, and judged again {:.1%}".format(*figures[-2:]))
    return max(figures) - min(figures) <= TOLERANCE + 1e-6


def beside_peers(model, x, y, device, share):
    ours, result = timed(lambda: bp.evaluate(model, (x, y), bp.Threat(EPS), device=device), device)
    peer = AutoAttack(model, norm="Linf", eps=EPS, version="standard", device=device, seed=0)
    theirs, images = timed(lambda: peer.run_standard_evaluation(x, y, batch_size=len(x))[0], device, warm_up=False)
    row("`auto`", ours, "AutoAttack", theirs, f"{result.robust_accuracy:.1%} against {accuracy(model, images, y):.1%}")

    resnet = torchvision.models.resnet50().eval().to(device)
    large = crops(max(2, int(128 * share)), 224, device)
    labels = torch.zeros(len(large), dtype=torch.long, device=device)
    mim = torchattacks.MIFGSM(resnet, EPS, EPS / 10, 10)
    ours, _ = timed(lambda: bp.craft(resnet, (large, labels), bp.Threat(EPS), attack="mim", device=device), device)
    batches = (list(zip(large.split(size), labels.split(size), strict=True)) for size in (32, 128))
    theirs = min(timed(lambda each=each: [mim(*batch) for batch in each], device)[0] for each in batches)
    row(f"MIM-10, ResNet-50, {len(large)} images", ours, "torchattacks", theirs)

    attacks = bp.attacker(model, bp.Threat(EPS), "pgd(steps=3)"), torchattacks.PGD(model, EPS, EPS / 2, 3)
    ours, theirs = (timed(lambda f=f: [f(x[:64], y[:64]) for _ in range(20)], device)[0] for f in attacks)
    row("`attacker`, PGD-3, 20 batches", ours, "torchattacks", theirs)


def alone(model, x, y, device):
    few = x[: max(2, len(x) // 10)]
    row(f"Distances, {len(x):,} images", timed(lambda: bp.evaluate(model, (x, y), device=device), device, False)[0])
    proof = functools.partial(bp.certify, "builtin:cifar10-gaussian", few, 0.25, device=device)
    row(f"`certify`, {len(few)} images", timed(proof, device, False)[0])
    purifier = bp.build("pixeldefend").to(device)
    with torch.no_grad():
        ours, forward = (timed(functools.partial(work, x), device)[0] for work in (purifier, purifier.bits_per_dim))
    row("PixelDefend", ours, note=f"{ours / forward:.1f} forward passes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu, with a few images, tries out the script itself")
    parser.add_argument("--images", type=int, default=1000)
    options = parser.parse_args()
    if (device := options.device) == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", Path(__file__).parents[1] / "tests"]
    passed = device != "cuda" or subprocess.run(tests, timeout=TEST_SECONDS, check=False).returncode == 0
    print(f"\n{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}\n")
    print("| Work | Time | Peer | Figure |\n|---|---|---|---|")
    allow_tf32(False)
    model, x = bp.load_model("builtin:cifar10-pgd").to(device), crops(options.images, 32, device)
    y = model(x).argmax(1)
    agree = precisions_agree(model, x, y, device)
    torch.backends.cudnn.allow_tf32 = True  # torch's default
    beside_peers(model, x, y, device, options.images / 1000)
    alone(model, x, y, device)
    outcome = "not run" if device != "cuda" else "passed" if passed else "FAILED"
    print(f"\nTests: {outcome}. Precision: {'no verdict changed' if agree else 'A VERDICT CHANGED'}.")
    sys.exit(not (passed and agree))


if __name__ == "__main__":
    main()
