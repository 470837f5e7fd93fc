"""`auto` beside MIM as a transfer attack, between every two of the shipped and reference CIFAR-10 models."""

import argparse

import torch
from scipy.stats import binomtest
from timing import reference_models

import bandprobe as bp

SHIPPED = ("standard", "mixup", "pgd", "interpolated")
REFERENCE = ("cifar_resnet20", "cifar_resnet2b", "cifar_cnn_a_adv", "cifar_cnn_a_mix4")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    count, reference = parser.parse_args().count, reference_models()
    models = {name: bp.load_model(f"builtin:cifar10-{name}").eval() for name in SHIPPED}
    models |= {name.removeprefix("cifar_"): reference.load(name).eval() for name in REFERENCE}
    x, y = reference.images("cifar10_test", count)

    print(f"Misclassified of {count} at 8/255, by auto / by MIM. A star marks p < 0.05 in a sign test.\n")
    print(f"| Source | {' | '.join(models)} |\n{'|---' * (len(models) + 1)}|")
    for name, source in models.items():
        crafted = [bp.craft(source, (x, y), bp.Threat(8 / 255), attack=attack) for attack in ("auto", "mim")]
        cells = []
        for target in models.values():
            with torch.no_grad():
                auto, mim = (target(images).argmax(1) != y for images in crafted)
            differ = int((auto != mim).sum())
            clear = differ and binomtest(int((auto & ~mim).sum()), differ).pvalue < 0.05
            cells.append(f"{auto.sum()} / {mim.sum()}{' *' if clear else ''}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
