"""A deep copy of a model, also where `copy.deepcopy` alone refuses."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

M = TypeVar("M")


def copied(model: M) -> M:
    """Pruning and `weight_norm` keep a computed weight as an attribute, which each call computes again."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    values = (value for module in modules for value in vars(module).values())
    memo: dict[int, Any] = {
        id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, memo)
