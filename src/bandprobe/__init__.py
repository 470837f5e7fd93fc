"""How robust is an image classifier really, and at which frequencies does it give way?"""

import importlib
from typing import TYPE_CHECKING, Any

from bandprobe.core.errors import InputError
from bandprobe.core.version import VERSION as __version__

if TYPE_CHECKING:
    from bandprobe.attacks.problem import Attack, Outcome, Problem
    from bandprobe.core.findings import Finding
    from bandprobe.core.registry import build, register
    from bandprobe.data.loading import load_data
    from bandprobe.defenses.catalog import defend
    from bandprobe.defenses.contract import Defense
    from bandprobe.defenses.detectors import load_detector
    from bandprobe.models.loading import load_model
    from bandprobe.results.evaluation import Result
    from bandprobe.results.loading import load_result
    from bandprobe.results.study import Study, load_study
    from bandprobe.tasks.attacker import attacker
    from bandprobe.tasks.certify import certify
    from bandprobe.tasks.compare import compare
    from bandprobe.tasks.corruptions import corruptions
    from bandprobe.tasks.craft import craft
    from bandprobe.tasks.detect import detect
    from bandprobe.tasks.evaluate import evaluate
    from bandprobe.tasks.profiling.profile import profile
    from bandprobe.tasks.study.run import run
    from bandprobe.tasks.training.train import train
    from bandprobe.threat.threat import Threat

# Each name is imported on first use, so that `bandprobe --help` does not wait for torch.
_HOMES = {
    "Attack": "attacks.problem",
    "Defense": "defenses.contract",
    "Finding": "core.findings",
    "Outcome": "attacks.problem",
    "Problem": "attacks.problem",
    "Result": "results.evaluation",
    "Study": "results.study",
    "Threat": "threat.threat",
    "attacker": "tasks.attacker",
    "build": "core.registry",
    "certify": "tasks.certify",
    "compare": "tasks.compare",
    "corruptions": "tasks.corruptions",
    "craft": "tasks.craft",
    "defend": "defenses.catalog",
    "detect": "tasks.detect",
    "evaluate": "tasks.evaluate",
    "load_data": "data.loading",
    "load_detector": "defenses.detectors",
    "load_model": "models.loading",
    "load_result": "results.loading",
    "load_study": "results.study",
    "profile": "tasks.profiling.profile",
    "register": "core.registry",
    "run": "tasks.study.run",
    "train": "tasks.training.train",
}
__all__ = [
    "Attack", "Defense", "Finding", "InputError", "Outcome", "Problem", "Result", "Study", "Threat", "__version__",
    "attacker", "build", "certify", "compare", "corruptions", "craft", "defend", "detect", "evaluate",
    "load_data", "load_detector", "load_model", "load_result", "load_study", "profile", "register", "run", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bandprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bandprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
