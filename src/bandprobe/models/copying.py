"""Copies of a model: a deep one, also where `copy.deepcopy` alone refuses, and a quick one that shares its weights."""

import copy
from collections import OrderedDict
from typing import Any, TypeVar

import torch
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


def mirrored(model: nn.Module) -> nn.Module:
    """New modules on the model's own tensors, frozen. Their weights and layers can be replaced, but not written to."""
    twins: dict[int, nn.Module] = {}

    def mirror(module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # whose parts are not Python's to share
            return copy.deepcopy(module)
        if id(module) not in twins:
            twins[id(module)] = twin = object.__new__(type(module))
            state = dict(vars(module))
            state |= {name: each.copy() for name, each in state.items() if type(each) in (dict, OrderedDict)}
            parts = module._modules.items()
            state["_modules"] = {name: None if each is None else mirror(each) for name, each in parts}
            state["_parameters"] = {name: _frozen(each) for name, each in module._parameters.items()}
            vars(twin).update(state)
        return twins[id(module)]

    return mirror(model)


def _frozen(weight: nn.Parameter | None) -> nn.Parameter | None:
    return None if weight is None else nn.Parameter(weight.detach(), requires_grad=False)
