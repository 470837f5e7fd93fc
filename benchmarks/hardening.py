"""Fine-tunes ResNet-18 on a few CIFAR-10 images, hardens it with default settings, and prints before and after.

python benchmarks/hardening.py cifar10_test.npz --out runs/hardening
"""

import argparse
import time
from pathlib import Path

import numpy as np
import timm
import torch
from torchvision.transforms import Normalize

import bandprobe as bp

CLASSES, TRAINING, TEST = [2, 8, 9], 600, 300  # bird, ship and truck
VARIANTS = {
    "adversarial": ("adversarial", {}),
    "trades": ("trades", {}),
    "average": ("adversarial", {"average": True}),
    "fourier_noise": ("standard", {"fourier_noise": 0.1}),
}


def resnet():
    """With no input size of its own, so that it takes the 32 pixels as they are."""
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(CLASSES))
    return torch.nn.Sequential(Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), network).eval()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", help="an .npz of CIFAR-10 images x and labels y")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    torch.manual_seed(0)
    with np.load(options.data) as arrays:
        chosen = np.flatnonzero(np.isin(arrays["y"], CLASSES))[: TRAINING + TEST]
        x, y = arrays["x"][chosen], np.searchsorted(CLASSES, arrays["y"][chosen])
    data, test = (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:])
    tuned = bp.load_model(resnet(), weights=bp.train("standard", data, options.out / "tuned", model=resnet()))
    for name in options.only:
        (recipe, settings), started = VARIANTS[name], time.process_time()
        change = bp.load_result(bp.train(recipe, data, options.out / name, model=tuned, test=test, **settings))
        clean = change.summary["parts"][0]
        print(f"{name}: {change.verdict} Clean: {clean['first']:.1%} to {clean['second']:.1%}.", end=" ")
        print(f"{time.process_time() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
