"""`bp.attacker` beside torchattacks, for PGD-3 in a training loop: the peer's time over ours, after the first call."""

import functools

import torch
import torchattacks
import torchvision
from timing import best_seconds, hardware, named_model

import bandprobe as bp

EPS = 8 / 255


def main():
    resnet = torchvision.models.resnet18(num_classes=10).eval()
    small = {name: (named_model(name), 32) for name in ("cifar_resnet2b", "builtin:cifar10-pgd", "cifar_resnet20")}
    print(f"{hardware()}\n\n| Model | 1 image | 64 images |\n|---|---|---|")
    for name, (model, side) in (small | {"ResNet-18, 32 px": (resnet, 32), "ResNet-18, 128 px": (resnet, 128)}).items():
        attacks = {
            "ours": bp.attacker(model.requires_grad_(), bp.Threat(EPS), "pgd(steps=3)"),
            "peer": torchattacks.PGD(model, EPS, EPS / 2, 3),
        }
        cells = []
        for count in (1, 64):
            batch = torch.rand(count, 3, side, side), torch.zeros(count, dtype=torch.long)
            calls = {key: functools.partial(attack, *batch) for key, attack in attacks.items()}
            times = best_seconds(calls, 20 if count == 1 else 4 if side == 32 else 2)
            cells.append(f"{times['peer'] / times['ours']:.2f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
