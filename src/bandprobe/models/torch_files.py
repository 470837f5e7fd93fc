"""Files from `torch.save`, read by PyTorch's restricted loader, which runs nothing that they hold."""

import argparse
import io
import pickle
import pickletools
import struct
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from bandprobe.core.errors import InputError, brief


class _Unread:
    """Stands in for plain data that training scripts store beside the weights, so that none of it is built."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_UNREAD = [
    "numpy.dtype", "numpy.ndarray", "numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *(f"builtins.{name}" for name in ("list", "dict", "int", "float", "range")),
]  # fmt: skip


def _plain_dict(*factory: object) -> dict[Any, Any]:
    """Stands in for a `defaultdict`, whose factory is never called."""
    return {}


_HARMLESS: list[Any] = [
    argparse.Namespace, (_plain_dict, "collections.defaultdict"), *((_Unread, name) for name in _UNREAD),
]  # fmt: skip


def archive_members(path: Path) -> set[str]:
    """The names in a zip file of PyTorch's, below its top folder. There are none in any other file."""
    if not zipfile.is_zipfile(path):
        return set()
    try:
        with zipfile.ZipFile(path) as archive:
            # PyTorch never checks the sums, and writes zeros if it is told not to compute them.
            for member in (each for each in archive.infolist() if each.CRC):
                with archive.open(member) as file:
                    while file.read(2**24):
                        pass
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Copy or save it again.") from None


def read_torch_file(path: Path) -> Any:
    protocol = 2
    try:
        source, protocol = _in_protocol_2(path)
        with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
            return torch.load(source, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds Python objects, and loading them would run code. "
                "Save only the weights: torch.save(model.state_dict(), FILE)."
            ) from None
        if isinstance(error, pickle.UnpicklingError) and protocol > 2:
            raise InputError(
                f"{path} is in pickle protocol {protocol}, which PyTorch cannot read safely. "
                "Save it in the default one: torch.save(model.state_dict(), FILE)."
            ) from None
        raise InputError(f"{path} is cut off or is no checkpoint ({type(error).__name__}). Copy it again.") from None


def _in_protocol_2(path: Path) -> tuple[Path | io.BytesIO, int]:
    """The file in the only protocol that the restricted loader knows, and the protocol that it came in."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return path, _protocol(file.read(2))
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        if not archive.getinfo(name).CRC or (protocol := _protocol(archive.read(name))) <= 2:
            return path, 2
        with zipfile.ZipFile(content := io.BytesIO(), "w") as rewritten:
            for member in archive.namelist():
                rewritten.writestr(member, _respelled(archive.read(name)) if member == name else archive.read(member))
    content.seek(0)
    return content, protocol


def _protocol(start: bytes) -> int:
    return start[1] if start[:1] == pickle.PROTO else 2


def _respelled(stream: bytes) -> bytes:
    """Spell the newer opcodes as older ones. Nothing is evaluated, and any other is left for the loader to refuse."""

    def spelled(text: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(encoded := text.encode(errors="surrogatepass"))) + encoded

    operations = list(pickletools.genops(stream))
    ends = [position for _, _, position in operations[1:]] + [len(stream)]
    parts: list[bytes | str] = []  # a string stays one, and out of the memo, as it may turn out to name a global
    memo: list[str | None] = []
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        value: Any = argument
        match opcode.name:
            case "PROTO" | "FRAME":
                pass
            case "SHORT_BINUNICODE" | "BINUNICODE":
                parts.append(str(value))
            case "SHORT_BINBYTES" | "BINBYTES" | "BYTEARRAY8":
                parts += [b"c_codecs\nencode\n", value.decode("latin1"), "latin1", pickle.TUPLE2 + pickle.REDUCE]
            case "MEMOIZE":
                memo.append(parts[-1] if isinstance(parts[-1], str) else None)
                if memo[-1] is None:
                    parts.append(pickle.LONG_BINPUT + struct.pack("<I", len(memo) - 1))
            case "BINGET" | "LONG_BINGET" if value < len(memo) and memo[value] is not None:
                parts.append(str(memo[value]))
            case "STACK_GLOBAL":
                parts[-2:] = [f"c{parts[-2]!s}\n{parts[-1]!s}\n".encode()]
            case _:
                parts.append(stream[start:end])
    return b"".join(spelled(part) if isinstance(part, str) else part for part in parts)
