"""Draws the spectra of docs/claims.md, and prints how much of each attack's energy lies in the low band.

python studies/spectra.py runs/strong-transfer PHOTOGRAPHS CIFAR docs/spectra.png
"""

import sys

import torch
from matplotlib.figure import Figure

import bandprobe as bp
from bandprobe.threat.dct import dct

ATTACKS = ("mim", "auto")


def energy(change):
    """Of each DCT coefficient, as a mean over the images. White noise gives 1 everywhere."""
    squares = dct(change.double()).square().mean(1)
    return (squares / squares.mean((1, 2), keepdim=True)).nanmean(0)


def by_shell(energies):
    places = torch.arange(len(energies))
    shells = torch.maximum(places[:, None], places).flatten()
    return shells.bincount(energies.flatten()) / shells.bincount()


if __name__ == "__main__":
    folder, photographs, cifar, out = sys.argv[1:]
    study = bp.load_study(folder)
    # By source: its clean images, as the study loads them, and the side of its low band.
    cases = {
        "ResNet-18": (bp.load_data(photographs, size=224, limit=32), 96),
        "Standard": (bp.load_data(cifar, limit=200), 16),
        "Interpolated": (bp.load_data(cifar, limit=200), 16),
    }
    figure = Figure((9, 2.8), layout="constrained")
    for axes, (source, (data, side)) in zip(figure.subplots(1, 3, sharey=True), cases.items(), strict=True):
        clean = data.peek(data.count).images
        for attack in ATTACKS:
            change = study.adversarial(source=source, attack=attack, band="none") - clean
            assert change.abs().max() < 8.01 / 255, "These are not the study's clean images."
            energies = energy(change)
            shares = [f"{energies[:n, :n].sum() / energies.sum():.0%} in low({n})" for n in (side, side // 2)]
            print(f"{source}, {attack}: {', '.join(shares)}")
            axes.semilogy(by_shell(energies), label=attack)
        axes.axhline(1, color="grey", linewidth=0.8, label="white noise")
        axes.axvline(side, color="grey", linestyle=":", label="edge of the low band")
        axes.set(title=f"From {source}", xlabel="DCT shell")
    figure.axes[0].set_ylabel("Energy per coefficient")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(out, dpi=100)
