"""Telling a file that holds a whole model from one that holds only weights."""

from pathlib import Path
from typing import Literal

from bandprobe.models.torch_files import archive_members

Kind = Literal["ONNX", "TorchScript", "torch.export"]


def program_kind(path: Path) -> Kind | None:
    """Also refuses an archive whose bytes are damaged."""
    if path.suffix.lower() == ".onnx":
        return "ONNX"
    members = archive_members(path)
    if members & {"archive_format", "serialized_exported_program.json"}:
        return "torch.export"
    return "TorchScript" if "constants.pkl" in members else None
