"""Prints the paired tests of docs/claims.md, from a folder that holds each study's results under its file's name."""

import sys
from pathlib import Path

import bandprobe as bp

SIZES = (192, 96, 48, 24)
NO_BAND, NO_DEFENSE, DEFENDED = {"band": "none"}, {"defense": "none"}, ["D2", "D3", "D4"]
PREPROCESSORS = ["median(size=3)", "jpeg(quality=50)"]


def family(name):
    return {"band": [f"{name}({n})" for n in SIZES]}


# By study: what is compared, with what, and among which cells.
TESTS = {
    "sharma-figure-2": [
        (family("low"), family(other), {"grid": grid})
        for grid in ("White-box", "Grey-box", "Transfer")
        for other in ("mid", "high", "random")
    ]
    + [({"band": "low(96)"}, NO_BAND, {"grid": grid}) for grid in ("White-box", "Grey-box", "Transfer")],
    "sharma-figures-3-4": [({"band": "low(96)"}, NO_BAND, {"defense": each}) for each in ("none", DEFENDED)],
    "sharma-blur-resize": [
        ({"band": bands}, NO_BAND, {})
        for bands in (["low(96)", "low(48)"], ["resize(96)", "resize(48)"], ["blur(1)", "blur(2)"])
    ],
    "sharma-table-2": [
        ({"band": [f"low({n})" for n in (24, 16, 8, 4)]}, NO_BAND, {"source": source})
        for source in ("white-box", "Robust", "Clean")
    ],
    "strong-transfer": [
        ({"band": band}, NO_BAND, {"attack": attack, **cells})
        for band, cells in (
            ("low(96)", {"model": "ResNet-50", **NO_DEFENSE}),
            ("low(96)", {"model": "ResNet-50", "defense": PREPROCESSORS}),
            ("low(16)", {"model": "Mixup", **NO_DEFENSE}),
            ("low(16)", {"model": "Mixup", "defense": PREPROCESSORS}),
            ("low(16)", {"model": "PGD", "source": "Standard"}),
            ("low(16)", {"model": "PGD", "source": "Interpolated"}),
        )
        for attack in ("mim", "auto")
    ],
    "pixeldefend-table": [
        ({"defense": "pixeldefend"}, NO_DEFENSE, {"model": model, "source": source})
        for model, source in (("Standard", "grey-box"), ("PGD", "grey-box"), ("Standard", "white-box"))
    ],
    "post-averaging": [
        ({"defense": "post_average"}, NO_DEFENSE, {"attack": attack}) for attack in ("deepfool", "fgsm", "pgd", "auto")
    ],
    "mixup-inference": [
        ({"defense": defense}, NO_DEFENSE, {"source": source})
        for source in ("grey-box", "white-box")
        for defense in ("MI-OL", "MI-Combined", "MI-OL, 0.6")
    ]
    + [({"defense": defense}, {"defense": "crop_resize"}, {}) for defense in ("MI-OL", "MI-Combined", "MI-OL, 0.6")],
    "low-band-defences": [
        (first, second, {"eps": eps, "band": band})
        for first, second in (({"model": "Low-band"}, {"model": "PGD"}), ({"defense": "lowpass(16)"}, NO_DEFENSE))
        for eps, band in (("8/255", "none"), ("8/255", "low(8)"), ("32/255", "low(8)"))
    ],
    "purification-and-training": [
        ({"defense": defense}, NO_DEFENSE, {"source": "white-box"}) for defense in ("pixeldefend", "denoiser")
    ],
}

if __name__ == "__main__":
    for name, tests in TESTS.items():
        if not (Path(sys.argv[1]) / name).exists():
            print(f"\n{name} has not been run")
            continue
        study = bp.load_study(Path(sys.argv[1]) / name)
        print(f"\n{name}")
        for first, second, among in tests:
            found = study.compare(first, second, **among)
            figures = f"{found.first:.1%}, {found.second:.1%}, p = {found.p_sign:.1g}"
            print(f"  {first} against {second} in {among}: {figures}")
