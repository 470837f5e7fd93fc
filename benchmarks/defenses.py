"""The inference-time defences on CIFAR-10 at L-inf 8/255: what they detect and withstand, and what they cost."""

import argparse
import functools

import torch
from timing import best_seconds, data_folder, hardware

import bandprobe as bp

THREAT = bp.Threat(8 / 255)
WIDE = "pixeldefend(method=mean, eps=48/255, adaptive=true)"
DETECTORS = [("standard", "pixelcnn"), ("mixup", "confidence"), ("mixup", "mi_pl(POOL)"), ("mixup", "mi_ol(POOL)")]


def detection(test, pool):
    for model, detector in DETECTORS:
        found = bp.detect(f"builtin:cifar10-{model}", test, detector.replace("POOL", pool), THREAT, limit=100)
        print(f"\n{model}, {detector}\n{found}", flush=True)


def strength(test, pool):
    """Against the papers' attacks on the bare model."""
    images = bp.load_data(test).peek(1000)
    mixing = [f"mixup_inference(ol, {pool}, lam={lam})" for lam in (0.5, 0.55)]
    for model, attack, defenses in (
        ("builtin:cifar10-standard", "bim(step_size=1/255)", ["pixeldefend", WIDE]),
        ("builtin:cifar10-mixup-fgsm", "pgd(10, step_size=2/255)", mixing),
    ):
        attacked = bp.craft(model, (images.images, images.labels), THREAT, attack=attack)
        for chain in ([], *([each] for each in defenses)):
            with torch.no_grad():
                guarded = bp.defend(model, *chain, seed=0)
                answers = (torch.cat([guarded(part) for part in x.split(250)]) for x in (images.images, attacked))
                clean, left = ((each.argmax(1) == images.labels).float().mean() for each in answers)
            print(f"{model} {chain}: {clean:.1%} clean, {left:.1%} under {attack}", flush=True)


def costs(test, pool):
    model, x = bp.load_model("builtin:cifar10-mixup"), bp.load_data(test).peek(64).images
    purifier = bp.build("pixeldefend")
    noisy, wide = (x + 8 / 255 * torch.randn_like(x).sign()).clamp(0, 1), bp.build(WIDE)
    pairs = {
        "pixeldefend": (lambda: purifier(x), lambda: purifier.bits_per_dim(x)),
        WIDE: (lambda: wide(noisy), lambda: purifier.bits_per_dim(x)),  # it spares none of these
    }
    for spec, passes in (("post_average", 91), (f"mixup_inference(ol, {pool})", 31)):
        batches = x[:32].repeat(passes, 1, 1, 1).split(256)
        pairs[spec.partition("(")[0]] = (
            functools.partial(bp.defend(model, spec), x[:32]),
            lambda batches=batches: [model(batch) for batch in batches],
        )
    with torch.no_grad():
        for name, (defended, bare) in pairs.items():
            times = best_seconds({"defended": defended, "bare": bare}, 6)
            print(f"{name}: {times['defended']:.2f} s, {times['defended'] / times['bare']:.2f} x its forward passes")


def main():
    parts = {"detection": detection, "strength": strength, "costs": costs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--pool", default="cifar10:train", help="CIFAR-10's training split, in any form of --data")
    options = parser.parse_args()
    print(hardware())
    for part in options.only:
        parts[part](data_folder() / "cifar10_test.npz", repr(options.pool))


if __name__ == "__main__":
    main()
