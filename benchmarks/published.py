"""`auto` on other people's defences, with nothing declared, at L-inf 8/255. Times are CPU seconds.

The random ones are set beside AutoAttack's `rand` version, and both sets of images are scored on the same fresh draws.
"""

import argparse
import importlib
import time

import torch
from pyautoattack import AutoAttack
from timing import hardware, reference_models

import bandprobe as bp

EPS, DRAWS = 8 / 255, 32


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


@torch.no_grad()
def accuracy(model, images, labels):
    torch.manual_seed(1)
    return torch.stack([model(images).argmax(1) == labels for _ in range(DRAWS)]).float().mean().item()


def purifier(model, x, y):
    with torch.no_grad():
        _, one_pass = timed(lambda: model(x))
    result, taken = timed(lambda: bp.evaluate(model, (x, y), bp.Threat(EPS)))
    return f"auto {result.robust_accuracy:.1%} in {taken:.0f} s, the time of {taken / one_pass:.0f} passes"


def random_model(model, x, y):
    result, ours = timed(lambda: bp.evaluate(model, (x, y), bp.Threat(EPS)))
    attack = AutoAttack(model, norm="Linf", eps=EPS, version="rand", device="cpu", seed=0)
    images, theirs = timed(lambda: attack.run_standard_evaluation(x, y, batch_size=250)[0])
    return (
        f"auto {accuracy(model, result.adversarial, y):.1%} in {ours:.0f} s{', inconclusive' * result.inconclusive}; "
        f"AutoAttack {accuracy(model, images, y):.1%} in {theirs:.0f} s; 1/{theirs / ours:.1f} of its time"
    )


CASES = {"cifar_soap": purifier, "cifar_pni": random_model, "cifar_rse": random_model}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--images", type=int, default=32)
    options, reference = parser.parse_args(), reference_models()
    defenses, data = importlib.import_module("published_defenses"), reference.images("cifar10_test", options.images)
    print(hardware())
    for name in options.only:
        print(f"{name}, {options.images} images: {CASES[name](defenses.load(name), *data)}", flush=True)


if __name__ == "__main__":
    main()
