"""`auto` with `queries=` beside AutoAttack's Square and Foolbox's HopSkipJump, on the same images in one run.

None of these models, as a target, or images was used to tune the searches. Only images that are right are attacked.
"""

import argparse
import time

import foolbox
import numpy as np
import torch
from pyautoattack.square import SquareAttack
from timing import data_folder, hardware, reference_models

import bandprobe as bp

UNDEFENDED, ROBUST, LARGE, SOURCE = (
    "cifar_resnet20",
    "cifar_cnn_a_adv",
    "timm/resnet18.a1_in1k",
    "builtin:cifar10-standard",
)
# Each case: model, images, norm, eps, queries, source.
BY_SCORES = {
    "scores-8": (UNDEFENDED, 100, "linf", 8 / 255, 1000, SOURCE),
    "scores-4": (UNDEFENDED, 64, "linf", 4 / 255, 1000, SOURCE),
    "scores-l2": (UNDEFENDED, 64, "l2", 0.5, 1000, SOURCE),
    "scores-robust": (ROBUST, 100, "linf", 8 / 255, 1000, "builtin:cifar10-pgd"),
    "scores-224": (LARGE, 8, "linf", 8 / 255, 300, None),
}
# Each case: model, images, norm, HopSkipJump's steps.
BY_LABELS = {
    "labels-l2": (UNDEFENDED, 24, "l2", 9),
    "labels-linf": (UNDEFENDED, 24, "linf", 9),
    "labels-robust-l2": (ROBUST, 32, "l2", 28),
    "labels-robust-linf": (ROBUST, 32, "linf", 28),
    "labels-224": (LARGE, 3, "l2", 3),
}


def loaded(name, count):
    if name == LARGE:
        model = bp.load_model(name)
        batch = bp.load_data(data_folder() / "nips2017/dev_dataset.csv", model).peek(2 * count)
        x, y = batch.images, batch.labels
    else:
        model, (x, y) = reference_models().load(name), reference_models().images("cifar10_test", 2 * count)
    model = model.eval().requires_grad_(False).to(memory_format=torch.channels_last)
    right = (model(x).argmax(1) == y).nonzero()[:count, 0]
    return model, x[right], y[right]


def peers_square(model, x, y, threat, queries):
    """Per image, the queries up to its first win, or infinity. Its queries of the clean images are left out."""
    spent, first = torch.zeros(len(x)), torch.full((len(x),), torch.inf)

    def counted(images):
        logits, rows = model(images), torch.cdist(images.flatten(1), x.flatten(1)).argmin(1)
        spent[rows] += (images != x[rows]).flatten(1).any(1)
        first[rows] = torch.where(logits.argmax(1) != y[rows], spent[rows], torch.inf).minimum(first[rows])
        return logits

    options = {"norm": threat.norm.capitalize(), "eps": threat.eps, "n_queries": queries, "resc_schedule": False}
    SquareAttack(counted, **options, p_init=0.8, seed=0, device="cpu").perturb(x, y)
    return first.numpy()


def ours(model, x, y, threat, queries, **options):
    result = bp.evaluate(model, (x, y), threat, queries=queries, checks=False, device="cpu", **options)
    return np.where(result.robust.numpy() == 0, result.columns["queries"], np.inf)


def by_scores(name, count, norm, eps, queries, source):
    problem = (*loaded(name, count), bp.Threat(eps, norm), queries)
    print(f"\n{name}, {len(problem[1])} images, {problem[3]}", flush=True)
    rivals = {"Square": peers_square(*problem), "square(share=0.1)": ours(*problem, attack="square(share=0.1)")}
    own = {"auto": ours(*problem)} | ({f"auto from {source}": ours(*problem, source=source)} if source else {})
    marks = (queries // 100, queries // 10, queries // 3, queries)
    for title, wins in (rivals | own).items():
        print(f"  {title:<36}", *(f"{(wins <= mark).mean():5.0%} in {mark}," for mark in marks), flush=True)
    for title, wins in own.items():
        for rival, theirs in rivals.items():
            ranked = np.sort(np.append(wins, 0))
            needed = (f"of {mark} in {ranked[(theirs <= mark).sum()]:g}" for mark in marks[1:])
            print(f"  {title} reaches {rival}'s success", ", ".join(needed))


def by_labels(name, count, norm, steps):
    (model, x, y), calls = loaded(name, count), []
    torch.manual_seed(0)
    np.random.seed(0)
    with model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0]))):
        attack = foolbox.attacks.HopSkipJumpAttack(steps=steps, constraint=norm)
        images = attack.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), x, y)
    threat, spent, scale = bp.Threat(norm=norm), sum(calls) // len(x), 255 if norm == "linf" else 1

    def show(title, distances):
        print(f"  {title:<36} {scale * np.median(distances):.3g}{'/255' * (scale > 1)}", flush=True)

    print(f"\n{name}, {len(x)} images, median {threat} distance")
    show(f"HopSkipJump, {spent} queries", threat.constraint.size(images - x))
    for queries in (spent // 2, spent // 5):
        result = bp.evaluate(model, (x, y), threat, queries=queries, labels_only=True, checks=False, device="cpu")
        show(f"auto, {queries} queries", result.distance)
    show("auto, white-box", bp.evaluate(model, (x, y), threat, checks=False, device="cpu").distance)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*BY_SCORES, *BY_LABELS], default=[*BY_SCORES, *BY_LABELS])
    print(hardware())
    for case in parser.parse_args().only:
        started = time.process_time()
        by_scores(*BY_SCORES[case]) if case in BY_SCORES else by_labels(*BY_LABELS[case])
        print(f"  ({time.process_time() - started:.0f} CPU seconds)", flush=True)


if __name__ == "__main__":
    main()
