"""Every attack, defence, feature and command, on small and large inputs, as Markdown tables with one figure a cell.

Our times include all set-up. A peer and its batch size are picked on a short trial.
"""

import argparse
import functools
import sys
import tempfile
import warnings
from pathlib import Path

import peers
import torch
from timing import best_seconds, data_folder, hardware, measured, named_model, seconds

import bandprobe as bp
from bandprobe.core.progress import log

CIFAR, NIPS = data_folder() / "cifar10_test.npz", data_folder() / "nips2017/dev_dataset.csv"
CNN, RESNET, VIT = "builtin:cifar10-pgd", "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"
# Each input: its model, data, number of images, and eps in grey levels.
INPUTS = {
    "CNN, 1 image": (CNN, CIFAR, 1, 8),
    "CNN, 100": (CNN, CIFAR, 100, 8),
    "CNN, 500": (CNN, CIFAR, 500, 8),
    "CIFAR-100, 32": ("cifar100_resnet20_adv", data_folder() / "cifar100_test.npz", 32, 8),
    "ResNet-18, 1 image": (RESNET, NIPS, 1, 0.25),
    "ResNet-18, 4": (RESNET, NIPS, 4, 0.25),
    "ViT-B, 2": (VIT, NIPS, 2, 0.25),
}
ON_LARGE_IMAGES = {"ResNet": ("fgsm", "mim", "apgd"), "ViT": ("fgsm", "mim")}
FEATURES = {
    "`auto`": lambda model, data, eps: bp.evaluate(model, data, bp.Threat(eps)),
    "Distances": lambda model, data, eps: bp.evaluate(model, data),
    "`craft`": lambda model, data, eps: bp.craft(model, data, bp.Threat(eps), attack="auto(passes=50)"),
    "50 queries": lambda model, data, eps: bp.evaluate(model, data, bp.Threat(eps), queries=50),
    "`corruptions`": lambda model, data, eps: bp.corruptions(model, data, severities=3, spectrum=False),
    "`certify`": lambda model, data, eps: bp.certify(model, data, 0.1, 0.05, draws=64, attack=None),
}


@functools.cache
def loaded(name):
    source, data, count, levels = INPUTS[name]
    model = named_model(source)
    batch = bp.load_data(data, model).peek(count)
    return model, batch.images, batch.labels, levels / 255


def in_batches(work, size, *tensors):
    return [work(*batch) for batch in zip(*(each.split(size) for each in tensors), strict=True)]


def against_peers(ours, candidates, *tensors):
    """The quickest peer's time, at its quicker batch size, over ours."""
    sizes = (64, 128) if tensors[0].shape[-1] <= 32 else (2, 4)
    trials = [(work, size) for work in candidates.values() for size in sizes[: 1 + (len(tensors[0]) > sizes[0])]]
    sample = [each[: max(sizes)] for each in tensors]
    work, size = min(trials, key=lambda each: seconds(lambda: in_batches(*each, *sample))) if trials[1:] else trials[0]
    contenders = {"ours": ours, "peer": lambda: in_batches(work, size, *tensors)}
    times = best_seconds(contenders, 7 if seconds(ours) < 0.3 else 1)
    return f"{times['peer'] / times['ours']:.2f}"


def attack_cell(spec, name):
    kind = spec.partition("(")[0]
    if any(name.startswith(start) and kind not in kinds for start, kinds in ON_LARGE_IMAGES.items()):
        return ""
    model, x, y, eps = loaded(name)
    x, y = (x[:50], y[:50]) if kind == "simba" else (x, y)  # ART's takes one image at a time
    run = bp.evaluate if kind in peers.JUDGED else bp.craft
    ours = functools.partial(run, model, (x, y), bp.Threat(eps), attack=spec, device="cpu")
    return against_peers(ours, {peer: build(model, eps) for peer, build in peers.ATTACKS[spec].items()}, x, y)


@torch.no_grad()
def defense_cell(spec, name):
    x = loaded(name)[1]
    return against_peers(functools.partial(in_batches, bp.build(spec), 128, x), peers.DEFENSES[spec], x)


def feature_cell(feature, column):
    name, _, defense = column.partition(", behind ")
    model, x, y, eps = loaded(name)
    model = bp.defend(model, defense.strip("`")) if defense else model
    return f"{seconds(lambda: FEATURES[feature](model, (x, y), eps)):.2g}"


def commands():
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary) / "out"
        small = ("--model", CNN, "--data", CIFAR, "--out", out, "--overwrite", "--limit")
        lines = {
            "`--help`": ("--help",),
            **{
                f"`{words[0]}`{note}, {count:,} images": (*words, *small, count)
                for note, words, counts in (
                    ("", ("craft", "--eps", "8/255", "--attack", "mim"), (250, 2500)),
                    ("", ("corruptions", "--severities", 3), (250, 2500)),
                    ("", ("certify", "--sigma", 0.1, "--draws", 64, "--attack", "none"), (100, 1000)),
                    (", distances", ("evaluate",), (100, 1000)),
                    (", `auto`", ("evaluate", "--eps", "8/255"), (1000, 10000)),
                )
                for count in counts
            },
            "`compare`, 10,000 images": ("compare", out, out),
            "`report`, 10,000 images": ("report", out),
        }
        print("\n| Command, on the CNN | Seconds | Peak MB |\n|---|---|---|")
        for name, words in lines.items():
            taken, memory, _ = measured(sys.executable, "-m", "bandprobe", *words)
            print(f"| {name} | {taken:.2g} | {memory:,.0f} |", flush=True)


def table(title, rows, columns, measure):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (1 + len(columns))}")
    for row in rows:
        name = row if measure is feature_cell else f"`{row}`"
        print(f"| {name} | {' | '.join(measure(row, column) for column in columns)} |", flush=True)


def main():
    sizes = ["CNN, 1 image", "CNN, 500", "ResNet-18, 1 image", "ResNet-18, 4", "ViT-B, 2"]
    kinds = ["CNN, 100", "CNN, 100, behind `jpeg`", "CNN, 100, behind `resize_pad`", "CIFAR-100, 32", *sizes[3:]]
    parts = {
        "attacks": functools.partial(table, "Attack", peers.ATTACKS, sizes, attack_cell),
        "defenses": functools.partial(table, "Defence", peers.DEFENSES, [*sizes[:2], sizes[3]], defense_cell),
        "features": functools.partial(table, "Seconds", FEATURES, kinds, feature_cell),
        "commands": commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    log.setLevel("ERROR")
    warnings.simplefilter("ignore")
    print(hardware())
    for part in parser.parse_args().only:
        parts[part]()


if __name__ == "__main__":
    main()
