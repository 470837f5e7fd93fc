"""A gallery of large images, at a size worth storing."""

import numpy as np
import torch
import torch.nn.functional as F

# Images up to the first size are kept as they are. Four of the second, stored twice, make a folder of under 20 MB.
LARGEST, SIDE = 300, 224


def energy(change: np.ndarray) -> np.ndarray:
    """Per coefficient of the orthonormal DCT-II, as the mean over the channels."""
    from scipy.fft import dctn

    return np.mean([np.square(dctn(channel, norm="ortho")) for channel in change], 0)


def shrunk(gallery: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Shrinking loses the high frequencies, so the perturbations' energy is taken first, and kept as `energy`."""
    originals, attacked = gallery["original"], gallery["adversarial"]
    if not len(originals) or (longest := max(originals.shape[2:])) <= LARGEST:
        return gallery
    size = [max(1, round(side * SIDE / longest)) for side in originals.shape[2:]]

    def small(values: np.ndarray) -> np.ndarray:
        return F.interpolate(torch.from_numpy(values), size, mode="area").numpy()

    energies = [small(energy(new - old)[None, None])[0, 0] for old, new in zip(originals, attacked, strict=True)]
    return gallery | {"original": small(originals), "adversarial": small(attacked), "energy": np.stack(energies)}
