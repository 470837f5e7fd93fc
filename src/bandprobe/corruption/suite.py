"""The corruptions by name, and their parameters at each severity."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.core.randomness import Draws
from bandprobe.corruption import blur, digital, noise, weather

SEVERITIES = (1, 2, 3, 4, 5)
PARAMETERS = ("imagenet", "cifar")
LARGEST_SMALL = 64  # pixels. ImageNet-C's blurs are up to 40 pixels long, and leave nothing of a smaller image


@dataclass(frozen=True)
class Corruption:
    """The parameters are those of Hendrycks and Dietterich (2019): one value or tuple for each severity."""

    function: Callable[..., Tensor]
    family: str
    imagenet: list[Any]
    cifar: list[Any]


# fmt: off
CORRUPTIONS = {each.function.__name__: each for each in (
    Corruption(noise.gaussian_noise, "noise", [0.08, 0.12, 0.18, 0.26, 0.38], [0.04, 0.06, 0.08, 0.09, 0.1]),
    Corruption(noise.shot_noise, "noise", [60, 25, 12, 5, 3], [500, 250, 100, 75, 50]),
    Corruption(noise.impulse_noise, "noise", [0.03, 0.06, 0.09, 0.17, 0.27], [0.01, 0.02, 0.03, 0.05, 0.07]),
    Corruption(
        blur.defocus_blur, "blur", [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
        [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
    ),
    Corruption(
        blur.glass_blur, "blur", [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
        [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
    ),
    Corruption(
        blur.motion_blur, "blur", [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
        [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
    ),
    Corruption(
        blur.zoom_blur, "blur", [(0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11)],
        [(0.01, 7), (0.01, 12), (0.01, 16), (0.01, 21), (0.01, 26)],
    ),
    Corruption(
        weather.snow, "weather",
        [(0.1, 0.3, 3, 0.5, 10, 4, 0.8), (0.2, 0.3, 2, 0.5, 12, 4, 0.7), (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
         (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65), (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55)],
        [(0.1, 0.2, 1, 0.6, 8, 3, 0.95), (0.1, 0.2, 1, 0.5, 10, 4, 0.9), (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
         (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85), (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8)],
    ),
    Corruption(
        weather.fog, "weather", [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
        [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
    ),
    Corruption(weather.brightness, "weather", [0.1, 0.2, 0.3, 0.4, 0.5], [0.05, 0.1, 0.15, 0.2, 0.3]),
    Corruption(digital.contrast, "digital", [0.4, 0.3, 0.2, 0.1, 0.05], [0.75, 0.5, 0.4, 0.3, 0.15]),
    # These two rows are the exceptions: the first is from Michaelis et al. (2019), and the second is our own.
    Corruption(
        digital.elastic_transform, "digital", [(strength, 0.01) for strength in (12.5, 16.25, 21.25, 25, 30)],
        [(strength, 0.06) for strength in (25, 35, 45, 55, 65)],
    ),
    Corruption(
        digital.pixelate, "digital", [0.6, 0.5, 0.4, 0.3, 0.25],
        [(scale, True) for scale in (0.95, 0.9, 0.85, 0.75, 0.65)],
    ),
    Corruption(digital.jpeg_compression, "digital", [25, 18, 15, 10, 7], [80, 65, 58, 50, 40]),
    Corruption(noise.speckle_noise, "extra", [0.15, 0.2, 0.35, 0.45, 0.6], [0.06, 0.1, 0.12, 0.16, 0.2]),
    Corruption(blur.gaussian_blur, "extra", [1, 2, 3, 4, 6], [0.4, 0.6, 0.7, 0.8, 1]),
    Corruption(
        digital.saturate, "extra", [(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
        [(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
    ),
)}
# fmt: on
GROUPS = {
    **{
        family: [name for name, each in CORRUPTIONS.items() if each.family == family]
        for family in dict.fromkeys(each.family for each in CORRUPTIONS.values())
    },
    "common": [name for name, each in CORRUPTIONS.items() if each.family != "extra"],
    "all": list(CORRUPTIONS),
}


@dataclass(frozen=True)
class Suite:
    """Which corruptions a run tries."""

    names: tuple[str, ...]
    severities: tuple[int, ...]
    parameters: str | None  # None goes by the images' size
    spectrum: bool = True  # whether to also find the model's weak frequencies

    @classmethod
    def of(
        cls, names: Iterable[Any], severities: Iterable[Any], parameters: str | None, spectrum: bool = True
    ) -> "Suite":
        """`names` may hold groups too. The order and any repeats make no difference."""
        known, chosen = GROUPS | {name: [name] for name in CORRUPTIONS}, set[str]()
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InputError(f"There is no corruption {quoted(name)}. {suggest(str(name), known)}")
            chosen.update(known[name])
        for severity in (severities := list(severities)):
            if isinstance(severity, bool) or severity not in SEVERITIES:
                raise InputError(f"The severity is {quoted(severity)}. Give whole numbers from 1 to 5.")
        if not chosen or not severities:
            raise InputError("The list of corruptions or of severities is empty. Give at least one, or leave it out.")
        if parameters not in (None, *PARAMETERS):
            raise InputError(f"There are no parameters {quoted(parameters)}. {suggest(str(parameters), PARAMETERS)}")
        in_order = tuple(name for name in CORRUPTIONS if name in chosen)
        return cls(in_order, tuple(each for each in SEVERITIES if each in severities), parameters, bool(spectrum))

    def __len__(self) -> int:
        """How many corrupted copies it makes of each image."""
        return len(self.names) * len(self.severities)

    def parameters_for(self, images: Tensor) -> str:
        return self.parameters or ("cifar" if max(images.shape[2:]) <= LARGEST_SMALL else "imagenet")

    def corrupted(self, images: Tensor, name: str, severity: int, draws: Draws, levels: int = 255) -> Tensor:
        """On a grid of `levels` steps. An image meets the same draws at each severity, so that only that differs."""
        corruption = CORRUPTIONS[name]
        values = getattr(corruption, self.parameters_for(images))[severity - 1]
        arguments = values if isinstance(values, tuple) else (values,)
        result = corruption.function(images.float().contiguous(), draws.fork(name), *arguments)
        return result.clamp(0, 1).mul_(levels).round_().to(images.dtype).div_(levels).contiguous()
