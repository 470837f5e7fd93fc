"""How a command ends."""

from pathlib import Path

from bandprobe.core.errors import printable

CELLS_FAILED, BAD_INPUT, BELOW_GATE = 1, 2, 3


def finish(result: object, out: Path | None) -> None:
    print(result, flush=True)  # before a gate's verdict on standard error, in a log that holds both
    if out is not None:
        print(f"\nReport: {printable(str(out.expanduser().resolve() / 'report.html'))}", flush=True)
