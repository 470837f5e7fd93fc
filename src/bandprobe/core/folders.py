"""Output folders, in which a run deletes or replaces only the files that bandprobe wrote."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bandprobe.core.errors import InputError, brief
from bandprobe.core.files import FORMAT, PathLike, user_path, write_atomically, write_json

IDENTITY, MANIFEST, LOCK = "run.json", ".bandprobe-files", ".lock"
WEIGHTS = ("model.safetensors", "card.json")
_PAGE = ("summary.json", "per_image.csv", "report.html")
_EVALUATION = (*_PAGE, "gallery.npz", "rows.npz")
# What each command writes at the top of its folder.
OUTPUTS = {
    "evaluate": _EVALUATION, "save": _EVALUATION, "demo": _EVALUATION, "run": (*_PAGE, "cells.csv"),
    "profile": (*_PAGE, "cells.csv", "gallery.npz"), "detect": (*_PAGE, "rows.npz", "detector.safetensors"),
    "train": (*WEIGHTS, "checkpoint.safetensors"), "corruptions": _EVALUATION,
    "compare": (*_PAGE, "rows.npz", "classes.csv"), "craft": ("summary.json", "per_image.csv"),
    "export": ("cells.csv",), "certify": (*_PAGE, "rows.npz"),
}  # fmt: skip
_DERIVED = ("compare", "export")  # made from other runs in a moment, so they replace only their own kind
_STORED = re.compile(
    r"store/(study\.json|probe\.npz|\d{9}\.npz|models/\w{16}-\w{16}\.npz"
    r"|(cells|images)/\w{16}/(\d{9}\.npz|whole\.npz|probes\.json))"
)
Identity = dict[str, Any]


class Folder:
    """Every file is entered in a manifest before it is written. A file that is not in there is the user's."""

    def __init__(self, path: PathLike) -> None:
        self.root = user_path(path).absolute()
        self.own, self.listed = self._manifest(), False
        self.earlier: Identity | None = None  # of the run that is being resumed

    def new(self, name: str, adopt: bool = False) -> Path:
        """The path to write `name` to. With `adopt`, a file that is there already is known to be ours."""
        if not adopt:
            self.check_free(name)
        if not self.listed:
            self.own.add(name)
            self._list()
        elif name not in self.own:
            self.own.add(name)
            try:
                with (self.root / MANIFEST).open("a") as file:
                    file.write(f"{name}\n")
            except OSError as error:
                raise InputError(f"Cannot write to {self.root} ({error.strerror}). Fix that, and run again.") from None
        return self.root / name

    def check_free(self, name: str) -> None:
        if name not in self.own and ((path := self.root / name).exists() or path.is_symlink()):
            raise _foreign(path)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are ours, and the folders that this empties."""
        for name in (gone := self.own.intersection(names)):
            path = self.root / name
            if path.parent.resolve().is_relative_to(self.root.resolve()) and not path.is_dir():
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    for parent in Path(name).parents[:-1]:
                        (self.root / parent).rmdir()
        if gone:
            self.own = (self.own | self._manifest()) - gone  # `bandprobe report` may have added some meanwhile
            self._list()

    def _list(self) -> None:
        write_atomically(self.root / MANIFEST, "".join(f"{name}\n" for name in sorted(self.own)))
        self.listed = True

    def _manifest(self) -> set[str]:
        if (path := self.root / MANIFEST).is_file():
            return set(path.read_text(errors="replace").split())
        if not (identity := identity_in(self.root)):
            return set()
        # Format 1 kept no manifest, so its files are known by their names, and its pictures by their mark.
        stored = (each.relative_to(self.root).as_posix() for each in self.root.glob("store/**/*.*"))
        own = {name for name in (IDENTITY, *OUTPUTS[identity["command"]]) if (self.root / name).exists()}
        if identity.get("save_images"):
            pictures = (
                each for each in self.root.glob("adversarial/*") if re.fullmatch(r"\d{6}[\w-]*\.png", each.name)
            )
            own |= {f"adversarial/{each.name}" for each in pictures if b"bandprobe-prepared" in each.read_bytes()}
            own.add("adversarial/labels.csv")
        return own | set(filter(_STORED.fullmatch, stored))


def identity_in(root: Path) -> Identity | None:
    """What the folder's run.json holds, if bandprobe wrote it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        content = json.loads((root / IDENTITY).read_bytes())
        if content["command"] in OUTPUTS and isinstance(content["format"], int):
            return dict(content)
    return None


@contextmanager
def claimed_folder(
    path: PathLike,
    identity: Identity,
    overwrite: bool,
    inputs: Iterable[Path] = (),
    continues: Callable[[Identity], bool] = lambda earlier: False,
) -> Iterator[Folder]:
    """Hold a folder for the run that `identity` describes: the same run resumes, and another needs `overwrite`.

    `inputs` are the files and folders that the run reads. `continues` accepts an earlier identity that differs.
    """
    root, identity = user_path(path).absolute(), json.loads(json.dumps({"format": FORMAT, **identity}))
    lock = FileLock(root / LOCK, timeout=0)
    try:
        root.mkdir(parents=True, exist_ok=True)
        if (root / LOCK).is_symlink() or ((root / LOCK).exists() and (root / LOCK).stat().st_size):
            raise _foreign(root / LOCK)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {root}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {root} ({brief(error)}). Choose another folder.") from None
    try:
        folder, earlier = Folder(root), identity_in(root)
        if earlier is None:
            folder.own = set()
        for name in (IDENTITY, *OUTPUTS[identity["command"]]):
            folder.check_free(name)
        if earlier and (held := {name for name in folder.own - {IDENTITY} if (root / name).exists()}):
            same = earlier == identity or (earlier["format"] <= FORMAT and continues(earlier))
            if overwrite or not same:
                _check_replaceable(root, held, identity["command"], earlier["command"], inputs)
            if overwrite:
                folder.remove(folder.own - {IDENTITY, *WEIGHTS})  # old weights stay until new ones replace them
            elif same:
                folder.earlier = earlier
            else:
                raise different_run(root, _difference(earlier, identity))
        write_json(folder.new(IDENTITY), identity)
        yield folder
    finally:
        lock.release()


def _foreign(path: Path) -> InputError:
    return InputError(f"{path} exists and belongs to no bandprobe run. Move it, or choose another folder.")


def different_run(root: Path, difference: str) -> InputError:
    return InputError(
        f"{root} holds a different run ({difference}). "
        "Choose another folder, or replace it with --overwrite (overwrite=True in Python)."
    )


def _difference(earlier: Identity, identity: Identity) -> str:
    if earlier["format"] != FORMAT:
        return "another release wrote it; `bandprobe report` and bandprobe.load_result open an earlier one's"
    keys = ["command"] if earlier["command"] != identity["command"] else {**earlier, **identity}
    return f"it differs in: {', '.join(key for key in keys if earlier.get(key) != identity.get(key))}"


def _check_replaceable(root: Path, held: set[str], command: str, earlier: str, inputs: Iterable[Path]) -> None:
    if command != "train" and held & {WEIGHTS[0], "checkpoint.safetensors"}:
        raise InputError(f"{root} holds trained weights, which only a new training replaces. Choose another folder.")
    files = [root.resolve() / name for name in held]
    touched = {root.resolve(), *files, *(each.parent for each in files)}
    for path in inputs:
        if path.resolve() in touched:
            raise InputError(f"This run reads {path}, so it cannot replace what {root} holds. Choose another folder.")
    if command in _DERIVED and earlier != command:
        raise InputError(f"{root} holds a run of `{earlier}`, which `{command}` never replaces. Choose another folder.")
