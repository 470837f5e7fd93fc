"""The images and networks that the cases are built from."""

from pathlib import Path

import numpy as np
import torch

import bandprobe as bp

IMAGES = Path(__file__).resolve().parents[2] / "tests" / "released" / "0.1.0" / "images.npz"
MOST_ATTACKED = 48


def labelled_images():
    with np.load(IMAGES) as arrays:
        return torch.from_numpy(arrays["x"]).permute(0, 3, 1, 2).contiguous() / 255, torch.from_numpy(arrays["y"])


def spare_images():
    """Images and labels that no case is attacked on, for a defence to fit or calibrate with."""
    x, y = labelled_images()
    return x[MOST_ATTACKED:].clone(), y[MOST_ATTACKED:].clone()


def spare_patches(side):
    """Every square patch of the spare images, one per row."""
    return torch.nn.functional.unfold(spare_images()[0], side).transpose(1, 2).flatten(0, 1)


def shipped(name):
    return bp.load_model(f"builtin:cifar10-{name}").eval().requires_grad_(False)


def features(net, x):
    """What a shipped network's last layer receives."""
    return net.network.features((x - net.mean) / net.std).mean((2, 3))


def replace_relus(net, make):
    for name, module in list(net.named_modules()):
        if isinstance(module, torch.nn.ReLU):
            net.set_submodule(name, make())
    return net.eval()


def seeded(seed):
    return torch.Generator().manual_seed(seed)
