"""How robust is an image classifier really, and at which frequencies does it give way?"""

import importlib
from typing import TYPE_CHECKING, Any

from bandprobe.core.errors import InputError
from bandprobe.core.version import VERSION as __version__

if TYPE_CHECKING:
    from bandprobe.core.registry import build
    from bandprobe.data.loading import load_data
    from bandprobe.defenses.catalog import defend
    from bandprobe.defenses.detectors import load_detector
    from bandprobe.evaluation.crafting import craft
    from bandprobe.evaluation.detection import detect
    from bandprobe.evaluation.evaluate import evaluate
    from bandprobe.evaluation.result import Result
    from bandprobe.models.loading import load_model
    from bandprobe.profiling.profile import profile
    from bandprobe.study.results import Study, load_study
    from bandprobe.study.run import run
    from bandprobe.threat.threat import Threat
    from bandprobe.training.train import train

# Each name is imported on first use, so that `bandprobe --help` does not wait for torch.
_HOMES = {
    "Result": "evaluation.result",
    "Study": "study.results",
    "Threat": "threat.threat",
    "build": "core.registry",
    "craft": "evaluation.crafting",
    "defend": "defenses.catalog",
    "detect": "evaluation.detection",
    "evaluate": "evaluation.evaluate",
    "load_data": "data.loading",
    "load_detector": "defenses.detectors",
    "load_model": "models.loading",
    "load_study": "study.results",
    "profile": "profiling.profile",
    "run": "study.run",
    "train": "training.train",
}
__all__ = [
    "InputError", "Result", "Study", "Threat", "__version__", "build", "craft", "defend", "detect", "evaluate",
    "load_data", "load_detector", "load_model", "load_study", "profile", "run", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bandprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bandprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
