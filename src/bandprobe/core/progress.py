"""Progress bars and notes on standard error."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bandprobe.core.errors import printable


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


# Notes such as the class mapping are part of the result, so they show unless the user raises this logger's level.
log = logging.getLogger("bandprobe")
log.addHandler(_Notes())
log.setLevel(log.level or logging.INFO)
log.propagate = False


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Nothing is drawn unless standard error is a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
