"""Runs whose per-image results are pinned in recorded.json. `python tests/recorded_runs.py` records them anew.

They are in float64, so that another processor's rounding changes no step.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

import bandprobe as bp

RELEASED = Path(__file__).parent / "released" / "0.1.0"
RECORDED = Path(__file__).with_name("recorded.json")
LINF, L2 = 8 / 255, 0.5


def images(count):
    with np.load(RELEASED / "images.npz") as arrays:
        return torch.from_numpy(arrays["x"][:count]).permute(0, 3, 1, 2).double() / 255, arrays["y"][:count]


def model(name="pgd"):
    return bp.load_model(f"builtin:cifar10-{name}").double()


def evaluated(threat, count=16, **options):
    rows = bp.evaluate(model(), images(count), threat, **options).per_image()
    return {name: values for name, values in rows.items() if name not in ("id", "name")}


def detected():
    columns = bp.detect(model(), images(64), "confidence", bp.Threat(LINF), limit=16).columns
    return {name: values.tolist() for name, values in columns.items() if name != "knows the detector/score"}


def studied():
    study = {
        "data": images(12), "eps": LINF, "models": "net", "attacks": "mim(steps=3)", "bands": ["none", "low(8)"],
        "defenses": ["none", "median"], "sources": ["white-box", "other"],
        "names": {"net": model(), "other": model("interpolated")},
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        return bp.run(study, folder).per_image()[["prediction", "robust", "distance", "leak"]].to_dict("list")


RUNS = {
    "auto": lambda: evaluated(bp.Threat(LINF), 32),
    "auto in L2": lambda: evaluated(bp.Threat(L2, "l2")),
    "auto, a curve, defended": lambda: evaluated(
        [bp.Threat(eps, band="low(16)", strict=False) for eps in (LINF / 2, LINF)], 8, defense="median"
    ),
    "pgd, targeted and random": lambda: evaluated(
        bp.Threat(LINF), attack="pgd(steps=5)", targets="random", defense="resize_pad"
    ),
    "pgd, a curve in an L2 band": lambda: evaluated(
        [bp.Threat(eps, "l2", "low(8)") for eps in (L2, 2 * L2)], attack="pgd(steps=5)"
    ),
    "apgd, strict": lambda: evaluated(bp.Threat(LINF, band="high(24)", strict=True), 8, attack="apgd(steps=10)"),
    "square": lambda: evaluated(bp.Threat(L2, "l2"), attack="square(queries=30)"),
    "grey-box": lambda: evaluated(bp.Threat(LINF), attack="mim", defense="jpeg", adaptive=False),
    "transfer": lambda: evaluated(bp.Threat(LINF), attack="di(steps=3)", source=model("interpolated")),
    "detect": detected,
    "study": studied,
}

if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(run())}" for name, run in RUNS.items())
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
