"""All that a model, defence or attack is made of: weights, settings, and the user's code with what it refers to."""

import argparse
import builtins
import dis
import functools
import importlib.util
import inspect
import io
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bandprobe.core.registry import is_ours

MAX_ITEMS, MAX_DEPTH = 10_000, 60
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.number)
_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_SYSTEM = ("/proc/", "/sys/", "/dev/")
_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}


def ingredients(*things: Any) -> list[object]:
    """Values to fingerprint. Tensors are listed, not copied. Ask before calling a model, which may keep state."""
    seen: dict[int, object] = {}  # holding each object keeps its id from being used again

    def walk(thing: Any, depth: int) -> Iterator[object]:
        if isinstance(thing, _PLAIN):
            yield thing
        elif id(thing) not in seen and depth < MAX_DEPTH:
            seen[id(thing)] = thing
            if isinstance(thing, Tensor) or (isinstance(thing, np.ndarray) and thing.dtype.kind in "biufc"):
                yield thing
                return
            yield type(thing).__qualname__
            for part in _parts(thing):
                yield from walk(part, depth + 1)

    return [part for thing in things for part in walk(thing, 0)]


def _parts(thing: Any) -> list[Any]:
    match thing:
        case torch.jit.ScriptModule():  # a traced one hides its weights in a wrapper, and a frozen one in its code
            modules: list[Any] = list(thing.modules())
            programs = [each.code_with_constants for each in modules if hasattr(each, "code_with_constants")]
            return [*thing.state_dict().values(), *((code, values.const_mapping) for code, values in programs)]
        case nn.Module():
            state = {name: value for name, value in vars(thing).items() if name not in _BOOKKEEPING}
            if is_ours(thing):  # its other attributes are described by its spec, or are caches
                state = {name: value for name, value in state.items() if callable(value) or name.startswith("_")}
                state["spec"] = thing.extra_repr()
            hooks = [*thing._forward_pre_hooks.values(), *thing._forward_hooks.values()]
            return [type(thing), *state, *state.values(), *hooks]
        case Mapping() if len(thing) <= MAX_ITEMS:
            return [*thing, *thing.values()]
        case PurePath():
            return [str(thing)]
        case list() | tuple():
            return list(thing[:MAX_ITEMS])
        case set() | frozenset():
            return sorted(repr(each) for each in thing if isinstance(each, _PLAIN))
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case MethodType():
            return [thing.__func__, thing.__self__]
        case staticmethod() | classmethod():
            return [thing.__func__]
        case FunctionType():
            return _function_parts(thing)
        case CodeType():
            return [thing.co_code, thing.co_names, *thing.co_consts]
        case ModuleType():
            return [_source(getattr(thing, "__file__", None))] if _is_own(thing.__name__) else [thing.__name__]
        case type() if _is_own(thing.__module__):
            kinds = (*_PLAIN, tuple, FunctionType, staticmethod, classmethod)
            members = [
                value for name, value in vars(thing).items() if isinstance(value, kinds) and name != "__module__"
            ]
            return [sys.modules.get(thing.__module__), *thing.__bases__, *members]
        case type():
            return [thing.__qualname__]
    # The standard library's other objects, such as loggers and locks, hold no settings and never look the same twice.
    standard = type(thing).__module__.partition(".")[0] in sys.stdlib_module_names
    if standard and not isinstance(thing, SimpleNamespace | argparse.Namespace):
        return [getattr(thing, "__wrapped__", None)]
    slots = [getattr(thing, name, None) for name in getattr(type(thing), "__slots__", ())]
    state = {
        name: value for name, value in getattr(thing, "__dict__", {}).items() if name != "files" or not is_ours(thing)
    }
    return [type(thing), state, slots]


@contextmanager
def files_read() -> Iterator[list[object]]:
    """Yields a list that ends up with the contents of the user's files that were read inside, such as settings."""
    real, opened, contents = builtins.open, dict[str, bool](), list[object]()

    def noting(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            name = os.path.realpath(file)
            opened[name] = opened.get(name, True) and set(mode) <= set("rbt")
        return real(file, mode, *args, **options)

    builtins.open = io.open = noting
    try:
        yield contents
    finally:
        builtins.open = io.open = real
    names = (name for name, only_read in opened.items() if only_read and not name.startswith((*_LIBRARIES, *_SYSTEM)))
    contents += [np.fromfile(name, np.uint8) for name in names if Path(name).is_file()]


def _function_parts(function: FunctionType) -> list[Any]:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a name that is not bound yet
            captured.append(cell.cell_contents)
    if not _is_own(function.__module__):
        return [function.__qualname__, *filter(callable, captured)]  # a decorator holds the function that it wraps
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    names = sorted({name for code in codes for name in code.co_names})
    referred = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in referred:
        if isinstance(module, ModuleType) and _is_own(module.__name__):
            attributes = (vars(module)[name] for name in names if name in vars(module))
            referred += [each for each in attributes if not any(each is other for other in referred)]
    imports = [step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    for name in imports:
        with suppress(ImportError, ValueError):
            referred += [_source(spec.origin)] if (spec := importlib.util.find_spec(name)) else []
    settings = function.__defaults__, function.__kwdefaults__, vars(function)
    return [sys.modules.get(function.__module__), function.__code__, *settings, *captured, *referred]


def _is_own(module: str | None) -> bool:
    if module is None or module.partition(".")[0] in ("bandprobe", *sys.stdlib_module_names):
        return False
    return not str(getattr(sys.modules.get(module), "__file__", None)).startswith(_LIBRARIES)


def _source(path: str | None) -> bytes | None:
    """A script or a notebook also holds code that has nothing to do with the model, so its file does not count."""
    if path is None or path.startswith(_LIBRARIES) or path == getattr(sys.modules["__main__"], "__file__", None):
        return None
    with suppress(OSError):
        return Path(path).read_bytes()
    return None
