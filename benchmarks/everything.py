"""Every attack, defence, recipe and command, on small and large inputs, as Markdown tables.

A cell gives our seconds; then the fastest peer's time over ours, where a peer has the feature; then the share of our
time that is spent outside networks. Ours include all set-up. The peer and its batch size are picked on a short trial.
"""

import argparse
import functools
import sys
import tempfile
import time
import warnings
from pathlib import Path

import peers
import torch
from stopwatch import Stopwatch
from timing import data_folder, hardware, measured, seconds

import bandprobe as bp
from bandprobe.core.progress import log
from bandprobe.core.registry import components

CIFAR, NIPS = data_folder() / "cifar10_test.npz", data_folder() / "nips2017/dev_dataset.csv"
CNN, RESNET, VIT = "builtin:cifar10-pgd", "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"
# Each input: its model, data, size, number of images, and eps in grey levels.
INPUTS = {
    "CNN, 1 image": (CNN, CIFAR, 32, 1, 8),
    "CNN, 1,000": (CNN, CIFAR, 32, 1000, 8),
    "ResNet-18, 299 px, 16": (RESNET, NIPS, 299, 16, 0.25),
    "ViT-B, 8": (VIT, NIPS, 224, 8, 0.25),
}
ONLY_ON = {"ResNet-18, 299 px, 16": ("fgsm", "mim", "ti", "ssa", "apgd", "square"), "ViT-B, 8": ("fgsm", "mim")}
DEFENSE_SPECS = {"median": "median(3)", "mixup_inference": f"mixup_inference(ol, {str(CIFAR)!r})"}
FOR_32_PX = ("pixeldefend", "denoiser", "mixup_inference", "post_average")


@functools.cache
def loaded(name):
    source, data, size, count, levels = INPUTS[name]
    model = bp.load_model(source, size=size)
    batch = bp.load_data(data, model, size=size).peek(count)
    return model, batch.images, batch.labels, levels / 255


def in_batches(work, size, *tensors):
    return [work(*batch) for batch in zip(*(each.split(size) for each in tensors), strict=True)]


def fastest_peer(candidates, *tensors):
    """The name and the work of the quickest candidate and batch size."""
    sizes = (64, 128) if tensors[0].shape[-1] <= 32 else (2, 4)
    trials = [(name, work, size) for name, work in candidates.items() for size in sizes]
    if len(tensors[0]) == 1:
        trials = trials[:: len(sizes)]
    sample = [each[: max(sizes)] for each in tensors]
    name, work, size = min(trials, key=lambda each: seconds(lambda: in_batches(*each[1:], *sample)))
    return name, lambda: in_batches(work, size, *tensors)


def cell(work, peer=None, compared=None):
    """Short work is repeated, taking turns with the peer, and the best times count."""
    watches, ours, theirs, started = [], [], [], time.perf_counter()
    while not watches or (len(watches) < 7 and time.perf_counter() - started < 3):
        with Stopwatch() as watch:
            work()
        watches.append(watch)
        ours.append(seconds(compared) if compared else watch.total)
        theirs += [seconds(peer[1])] if peer else []
    watch = min(watches, key=lambda each: each.total)
    versus = [f"{min(theirs) / min(ours):.2f} x {peer[0]}"] if peer else []
    return ", ".join([f"{watch.total:.3g} s", *versus, f"{1 - watch.inside / watch.total:.0%}"])


def attack_cell(spec, name):
    kind = spec.partition("(")[0]
    if kind not in ONLY_ON.get(name, [kind]):
        return ""
    model, x, y, eps = loaded(name)
    run = bp.evaluate if kind in peers.JUDGED else bp.craft
    candidates = {peer: build(model, eps) for peer, build in peers.ATTACKS[spec].items()}
    # ART's SimBA takes one image at a time, so it gets fewer.
    x, y = (x[:100], y[:100]) if kind == "simba" else (x, y)
    ours = functools.partial(run, model, (x, y), bp.Threat(eps), attack=spec, device="cpu")
    return cell(ours, candidates and fastest_peer(candidates, x, y))


@torch.no_grad()
def defense_cell(kind, name):
    model, x, _, _ = loaded(name)
    if (x.shape[-1] > 32 and kind in FOR_32_PX) or name.startswith("ViT"):
        return ""
    spec = DEFENSE_SPECS.get(kind, kind)
    guarded = bp.defend(model, spec)
    x = x[: max(1, len(x) // 8)] if guarded.chain[0].passes > 1 or kind == "pixeldefend" else x
    guarded(x[:1])  # Mixup Inference reads its pool on the first call
    size = 128 if x.shape[-1] <= 32 else 4
    work = functools.partial(in_batches, guarded, size, x)
    if spec not in peers.DEFENSES:
        return cell(work)
    # The model's time would drown the difference, so the comparison with a peer is made without it.
    return cell(work, fastest_peer(peers.DEFENSES[spec], x), functools.partial(in_batches, guarded.chain[0], size, x))


def recipe_cell(recipe, count):
    options = {"model": "builtin:cifar10-standard"} if recipe == "denoiser" else {}
    data = bp.load_data(CIFAR, limit=count)
    with tempfile.TemporaryDirectory() as folder:
        return cell(lambda: bp.train(recipe, data, folder, epochs=1, device="cpu", overwrite=True, **options))


def command(*words, watched=True):
    """Seconds, the share of them outside networks, and the peak memory in MB."""
    program = [sys.executable, Path(__file__).with_name("stopwatch.py")]
    program = program if watched else [Path(sys.executable).with_name("bandprobe")]
    taken, memory, errors = measured(*program, *words)
    return taken, 1 - float(errors.split()[-1]) / taken if watched else None, memory


def commands():
    with tempfile.TemporaryDirectory() as temporary:
        out, study = Path(temporary) / "out", Path(temporary) / "study.toml"
        study.write_text(
            f'models = "{CNN}"\neps = "8/255"\nattacks = "pgd(10)"\nbands = ["none", "low(16)", "low(8)", "high(16)"]'
        )
        small = ("--model", CNN, "--data", CIFAR, "--out", out, "--overwrite")
        large = ("--model", RESNET, "--data", NIPS, "--out", out, "--overwrite", "--size", 299, "--eps", "1/255")
        lines = {
            "--help": ("--help",),
            "list": ("list",),
            "evaluate, CNN, 1 image": ("evaluate", *small, "--eps", "8/255", "--limit", 1),
            "evaluate, CNN, 1,000": ("evaluate", *small, "--eps", "8/255", "--limit", 1000),
            "report of that": ("report", out),
            "evaluate, CNN, FGSM, 1,000": ("evaluate", *small, "--eps", "8/255", "--attack", "fgsm", "--limit", 1000),
            "evaluate, CNN, FGSM, 10,000": ("evaluate", *small, "--eps", "8/255", "--attack", "fgsm"),
            "evaluate, ResNet-18, 1 image": ("evaluate", *large, "--limit", 1),
            "evaluate, ResNet-18, 20": ("evaluate", *large, "--limit", 20),
            "evaluate, ResNet-18, 200": ("evaluate", *large),
            "detect, CNN, 100": ("detect", *small, "--eps", "8/255", "--detector", "confidence", "--limit", 100),
            "profile, CNN, 256": ("profile", *small),
            "run, CNN, 4 cells of 1,000": ("run", study, *small[2:], "--limit", 1000),
            "train standard, 10,000": ("train", "standard", *small[2:], "--epochs", 1),
        }
        print("\n| Command | Time | Outside networks | Peak memory |\n|---|---|---|---|")
        for name, words in lines.items():
            taken, outside, memory = command(*words, watched=words[0] not in ("--help", "list", "report"))
            print(f"| {name} | {taken:.3g} s | {f'{outside:.0%}' if outside else ''} | {memory:,.0f} MB |", flush=True)


def table(title, rows, columns, measure):
    print(f"\n| {title} | {' | '.join(map(str, columns))} |\n|{'---|' * (1 + len(columns))}")
    for row in rows:
        print(f"| `{row}` | {' | '.join(measure(row, column) for column in columns)} |", flush=True)


def main():
    parts = ("attacks", "defenses", "recipes", "commands")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rows", nargs="+", help="only the attacks, defences or recipes with these names")
    parser.add_argument("--inputs", nargs="+", type=int, default=range(len(INPUTS)), help="by position, from 0")
    options = parser.parse_args()
    log.setLevel("ERROR")
    warnings.simplefilter("ignore")
    assert {spec.partition("(")[0] for spec in peers.ATTACKS} == set(components("attack")), "an attack has no row"
    inputs = [list(INPUTS)[position] for position in options.inputs]
    tables = {
        "attacks": ("Attack", peers.ATTACKS, inputs, attack_cell),
        "defenses": ("Defence", components("defense"), [name for name in inputs if "ViT" not in name], defense_cell),
        "recipes": ("Recipe, one epoch on this many images", components("recipe"), (256, 2048), recipe_cell),
    }
    print(hardware())
    for part in options.only:
        if part == "commands":
            commands()
            continue
        title, rows, columns, measure = tables[part]
        wanted = [row for row in rows if not options.rows or row.partition("(")[0] in options.rows]
        table(title, wanted, columns, measure)


if __name__ == "__main__":
    main()
