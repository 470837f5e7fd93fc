"""The white-box sweep of Sharma et al.'s Figure 2 beside a loop over torchattacks, and a store of a million rows."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchattacks
from timing import data_folder, hardware, measured

import bandprobe as bp

EPS, PEER_BATCH = 16 / 255, 4
BANDS = ["none", *(f"{family}({n})" for family in ("low", "high", "mid", "random") for n in (192, 96, 48, 24))]


class Masked(torch.nn.Module):
    def __init__(self, model, clean, band):
        super().__init__()
        self.model, self.clean, self.band = model, clean, band

    def forward(self, x):
        return self.model(self.filtered(x))

    def filtered(self, x):
        return self.clean + self.band(x - self.clean) if self.band else x


def with_torchattacks(model, images, labels, band, steps):
    right = 0
    for x, y in zip(images.split(PEER_BATCH), labels.split(PEER_BATCH), strict=True):
        masked = Masked(model, x, None if band == "none" else bp.build(band)).eval()
        crafted = torchattacks.MIFGSM(masked, eps=EPS, alpha=EPS / steps, steps=steps)(x, y)
        with torch.no_grad():
            judged = (x + (masked.filtered(crafted) - x).clamp(-EPS, EPS)).clamp(0, 1)
            right += int((model(judged).argmax(1) == y).sum())
    return right / len(images)


def sweep(folder, count):
    model = bp.load_model("timm/resnet18.a1_in1k")
    batch = bp.load_data(data_folder() / "nips2017/dev_dataset.csv", model).peek(count)
    study = {"data": (batch.images, batch.labels), "names": {"net": model}, "models": "net", "eps": EPS}
    started = time.perf_counter()
    cells = bp.run({**study, "attacks": ["mim(1)", "mim(10)"], "bands": BANDS}, folder, device="cpu").cells()
    ours, started = time.perf_counter() - started, time.perf_counter()
    left = [with_torchattacks(model, batch.images, batch.labels, band, steps) for steps in (1, 10) for band in BANDS]
    theirs = time.perf_counter() - started
    print(f"34 cells of {count} images: {ours:.0f} s against {theirs:.0f} s, {theirs / ours:.1f} times as fast")
    print(f"mean accuracy left: {cells['robust_accuracy'].mean():.1%} against {sum(left) / len(left):.1%}")


def store(folder, _):
    images = torch.rand(1000, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 10)).eval()
    bands = [f"{family}({n})" for family in ("low", "high", "mid", "random") for n in (2, 4, 6, 8, 12)]
    study = {"data": images, "names": {"net": model}, "models": "net", "attacks": "fgsm", "bands": bands}
    study |= {
        "eps": [level / 255 for level in range(1, 11)],
        "defenses": ["none", *(f"bit_depth({n})" for n in range(4, 8))],
    }
    bp.run({**study, "sources": "grey-box", "shard": 1000}, folder, device="cpu")
    work = "import sys, bandprobe as bp; s = bp.load_study(sys.argv[1]); s.report(); assert len(s.per_image()) == 10**6"
    taken, memory, _ = measured(sys.executable, "-c", work, folder)
    print(f"1,000 cells of 1,000 images: opened, reported and loaded in {taken:.0f} s and {memory:.0f} MB")


def main():
    parts = {"sweep": sweep, "store": store}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--images", type=int, default=16)
    options = parser.parse_args()
    print(hardware())
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](Path(folder), options.images)


if __name__ == "__main__":
    main()
