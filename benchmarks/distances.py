"""Each image's least distance, beside adv-lib's attacks, on the same images.

Optimality is AttackBench's: sum(D - d) / sum(D - best), where `best` is each image's least distance over all attacks,
D the largest of those, and d is capped at D. Every attack's images are judged again here, and L0 counts pixels.
bandprobe's passes include its probes, evidence and judging.
"""

import argparse
import functools
import importlib
import json
import math
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from timing import data_folder, hardware, reference_models

import bandprobe as bp

sys.modules["visdom"] = mock.Mock()  # adv-lib imports it for plots that are not drawn here
peers = importlib.import_module("adv_lib.attacks")
minimal_apgd = importlib.import_module("adv_lib.attacks.auto_pgd").minimal_apgd

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}
# Each case: model, data, images, and half the range that APGD-T bisects in L-inf, L2 and L1.
CASES = {
    "mnist": ("mnist_cnn_a_adv", "mnist_test", 64, (0.3, 2.5, 20)),
    "resnet2b": ("cifar_resnet2b", "cifar10_test", 64, (16 / 255, 1.5, 30)),
    "cnn_a": ("cifar_cnn_a_adv", "cifar10_test", 64, (16 / 255, 1.5, 30)),
    "cifar100": ("cifar100_resnet20_adv", "cifar100_test", 24, (16 / 255, 1.5, 30)),
    "resnet18": ("timm/resnet18.a1_in1k", "nips2017/dev_dataset.csv", 3, (0.5 / 255, 0.5, 40)),
}
CURVE = (2 / 255, 4 / 255, 8 / 255)


def rivals(norm, ranges, steps):
    """With the settings that their authors give for robust models."""
    order, found = ORDERS[norm], {}
    if norm != "l0":
        found["APGD-T"] = functools.partial(
            minimal_apgd, norm=order, max_eps=ranges[list(ORDERS).index(norm)], binary_search_steps=10,
            targeted_version=True, n_iter=30 * steps // 1000, num_targets=9,
        )  # fmt: skip
    found["FMN"] = functools.partial(peers.fmn, norm=order, steps=steps, α_init=10 if norm == "linf" else 1)
    found["PDPGD"] = functools.partial(
        peers.pdpgd, norm=order, num_steps=steps, proximal_operator=23 if norm == "l0" else None
    )
    if norm == "l2":
        found["DDN"] = functools.partial(peers.ddn, steps=steps, levels=None)
    if norm == "l0":
        found["sigma-zero"] = functools.partial(peers.sigma_zero, num_steps=steps)
    return found


def loaded(case, count=None):
    """The model, and the first images that it gets right."""
    name, data, usual, _ = CASES[case]
    reference, count = reference_models(), count or usual
    if "/" in name:
        model = bp.load_model(name)
        batch = bp.load_data(data_folder() / data, model).peek(4 * count)
        x, y = batch.images, batch.labels
    else:
        zoo = importlib.import_module("published_defenses") if "resnet20_adv" in name else reference
        model, (x, y) = zoo.load(name), reference.images(data, 4 * count)
    right = model.eval().requires_grad_(False)(x).argmax(1) == y
    return model, x[right][:count].contiguous(), y[right][:count]


def distances(model, x, y, adversarial, norm):
    change = (adversarial := adversarial.detach().clamp(0, 1)) - x
    sizes = (change.abs().amax(1) if norm == "l0" else change).flatten(1).norm(p=ORDERS[norm], dim=1)
    return torch.where(model(adversarial).argmax(1) != y, sizes, math.inf).tolist()


def with_peer(attack, model, x, y):
    passes = Counter()

    def counted(images):
        logits = model(images.contiguous(memory_format=torch.channels_last))
        passes["forward"] += len(images)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.update(backward=len(gradient)))
        return logits

    torch.manual_seed(0)
    return attack(model=counted, inputs=x.clone(), labels=y), passes.total()


def with_auto(model, x, y, norm):
    result = bp.evaluate(model, (x, y), bp.Threat(norm=norm), device="cpu")
    return result.adversarial, sum(result.summary["passes"].values())


def measured(work, model, x, y, norm):
    started = time.process_time()
    adversarial, passes = work()
    seconds = time.process_time() - started
    return {"distances": distances(model, x, y, adversarial, norm), "passes": passes / len(x), "seconds": seconds}


def report(rows):
    found = torch.tensor([row["distances"] for row in rows.values()], dtype=torch.float64)
    best = found.amin(0)
    largest = best[best.isfinite()].max()
    areas = (largest - found.clamp_max(largest)).sum(1) / (largest - best.clamp_max(largest)).sum()
    for (name, row), area, each in zip(rows.items(), areas, found, strict=True):
        print(
            f"  {name:<11} optimality {area:.4f}  median {each.median():9.4g}  {row['passes']:6.0f} passes per image"
            f"  {row['seconds']:6.1f} CPU s",
            flush=True,
        )


def curve_beside_auto(case, count):
    model, (x, y) = loaded(case, 1)[0], reference_models().images(CASES[case][1], count)
    whole = bp.evaluate(model, (x, y), device="cpu")
    for eps in CURVE:
        alone = bp.evaluate(model, (x, y), bp.Threat(eps), device="cpu").robust_accuracy
        print(f"  at {eps * 255:g}/255 the curve gives {whole.accuracy_at(eps):.1%}, and auto {alone:.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--norms", nargs="+", choices=list(ORDERS), default=list(ORDERS))
    parser.add_argument("--steps", type=int, default=1000, help="of each peer")
    parser.add_argument("--keep", type=Path, help="a folder for the peers' results, so that the benchmark resumes")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--curve", type=int, metavar="IMAGES", help="in place of the peers, run auto at three budgets")
    options = parser.parse_args()
    print(hardware())
    for case in options.only:
        if options.curve:
            print(f"\n{CASES[case][0]}, {options.curve} images")
            curve_beside_auto(case, options.curve)
            continue
        model, x, y = loaded(case)
        for norm in options.norms:
            print(f"\n{CASES[case][0]}, {len(x)} images, {norm}", flush=True)
            rows = {}
            for name, attack in rivals(norm, CASES[case][3], options.steps).items():
                kept = options.keep and options.keep / f"{case}-{norm}-{name}-{options.steps}.json"
                if kept and kept.exists():
                    rows[name] = json.loads(kept.read_text())
                    continue
                rows[name] = measured(functools.partial(with_peer, attack, model, x, y), model, x, y, norm)
                if kept:
                    kept.write_text(json.dumps(rows[name]))
            if not options.peers_only:
                rows["auto"] = measured(functools.partial(with_auto, model, x, y, norm), model, x, y, norm)
            report(rows)


if __name__ == "__main__":
    main()
