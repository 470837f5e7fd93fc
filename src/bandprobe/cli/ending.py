"""How a command ends."""

from pathlib import Path

from bandprobe.core.errors import printable

CELLS_FAILED, BAD_INPUT, BELOW_GATE = 1, 2, 3


def finish(result: object, out: Path) -> None:
    print(f"{result}\n\nReport: {printable(str(out.expanduser().resolve() / 'report.html'))}")
