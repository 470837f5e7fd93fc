"""Fixed-step attacks beside torchattacks, Foolbox and ART, on the same images in one run, on the CPU.

bandprobe's times include all of its set-up. The peers' do not.
"""

import argparse
import functools

import foolbox
import torch
import torchattacks
from art.attacks.evasion import MomentumIterativeMethod
from art.estimators.classification import PyTorchClassifier
from timing import best_seconds, data_folder, hardware, seconds

import bandprobe as bp

EPS, STEPS = 16 / 255, 10
BATCH_SIZES = (2, 4, 8, 16)


def in_batches(attack, x, y, size):
    return torch.cat([attack(*batch) for batch in zip(x.split(size), y.split(size), strict=True)])


def with_torchattacks(model, x, y, size, steps):
    return in_batches(torchattacks.MIFGSM(model, eps=EPS, alpha=EPS / steps, steps=steps), x, y, size)


def with_foolbox(model, x, y, size, steps):
    attack = foolbox.attacks.LinfMomentumIterativeFastGradientMethod(steps=steps, rel_stepsize=1 / steps)
    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")
    return in_batches(lambda images, labels: attack.run(wrapped, images, labels, epsilon=EPS), x, y, size)


def with_art(model, x, y, size, steps):
    wrapped = PyTorchClassifier(
        model, torch.nn.CrossEntropyLoss(), x.shape[1:], 1000, clip_values=(0, 1), device_type="cpu"
    )
    attack = MomentumIterativeMethod(
        wrapped, eps=EPS, eps_step=EPS / steps, max_iter=steps, batch_size=size, verbose=False
    )
    return attack.generate(x.numpy(), y.numpy())


PEERS = {"torchattacks": with_torchattacks, "Foolbox": with_foolbox, "ART": with_art}


def crafting(model, x, y, peers, repeats):
    contenders = {"bandprobe": lambda: bp.craft(model, (x, y), bp.Threat(EPS), attack="mim(steps=10)", device="cpu")}
    for name in peers:
        run = functools.partial(PEERS[name], model)
        trials = {size: functools.partial(run, x[:16], y[:16], size, 1) for size in BATCH_SIZES}
        trial_times = best_seconds(trials, 2)
        for size in (32, min(trial_times, key=trial_times.get)):
            contenders[f"{name}, batch {size}"] = functools.partial(run, x, y, size, STEPS)
    show(f"craft, MIM-10, {model.info.name}", best_seconds(contenders, repeats), len(x))


def early_stopping(model, x, y, repeats):
    ours = functools.partial(bp.evaluate, model, (x, y), bp.Threat(EPS), attack="pgd(steps=40)", device="cpu")
    peer = torchattacks.PGD(model, eps=EPS, alpha=EPS / 4, steps=40)
    times = best_seconds({"bandprobe": ours}, repeats)
    times["torchattacks, batch 32"] = seconds(lambda: model(in_batches(peer, x, y, 32)))
    show(f"evaluate, PGD-40, {model.info.name}", times, len(x))


def bands(model, x, y, repeats):
    def craft(band):
        return lambda: bp.craft(model, (x[:8], y[:8]), bp.Threat(EPS, band=band), attack="mim(steps=10)", device="cpu")

    contenders = {band or "bandprobe": craft(band) for band in (None, "low(96)", "mid(96)", "high(96)", "random(96)")}
    show(f"craft with a band, MIM-10, {model.info.name}", best_seconds(contenders, 3 * repeats), 8)


def show(title, times, images):
    print(f"\n{title}, {images} images")
    for name, taken in times.items():
        print(f"  {name:<24} {taken:7.1f} s  {taken / times['bandprobe']:5.2f} x", flush=True)


def main():
    parts = ("resnet18", "resnet50", "pgd", "bands")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--images", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    print(hardware())
    for part in options.only:
        model = bp.load_model(f"timm/{'resnet50' if part == 'resnet50' else 'resnet18'}.a1_in1k")
        batch = bp.load_data(data_folder() / "nips2017/dev_dataset.csv", model).peek(options.images)
        work = {"pgd": early_stopping, "bands": bands}.get(part, functools.partial(crafting, peers=options.peers))
        work(model, batch.images, batch.labels, repeats=options.repeats)


if __name__ == "__main__":
    main()
