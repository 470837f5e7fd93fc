"""`auto` beside AutoAttack (pyautoattack, standard), on the same images in one run, on the CPU.

Passes and time include bandprobe's set-up, probes and judging. AutoAttack runs once, and `auto` with three seeds.
"""

import argparse
import functools
import statistics
import time
from collections import Counter

import torch
from pyautoattack import AutoAttack
from timing import data_folder, hardware, named_model, reference_models

import bandprobe as bp

# Each case: model, data, images, norm, eps.
CASES = {
    "resnet2b": ("cifar_resnet2b", "cifar10_test", 1000, "linf", 2 / 255),
    "cnn_a": ("cifar_cnn_a_adv", "cifar10_test", 1000, "linf", 2 / 255),
    "pgd": ("builtin:cifar10-pgd", "cifar10_test", 500, "linf", 8 / 255),
    "resnet20": ("cifar_resnet20_adv", "cifar10_test", 250, "linf", 8 / 255),
    "cifar100": ("cifar100_resnet20_adv", "cifar100_test", 250, "linf", 8 / 255),
    "resnet2b-l2": ("cifar_resnet2b", "cifar10_test", 1000, "l2", 0.5),
    "cnn_a-l2": ("cifar_cnn_a_adv", "cifar10_test", 1000, "l2", 0.5),
    "mnist": ("mnist_cnn_a_adv", "mnist_test", 1000, "linf", 0.3),
    "resnet18": ("timm/resnet18.a1_in1k", "nips2017", 32, "linf", 4 / 255),
    "cnn_a-verified": ("cifar_cnn_a_adv", "cifar_verified200", 200, "linf", 2 / 255),
    "mix4-verified": ("cifar_cnn_a_mix4", "cifar_verified200", 200, "linf", 2 / 255),
    "mnist-verified": ("mnist_cnn_a_adv", "mnist_verified200", 200, "linf", 0.3),
}


def images_for(model, data, count):
    if data != "nips2017":
        return reference_models().images(data, count)
    batch = bp.load_data(data_folder() / "nips2017/dev_dataset.csv", model).peek(count)
    return batch.images, batch.labels


def with_autoattack(model, x, y, norm, eps):
    passes, size = Counter(), 250 if x.shape[-1] <= 32 else 8  # large batches of large images are slower on a CPU

    def counted(images):
        logits = model(images)
        passes["forward"] += len(images)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: passes.update(backward=len(gradient)))
        return logits

    attack = AutoAttack(counted, norm=norm.capitalize(), eps=eps, version="standard", device="cpu", seed=0)
    adversarial = attack.run_standard_evaluation(x, y, batch_size=size)[0]
    with torch.no_grad():
        return (model(adversarial).argmax(1) == y).float().mean().item(), passes.total()


def with_auto(model, x, y, norm, eps, attack, seed):
    result = bp.evaluate(model, (x, y), bp.Threat(eps, norm), attack=attack, seed=seed, device="cpu")
    return result.robust_accuracy, sum(result.summary["passes"].values())


def timed(name, work, images):
    started = time.process_time()
    accuracy, passes = work()
    taken = time.process_time() - started
    print(
        f"  {name:<14} {accuracy:6.1%}  {passes / images:7.1f} passes per image  {taken:7.2f} CPU seconds", flush=True
    )
    return accuracy, taken


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--thorough", action="store_true", help="also run auto(thorough), once")
    options = parser.parse_args()
    print(hardware())
    for case in options.only:
        name, data, count, norm, eps = CASES[case]
        model = named_model(name)
        problem = (model, *images_for(model, data, count), norm, eps)
        print(f"\n{name}, {count} images of {data}, {bp.Threat(eps, norm)}", flush=True)
        theirs, their_time = timed("AutoAttack", functools.partial(with_autoattack, *problem), count)
        runs = [functools.partial(with_auto, *problem, "auto", seed) for seed in range(options.seeds)]
        ours, times = zip(*(timed(f"auto, seed {seed}", run, count) for seed, run in enumerate(runs)), strict=True)
        gap, ratio = 100 * (statistics.mean(ours) - theirs), their_time / statistics.mean(times)
        print(f"  auto is {gap:+.2f} points from AutoAttack, in 1/{ratio:.0f} of its time", flush=True)
        if options.thorough:
            timed("thorough", functools.partial(with_auto, *problem, "auto(thorough)", 0), count)


if __name__ == "__main__":
    main()
