"""Defences with an option that is drawn afresh for each image, as in `jpeg(quality=uniform(40, 90))`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.core.errors import InputError
from bandprobe.core.randomness import Draws
from bandprobe.core.registry import spec_of
from bandprobe.core.specs import Spec
from bandprobe.defenses.catalog import as_defenses
from bandprobe.defenses.contract import Defense, Pipeline, Preprocessor

# Each value is a defence of its own, so more values follow a range more closely and split a batch into more calls.
WHOLE_VALUES, REAL_VALUES, MAX_VARIANTS = 100, 16, 1024


class OneOf(Defense):
    """Each image goes through one of the variants, all equally likely."""

    random = True

    def __init__(self, variants: Sequence[Defense], spec: str) -> None:
        super().__init__()
        self.variants, self.held, self.spec = tuple(variants), nn.ModuleList(variants), spec
        self.passes, self.seed = max(each.passes for each in variants), variants[0].seed
        self.files = tuple(dict.fromkeys(path for each in variants for path in each.files))

    def classify(self, inner: Pipeline, images: Tensor, draws: Draws) -> Tensor:
        return self._by_variant(lambda variant, rows: variant.classify(inner, images[rows], draws[rows]), draws)

    def is_opaque(self) -> bool:
        return any(each.is_opaque() for each in self.variants)

    def review(self, inner: Pipeline, images: Tensor) -> list[str]:
        ends = self.variants[0], self.variants[-1]
        return list(dict.fromkeys(text for each in ends for text in each.review(inner, images)))

    def _by_variant(self, work: Callable[[Any, Tensor], Tensor], draws: Draws) -> Tensor:
        picks = draws.fork("variant").integers(len(self.variants))
        groups = {int(pick): (picks == pick).nonzero()[:, 0] for pick in picks.unique()}
        parts = [work(self.variants[pick], rows) for pick, rows in groups.items()]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"{self.spec} returns images of several sizes. Resize them to one inside the defence.")
        return torch.cat(parts)[torch.cat(list(groups.values())).argsort()]


class OneOfPreprocessors(OneOf, Preprocessor):
    """The batch is put together again before the model sees it."""

    classify = Preprocessor.classify

    def transform(self, images: Tensor, draws: Draws) -> Tensor:
        return self._by_variant(lambda variant, rows: variant.process(images[rows], draws[rows]), draws)


def ranged(factory: Callable[..., Any], spec: Spec) -> Defense:
    """The defence for a spec in which some options are `uniform(low, high)` or `choice(a, b, ...)`."""
    values = [_values(each) for each in (*spec.args, *spec.options.values())]
    if (count := math.prod(map(len, values))) > MAX_VARIANTS:
        raise InputError(f"{spec.name} would have {count:,} variants, and the limit is {MAX_VARIANTS:,}. Use fewer.")
    split = len(spec.args)
    variants = as_defenses(
        [
            factory(*chosen[:split], **dict(zip(spec.options, chosen[split:], strict=True)))
            for chosen in itertools.product(*values)
        ]
    )
    single = all(isinstance(each, Preprocessor) and each.passes == 1 for each in variants)
    shown = {key: each if _is_written(each) else f"<{spec_of(each)}>" for key, each in spec.options.items()}
    return (OneOfPreprocessors if single else OneOf)(variants, str(Spec(spec.name, spec.args, shown)))


def _is_written(value: Any) -> bool:
    return isinstance(value, str | int | float | Spec | None) or (
        isinstance(value, tuple) and all(map(_is_written, value))
    )


def _values(option: Any) -> Sequence[Any]:
    match option:
        case Spec("choice", (_, *_) as values, named) if not named:
            return values
        case Spec("uniform", (int(low), int(high)), named) if not named and low < high:
            count = min(high - low + 1, WHOLE_VALUES)
            return [low + (high - low) * place // (count - 1) for place in range(count)]
        case Spec("uniform", (int() | float() as low, int() | float() as high), named) if not named and low < high:
            return list(np.linspace(float(low), float(high), REAL_VALUES).tolist())
        case Spec("choice" | "uniform"):
            raise InputError(f"Cannot read {option}. Write uniform(40, 90), the lower end first, or choice(3, 5, 7).")
    return [option]
