"""`file.py:function` and `package.module:function`: code that the user names on purpose."""

import importlib
import importlib.util
import inspect
import operator
import re
import sys
from pathlib import Path
from typing import Any

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import user_path
from bandprobe.core.fingerprints import fingerprint

_REFERENCE = re.compile(r"(?P<module>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def import_reference(text: str) -> Any:
    """The object that `text` names. A class or function that needs no arguments is called to make it."""
    location, _, name = text.rpartition(":")
    try:
        module = _import_file(user_path(location)) if location.endswith(".py") else _import_module(location)
        try:
            found = operator.attrgetter(name)(module)
        except AttributeError:
            public = [each for each in vars(module) if not each.startswith("_")]
            raise InputError(f"{location} has no {quoted(name)}. {suggest(name, public)}") from None
        return found() if _is_factory(found) else found
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{text} failed to load ({brief(error)}). Check that it runs on its own.") from error


def _is_factory(found: Any) -> bool:
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError:
        if inspect.isclass(found):
            raise
        return False
    return True


def _import_module(name: str) -> Any:
    _search_in(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    _search_in(path.resolve().parent)
    spec = importlib.util.spec_from_file_location(f"_bandprobe_{path.stem}_{fingerprint([path.resolve()])}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_in(folder: Path) -> None:
    """Let the user's code import its neighbours, as it could when run as a script."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
