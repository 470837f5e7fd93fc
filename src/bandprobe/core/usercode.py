"""`file.py:Name(option=1)` and `package.module:Name`: code that the user names on purpose."""

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from bandprobe.core.batching import is_out_of_memory
from bandprobe.core.errors import InputError, brief, located, quoted, suggest
from bandprobe.core.files import user_path
from bandprobe.core.fingerprints import fingerprint
from bandprobe.core.randomness import Draws
from bandprobe.core.specs import parse_spec

# A path may hold brackets, but not the bracket and quote that open another spec's option.
_REFERENCE = re.compile(
    r"(?P<module>(?!\w+\(.*['\"]).+?\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_][\w.]*)(?P<call>\(.*\))?", re.DOTALL
)
PREFIX = "_bandprobe_"  # of the modules that are made from users' files
_folders: dict[str, None] = {}  # that code was loaded from, the latest last
_sources: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()  # of the neighbours that were imported here
_on_path: list[list[str]] = []  # the folders that each open `users_folders` has added to sys.path


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def location_of(text: str) -> str:
    """The file or module of a reference, and any other text as it is."""
    return found["module"] if (found := _REFERENCE.fullmatch(text)) else text


def import_reference(text: str, **options: Any) -> Any:
    """The object that `text` names, made with the options in its brackets."""
    parts = _REFERENCE.fullmatch(text)
    assert parts is not None
    location, name, call = parts["module"], parts["name"], parse_spec(f"options{parts['call'] or ''}")
    is_file = location.endswith(".py")
    folder = str(user_path(location).resolve().parent if is_file else Path.cwd())
    _folders[folder] = _folders.pop(folder, None)
    try:
        with users_folders(), _own_neighbours(Path(folder)) if is_file else nullcontext():
            module = _import_file(user_path(location)) if is_file else importlib.import_module(location)
            try:
                found = operator.attrgetter(name)(module)
            except AttributeError:
                public = [each for each in vars(module) if not each.startswith("_")]
                raise InputError(f"{location} has no {quoted(name)}. {suggest(name, public)}") from None
            return instantiated(found, *call.args, **call.options | options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{text} failed to load ({brief(error)}). Check that it runs on its own.") from error


def instantiated(found: Any, /, *args: Any, **options: Any) -> Any:
    """What a class or function makes of these arguments. If it needs more, such as images, it is the part itself."""
    maker = found
    while isinstance(maker, functools.partial):
        maker = maker.func
    if not (inspect.isclass(maker) or inspect.isfunction(maker)):
        if args or options:
            raise TypeError(f"a {type(found).__name__} that is already made takes no options")
        return found
    signature = inspect.signature(found)
    signature.bind_partial(*args, **options)
    try:
        signature.bind(*args, **options)
    except TypeError:
        if inspect.isclass(maker) and not takes_model(found):
            raise
    else:
        return found(*args, **options)
    if args:
        raise TypeError(f"give its options by name, as in {maker.__name__}({list(signature.parameters)[-1]}=...)")
    if not options:
        return found
    part = functools.partial(found, **options)
    vars(part).update(vars(found) if inspect.isfunction(found) else {})  # what a defence declares about itself
    return part


def takes_model(part: Any) -> bool:
    """Whether its first parameter is `model`, and is still to be given."""
    with suppress(TypeError, ValueError, StopIteration):
        first = next(iter(inspect.signature(part).parameters.values()))
        return first.name == "model" and first.default is first.empty
    return False


@contextmanager
def blamed(part: str) -> Iterator[None]:
    """Turns an error in a user's part into a message that names it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{part} fails ({located(error)}). Check it on a few images.") from error


class ModelHandle(nn.Module):
    """The `model` that a user's attack or defence is handed: an ordinary module from images to logits."""

    def __init__(self) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(0), requires_grad=False)  # libraries read the device from a parameter
        self.eval()

    def __deepcopy__(self, memo: object) -> "ModelHandle":
        return self  # a closure in the user's code would go on holding this one

    def point_at(self, classify: Callable[[Tensor, Draws], Tensor], draws: Draws) -> "ModelHandle":
        self.classify, self.draws, self.calls = classify, draws, 0
        return self.to(draws.keys.device)

    def forward(self, images: Tensor) -> Tensor:
        self.calls += 1
        rows, count = torch.arange(len(images), device=self.anchor.device), len(self.draws.keys)
        return self.classify(images, self.draws[rows % count].fork(self.calls).split(rows // count))


def with_model(part: Any, model: ModelHandle) -> Any:
    return instantiated(functools.partial(part, model))


class LoadedFiles:
    """Stands for the user's files that this process has run. Sent to a worker, it runs them there too."""

    def __reduce__(self) -> tuple[Any, ...]:
        files = [str(module.__file__) for name, module in list(sys.modules.items()) if name.startswith(PREFIX)]
        return _load_again, (list(_folders), files)


def _load_again(folders: list[str], files: list[str]) -> None:
    sys.path[:0] = reversed(folders)
    for file in reversed(files):  # the latest first, in case two register one name
        with suppress(Exception):  # the run may not need it, and fails with its own message if it does
            _import_file(Path(file))


@contextmanager
def users_folders() -> Iterator[None]:
    """Inside, the user's code can import its neighbours, as it could when run as a script."""
    outermost = not _on_path
    added = [folder for folder in reversed(_folders) if folder not in sys.path]
    sys.path[:0] = added
    _on_path.append(added)
    try:
        yield
    finally:
        if outermost:  # code that a run loads may import its neighbours for as long as the run lasts
            sys.path[:] = [folder for folder in sys.path if not any(folder in each for each in _on_path)]
            _on_path.clear()


@contextmanager
def _own_neighbours(folder: Path) -> Iterator[None]:
    """Inside, an import finds the folder's module as it is now, and not an older one or a namesake from elsewhere."""

    def neighbours() -> dict[str, Path]:
        tops = (
            {each.stem for each in folder.iterdir()} - sys.stdlib_module_names - {"bandprobe"}
            if folder.is_dir()
            else set()
        )
        names = (name for name in list(sys.modules) if name.partition(".")[0] in tops)
        paths = ((name, folder / f"{name.replace('.', '/')}{end}") for name in names for end in (".py", "/__init__.py"))
        return {name: path for name, path in paths if path.is_file() and _source_of(sys.modules[name]) is not None}

    known = neighbours()
    stale = any(_source_of(sys.modules[name]) != path.read_bytes() for name, path in known.items())
    replaced = {name: sys.modules.pop(name) for name in known if stale}
    before, bytecode, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = bytecode
        _sources.update(
            {sys.modules[name]: path.read_bytes() for name, path in neighbours().items() if name not in before}
        )
        sys.modules.update({name: module for name, module in replaced.items() if module not in _sources})


def _source_of(module: ModuleType) -> bytes | None:
    """As it was loaded, if that is known. An installed library has none here."""
    file = getattr(module, "__file__", None)
    if not file or "site-packages" in Path(file).parts:
        return None
    return _sources.get(module) or (Path(file).read_bytes() if Path(file).is_file() else b"")


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    name = f"{PREFIX}{path.stem}_{fingerprint([path.resolve()])}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader)
    sys.modules.pop(name, None)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # From the source itself: cached bytecode misses an edit that keeps the file's size and second.
    exec(spec.loader.source_to_code(path.read_bytes(), str(path.resolve())), vars(module))
    return module
