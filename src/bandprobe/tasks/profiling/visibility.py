"""How visible an attack is in each band."""

from typing import Any

import numpy as np
from skimage.metrics import structural_similarity

from bandprobe.attacks.problem import Problem
from bandprobe.core.thumbnails import shrunk
from bandprobe.engine.attacker import Attacker
from bandprobe.threat.threat import Threat

MAX_PSNR = 100.0  # stands for an image that was left as it was


def visibility(
    attacker: Attacker, problems: list[tuple[Threat, Problem]]
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """PSNR and SSIM under each threat, and a gallery of the first image."""
    clean = problems[0][1].region.clean
    originals, rows, shown = clean.float().cpu().numpy(), [], []
    side = min(7, *clean.shape[-2:])
    options = {"channel_axis": 0, "data_range": 1, "win_size": side - 1 + side % 2}
    for threat, problem in problems:
        images = attacker.craft(problem).images.float().cpu().numpy()
        errors = np.square(images - originals, dtype=np.float64).mean((1, 2, 3))
        psnr = -10 * np.log10(errors.clip(10 ** (-MAX_PSNR / 10)))
        ssim = [structural_similarity(*pair, **options) for pair in zip(originals, images, strict=True)]
        band = threat.band.spec if threat.band else "no band"
        rows.append({"band": band, "psnr": float(psnr.mean()), "ssim": float(np.mean(ssim)), "images": len(images)})
        shown.append(images[0])
    names = np.array([row["band"] for row in rows])
    first = originals[:1].repeat(len(rows), 0)
    return rows, shrunk({"name": names, "original": first, "adversarial": np.stack(shown)})
