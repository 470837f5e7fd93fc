"""`bandprobe demo`: the central experiment of Sharma et al., on photographs that come with scikit-image."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from bandprobe.core.folders import claimed_folder
from bandprobe.core.progress import log
from bandprobe.data.pictures import Framing
from bandprobe.data.sources import ArrayData
from bandprobe.models.classifier import Classifier
from bandprobe.models.loading import load_model
from bandprobe.report.wording import percent, span, text_table
from bandprobe.tasks.evaluate import evaluate
from bandprobe.threat.threat import Threat

MODEL, DEFENSE, ATTACK, EPS = "timm/resnet18.a1_in1k", "median(size=3)", "mim(steps=10)", 1 / 255
BANDS = {"low band": "low(96)", "no band": None, "high band": "high(96)"}
PHOTOGRAPHS = ("chelsea", "coffee", "stereo_motorcycle", "astronaut", "rocket", "camera")


def run_demo(out: Path, overwrite: bool) -> str:
    with claimed_folder(out, {"command": "demo"}, overwrite) as folder:
        model = load_model(MODEL)
        images, results = _crops(model), []
        rows: list[dict[str, Any]] = []
        for defense in (None, DEFENSE):
            for name, band in BANDS.items():
                log.info("Attacking with %s, against %s", name, defense or "no defence")
                result = evaluate(model, images, Threat(EPS, band=band), attack=ATTACK, defense=defense, adaptive=False)
                results.append(result)
                row = {"defense": defense or "no defence", "band": name, "accuracy": result.robust_accuracy}
                rows.append(row | {"interval": result.interval})
        shown = results[len(BANDS)]
        shown.summary["comparison"] = rows
        shown.write(folder)
    table = [
        (f"{row['defense']}, {row['band']}", f"{percent(row['accuracy'])} ({span(row['interval'])})") for row in rows
    ]
    title = f"Predictions that survive {ATTACK} at {Threat(EPS)}, on {len(images)} crops of photographs."
    return text_table(f"{title} The attacker ignores the defence.", table, [])


def _crops(model: Classifier) -> ArrayData:
    """Each photograph whole, and then its four overlapping corners."""
    import skimage.data

    arrays = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    whole = [Image.fromarray(each[0] if isinstance(each, tuple) else each) for each in arrays]
    corners = [
        photo.crop((left * photo.width, top * photo.height, (left + 0.7) * photo.width, (top + 0.7) * photo.height))
        for left in (0, 0.3)
        for top in (0, 0.3)
        for photo in whole
    ]
    return ArrayData(
        torch.stack([Framing(model.info)(each) for each in whole + corners]), name="scikit-image photographs"
    )
