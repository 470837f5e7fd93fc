"""Agreement with the imagecorruptions package, and speed beside it, on one thread.

pip install --no-deps imagecorruptions opencv-python-headless
python benchmarks/corruptions.py photos/ --images 8
"""

import argparse
import functools
import math
import sys
import time
import types
import warnings
from unittest import mock

import numpy as np
import skimage.filters
import torch

import bandprobe as bp
from bandprobe.core.memory import reusing_memory
from bandprobe.core.randomness import Draws
from bandprobe.corruption.suite import SEVERITIES, Suite

# These draw their random numbers in another way than the package does, so only their statistics can agree.
BY_STATISTICS = {"shot_noise", "impulse_noise", "glass_blur"}


class Tape:
    """Hands the package its random numbers, and then plays them back in the place of one image's `Draws`."""

    keys = torch.zeros(1)

    def __init__(self):
        self.numbers, self.generator = [], np.random.default_rng(0)

    def recording(self):
        def normal(loc=0.0, scale=1.0, size=()):
            values = self.generator.standard_normal(size)
            self.numbers.append((values.transpose(2, 0, 1) if values.ndim == 3 else values).ravel())
            return loc + scale * values

        def uniform(low, high, size=()):
            self.numbers.append((values := self.generator.random(size)).ravel())
            return low + (high - low) * values

        return mock.patch.multiple(np.random, normal=normal, uniform=uniform)

    def fork(self, *labels):
        return self

    def uniform(self, *shape):
        taken, *self.numbers = np.split(np.concatenate(self.numbers), [math.prod(shape)])
        return torch.from_numpy(taken).float().view(1, *shape)

    normal = uniform


def peer():
    """The package, with the three things that it needs of older NumPy, scikit-image and setuptools."""
    np.float_, gaussian = np.float64, skimage.filters.gaussian

    @functools.wraps(gaussian)
    def old_gaussian(*arguments, multichannel=False, **options):
        return gaussian(*arguments, channel_axis=-1 if multichannel else None, **options)

    skimage.filters.gaussian = old_gaussian
    sys.modules.setdefault("pkg_resources", types.SimpleNamespace(resource_filename=None))
    with warnings.catch_warnings(action="ignore"):
        import cv2
        import imagecorruptions
    cv2.setNumThreads(1)
    return imagecorruptions.corrupt


def as_bytes(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def statistics(corrupted, clean):
    """The mean, the size of the change, and the size of the steps between neighbours, in grey levels."""
    corrupted = corrupted.astype(np.float64)
    steps = [np.abs(np.diff(corrupted, axis=axis)).mean() for axis in (1, 2)]
    return np.array([corrupted.mean(), np.sqrt(np.square(corrupted - clean).mean()), *steps])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--only", nargs="+", default=["all"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    np.random.seed(0)
    corrupt, suite = peer(), Suite.of(options.only, SEVERITIES, "imagenet")
    images = bp.load_data(options.data, size=options.size, limit=options.images).peek(options.images).images
    clean = as_bytes(images)

    print(f"{'':18} {'theirs, ms':>10} {'ours, ms':>9} {'times':>6}  agreement at worst, in grey levels")
    times = {}
    for name in suite.names:
        spent, gaps, draws = np.zeros(2), [], Draws.of(0, torch.arange(len(images)))
        for severity in SEVERITIES:
            suite.corrupted(images, name, severity, draws)  # builds its tables
            started = time.process_time()
            theirs = np.stack([corrupt(image, severity, name) for image in clean])
            between = time.process_time()
            ours = suite.corrupted(images, name, severity, draws)
            spent += between - started, time.process_time() - between
            if name in BY_STATISTICS:
                gaps.append(np.abs(statistics(as_bytes(ours), clean) - statistics(theirs, clean)))
                continue
            for image, pixels in zip(images, clean, strict=True):
                with (tape := Tape()).recording():
                    wanted = corrupt(pixels, severity, name)
                gap = np.abs(as_bytes(suite.corrupted(image[None], name, severity, tape))[0].astype(int) - wanted)
                gaps.append([gap.mean(), gap.max()])
        times[name], worst = 1000 * spent / (len(clean) * len(SEVERITIES)), np.max(gaps, 0)
        if name in BY_STATISTICS:
            agreement = f"mean {worst[0]:.2f}, size of change {worst[1]:.2f}, roughness {worst[2:].max():.2f}"
        else:
            agreement = f"pixels differ by {worst[0]:.2f} on average and {worst[1]:.0f} at most"
        print(line(name, times[name]), agreement, flush=True)
    print(line("all", sum(times.values())))
    print(line("without glass_blur", sum(each for name, each in times.items() if name != "glass_blur")))


def line(name, times):
    return f"{name:18} {times[0]:10.2f} {times[1]:9.2f} {times[0] / times[1]:6.1f} "


if __name__ == "__main__":
    with reusing_memory():  # as in every run
        main()
