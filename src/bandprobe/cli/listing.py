"""`bandprobe list`."""

import inspect
from collections.abc import Callable
from itertools import starmap
from typing import Any

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.core.registry import HOMES, components
from bandprobe.core.specs import show_pixels
from bandprobe.corruption.suite import CORRUPTIONS
from bandprobe.networks.weights import load_tensors, locate, shipped_names

_OTHER_MODELS = {
    "OWNER/NAME, or a folder": "A timm or transformers model on the Hugging Face Hub, or what `bandprobe train` wrote.",
    "torchvision:NAME": "A torchvision classifier with its default weights.",
    "FILE.onnx, FILE.pt, FILE.pt2": "A whole model in ONNX, TorchScript or torch.export form.",
    "file.py:function, package.module:function": "A function that returns your own model.",
}


def listing(kind: str | None) -> str:
    kinds = {f"{each}{'es' if each.endswith('s') else 's'}": each for each in (*HOMES, "corruption", "model")}
    word = (kind or "").lower().replace("defence", "defense")
    if not (wanted := [plural for plural, each in kinds.items() if word in ("", plural, each)]):
        raise InputError(f"Cannot list {quoted(kind)}. {suggest(word, kinds)}")
    sections, unregistered = [], {"models": _models, "corruptions": _corruptions}
    for each in wanted:
        entries = (
            unregistered[each]() if each in unregistered else dict(starmap(_entry, components(kinds[each]).items()))
        )
        sections.append("\n".join([each.capitalize(), *(f"  {name}\n      {text}" for name, text in entries.items())]))
    return "\n\n".join(sections)


def _entry(name: str, factory: Callable[..., Any]) -> tuple[str, str]:
    def option(parameter: inspect.Parameter) -> str:
        value = parameter.default
        if value is parameter.empty:
            return parameter.name
        return f"{parameter.name}={show_pixels(value) if isinstance(value, float) else repr(value)}"

    options = ", ".join(map(option, inspect.signature(factory).parameters.values()))
    return f"{name}({options})" if options else name, (inspect.getdoc(factory) or "").partition("\n")[0]


def _corruptions() -> dict[str, str]:
    return {f"{name} ({each.family})": inspect.getdoc(each.function) or "" for name, each in CORRUPTIONS.items()}


def _models() -> dict[str, str]:
    entries = {}
    for name in shipped_names():
        card = load_tensors(locate(f"builtin:{name}"))[1]["card"]
        measured = "; ".join(f"{key.replace('_', ' ')} {value}" for key, value in card.get("measured", {}).items())
        entries[f"builtin:{name}"] = f"Recipe {card['recipe']}: {measured}."
    return entries | _OTHER_MODELS
