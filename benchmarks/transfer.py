"""How often images crafted on one ImageNet model fool the others: `auto` beside torchattack's strongest attacks.

    python benchmarks/transfer.py [--count 64] [--bfloat16] [--only ATTACK ...] [--sources MODEL ...]

The recipe was tuned on photographs 101 to 132 of the NeurIPS 2017 set, and this starts from the first.
Results are kept block by block, so a run resumes.
"""

import argparse
import csv
import functools
import itertools
import json
import time
from pathlib import Path

import numpy as np
import timm
import torch
import torchattack
from PIL import Image
from timing import data_folder
from torch import nn

import bandprobe as bp

EPS, SIDE, BLOCK = 16 / 255, 224, 4
MODELS = {
    "ResNet-18": "timm/resnet18.a1_in1k",
    "ResNet-50": "timm/resnet50.a1_in1k",
    "ViT-B": "google/vit-base-patch16-224",
    "Inception-v4": "timm/inception_v4.tf_in1k",
}
SOURCES = ("ResNet-18", "ResNet-50")


def photographs(folder, rows):
    """The photographs at 224 px, and their labels."""
    with (folder / "nips2017/dev_dataset.csv").open(encoding="utf-8") as file:
        table = list(csv.DictReader(file))[rows]
    paths = (next((folder / "nips2017/images").glob(f"{row['ImageId']}.*")) for row in table)
    pixels = np.stack([Image.open(path).convert("RGB").resize((SIDE, SIDE), Image.BILINEAR) for path in paths])
    labels = torch.tensor([int(row["TrueLabel"]) - 1 for row in table])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255, labels


class Source(nn.Module):
    """The network that every attack differentiates, with its batch norms folded in to save time."""

    def __init__(self, name, dtype):
        super().__init__()
        self.network, self.dtype = timm.create_model(MODELS[name].removeprefix("timm/"), pretrained=True).eval(), dtype
        for parent in list(self.network.modules()):
            for (first, convolution), (second, norm) in itertools.pairwise(list(parent.named_children())):
                if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(parent, first, nn.utils.fuse_conv_bn_eval(convolution, norm))
                    setattr(parent, second, nn.Identity())
        self.network.requires_grad_(False).to(dtype, memory_format=torch.channels_last)
        self.mean, self.std = (torch.tensor(self.network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def forward(self, images):
        return self.network(((images - self.mean) / self.std).to(self.dtype, memory_format=torch.channels_last)).float()


def ours(attack):
    # As a bare function, the source gets no faster copy than the peers have.
    return lambda source, x, y: bp.craft(source.forward, (x, y), bp.Threat(EPS), attack=attack, device="cpu")


def peer(kind):
    def craft(source, x, y):
        # BFA's layer is torchattack's own choice for a ResNet: the last block of the second stage.
        layer = {"feature_layer_cfg": f"network.layer2.{len(source.network.layer2) - 1}"}
        attack = kind(source, device=torch.device("cpu"), eps=EPS, **layer if kind is torchattack.BFA else {})
        source.network.conv1.bias.requires_grad_(kind is torchattack.BFA)  # it counts on the weights to build a graph
        try:
            return torch.cat([attack(x[row, None], y[row, None]) for row in range(len(x))]).detach()
        finally:
            source.requires_grad_(False)
            for module in source.modules():
                module._forward_hooks.clear()
                module._backward_hooks.clear()

    return craft


ATTACKS = {  # with the gradients that each takes per image
    "torchattack BSR": (200, peer(torchattack.BSR)),
    "torchattack BFA": (70, peer(torchattack.BFA)),
    "mim": (10, ours("mim")),
    "auto": (50, ours("auto")),
    "auto(passes=600)": (200, ours("auto(passes=600)")),
}


@functools.cache
def target(name):
    return bp.load_model(MODELS[name]).eval().to(memory_format=torch.channels_last)


def right(names, images, labels):
    """Judged in float32, on images rounded to 8 bits."""
    with torch.no_grad():
        return {name: (target(name)((images * 255).round() / 255).argmax(1) == labels).tolist() for name in names}


def kept(path, compute):
    if not path.exists():
        path.with_suffix(".part").write_text(json.dumps(compute()))
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_text())


def attacked(craft, source, targets, images, labels):
    torch.manual_seed(0)
    started = time.process_time()
    crafted = craft(source, images, labels)
    seconds = time.process_time() - started
    assert (crafted - images).abs().max() <= EPS + 1e-6
    return {"seconds": seconds, "right": right(targets, crafted, labels)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--bfloat16", action="store_true", help="run the sources in bfloat16, for every attack alike")
    parser.add_argument("--only", nargs="+", default=list(ATTACKS), choices=ATTACKS)
    parser.add_argument("--sources", nargs="+", default=SOURCES, choices=SOURCES)
    parser.add_argument("--out", type=Path, default=Path("runs/transfer-benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    dtype = torch.bfloat16 if options.bfloat16 else torch.float32
    images, labels = photographs(data_folder(), slice(options.count))
    blocks = list(enumerate(zip(images.split(BLOCK), labels.split(BLOCK), strict=True)))
    clean = [
        kept(options.out / f"clean {n} {len(x)}.json", functools.partial(right, MODELS, x, y)) for n, (x, y) in blocks
    ]

    for name in options.sources:
        source, targets = Source(name, dtype), [each for each in MODELS if each != name]
        was_right = np.concatenate([[block[each] for each in targets] for block in clean], 1)
        print(f"\nFrom {name}: success in %, on the {', '.join(map(str, was_right.sum(1)))} images that were right\n")
        print(f"| Attack | Gradients | {' | '.join(targets)} | Mean | Unfooled | CPU s per image |\n{'|---' * 8}|")
        for attack in options.only:
            gradients, craft = ATTACKS[attack]
            results = [
                kept(
                    options.out / f"{name} {dtype} {attack} {n} {len(x)}.json",
                    functools.partial(attacked, craft, source, targets, x, y),
                )
                for n, (x, y) in blocks
            ]
            unfooled = was_right & np.concatenate([[block["right"][each] for each in targets] for block in results], 1)
            success = 100 - 100 * unfooled.sum(1) / was_right.sum(1)
            seconds = sum(block["seconds"] for block in results) / len(images)
            figures = " | ".join(f"{each:.1f}" for each in (*success, success.mean()))
            print(f"| {attack} | {gradients} | {figures} | {unfooled.sum()} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
