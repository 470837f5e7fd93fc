"""The gallery's panels, as data URLs."""

import base64
import io

import numpy as np
from PIL import Image

from bandprobe.core.thumbnails import energy

MAX_SIDE = 448
# Dark to light through purple and orange, so that more energy reads as brighter.
_HEAT = np.array([(10, 8, 35), (87, 16, 110), (188, 55, 84), (249, 142, 9), (252, 255, 164)]) / 255


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def panels(original: np.ndarray, adversarial: np.ndarray, energies: np.ndarray | None = None) -> dict[str, str | float]:
    """`energies` is the spectrum of the perturbation at its full size, if the images have been shrunk."""
    change = adversarial - original
    gain = 0.5 / largest if (largest := float(np.abs(change).max())) else 1.0
    return {
        "original": _picture(original),
        "adversarial": _picture(adversarial),
        "perturbation": _picture(0.5 + gain * change),
        "spectrum": _picture(_spectrum(energy(change) if energies is None else energies)),
        "gain": gain,
    }


def _spectrum(energies: np.ndarray) -> np.ndarray:
    """Energy per DCT coefficient, over four decades."""
    decades = np.log10(energies.astype(np.float64) + 1e-30)
    level = np.clip((decades - max(np.quantile(decades, 0.999), -20)) / 4 + 1, 0, 1)
    return np.stack([np.interp(level, np.linspace(0, 1, len(_HEAT)), channel) for channel in _HEAT.T])


def _picture(values: np.ndarray) -> str:
    shown = values[:3] if len(values) >= 3 else values[:1].repeat(3, 0)
    image = Image.fromarray(np.rint(np.clip(shown, 0, 1) * 255).astype(np.uint8).transpose(1, 2, 0))
    image.thumbnail((MAX_SIDE, MAX_SIDE))
    image.save(content := io.BytesIO(), "PNG", compress_level=3)
    return data_url(content.getvalue(), "png")
