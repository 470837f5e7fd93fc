"""What each hand-written kernel, and the allocator's tuning, gains end to end: the time without it over that with it.

To hold torch to AVX2: ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
"""

import argparse
import contextlib
import functools
from unittest import mock

import timm
import torch
from timing import best_seconds, hardware, named_model, reference_models, seconds

import bandprobe as bp
from bandprobe.core.devices import cpu_has_bfloat16
from bandprobe.engine import session
from bandprobe.views import bfloat16, kernels


def crafting(model, count, side, steps):
    x, threat = torch.rand(count, 3, side, side), bp.Threat(8 / 255)
    y = torch.zeros(count, dtype=torch.long)
    return functools.partial(bp.craft, model, (x, y), threat, attack=f"mim({steps})", device="cpu")


def unchanged(layer):
    return layer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the parts whose names hold one of these words")
    options, resnet = parser.parse_args(), timm.create_model("resnet18").eval()
    robust = named_model("cifar_resnet20_adv"), reference_models().images("cifar10_test", 100), bp.Threat(8 / 255)
    jobs = {
        "MIM, ResNet-18": crafting(resnet, 10, 224, 10),
        "MIM, the CNN": crafting(named_model("builtin:cifar10-pgd"), 512, 32, 10),
        "MIM, ViT-S": crafting(timm.create_model("vit_small_patch16_224").eval(), 4, 224, 3),
        "auto, ResNet-20": functools.partial(bp.evaluate, *robust, device="cpu"),
    }
    wide, convolutions = kernels.CONVOLUTIONS_LEAD, list(jobs)[:2]
    # Each part: what turns it off, and the jobs that use it on this CPU.
    parts = {
        "Stem": ((kernels, "Stem", unchanged), convolutions),
        "Pointwise": ((kernels, "Pointwise", unchanged), ["MIM, ViT-S"] * wide),
        "The search in bfloat16": ((bfloat16, "cpu_has_bfloat16", bool), ["auto, ResNet-20"] * cpu_has_bfloat16()),
    }
    print(f"{hardware()}\n\n| Part | Job | Gain |\n|---|---|---|")
    asked = {part for part in (*parts, "allocator") if not options.only or any(word in part for word in options.only)}
    # The allocator keeps some of its tuning, so it is timed without that first.
    with mock.patch.object(session, "reusing_memory", contextlib.nullcontext):
        names = convolutions * ("allocator" in asked)
        untuned = {name: min(seconds(jobs[name]) for _ in range(options.repeats + 1)) for name in names}
    for name, taken in untuned.items():
        tuned = min(seconds(jobs[name]) for _ in range(options.repeats + 1))
        print(f"| The allocator's tuning | {name} | {taken / tuned:.2f} |", flush=True)
    for part, (switch, names) in parts.items():
        for name in names * (part in asked):
            times = best_seconds({"on": jobs[name], "off": mock.patch.object(*switch)(jobs[name])}, options.repeats)
            print(f"| {part} | {name} | {times['off'] / times['on']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
