"""How a command ends."""

from pathlib import Path

from bandprobe.core.errors import printable

CELLS_FAILED, BAD_INPUT, BELOW_GATE = 1, 2, 3


def shown_path(out: Path, name: str) -> str:
    return printable(str(out.expanduser().resolve() / name))


def finish(result: object, out: Path | None) -> None:
    print(result, flush=True)  # before a gate's verdict on standard error, in a log that holds both
    if out is not None:
        print(f"\nReport: {shown_path(out, 'report.html')}", flush=True)
