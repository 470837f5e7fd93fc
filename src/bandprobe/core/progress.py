"""Progress bars and notes on standard error."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bandprobe.core.errors import printable

# Seconds between lines of progress: soon enough to show life, and then ever more rarely, to keep a log short.
FIRST_WAIT, LONGEST_WAIT, WAIT_GROWTH = 10.0, 60.0, 1.5
HUGE = 2e8  # passes times pixels. A few minutes on one core for a small network; below it the note is only noise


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
    """Yields a function that advances the bar. If standard error is no terminal, progress is logged in lines."""
    console = Console(stderr=True)
    if not console.is_terminal:
        with _logged(Tally(title, total, time.monotonic())) as tally:
            yield lambda amount: tally.advance(amount, time.monotonic())
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


def announce_cost(images: int, passes: int, pixels: int) -> None:
    """Before a huge job starts, say how large it is. `pixels` is one image's height times its width."""
    if passes * pixels >= HUGE:
        log.info(
            "This is a large job: about %s model passes on %s images, or fewer if attacks stop early. "
            "For a quick look, stop it and set a limit on the images.", f"{passes:,}", f"{images:,}",
        )  # fmt: skip


@dataclass
class Tally:
    """How far a job has come. Times are in seconds, on any one clock."""

    title: str
    total: int | None
    started: float
    done: int = 0
    advanced: float = 0.0

    def advance(self, amount: int, now: float) -> None:
        self.advanced = now
        self.done += amount

    def line(self, now: float) -> str:
        done, spent = self.done, duration(now - self.started)
        if not self.total:
            return f"{self.title}: {done:,} done after {spent}."
        line = f"{self.title}: {done:,} of {self.total:,} ({done * 100 // self.total}%) after {spent}"
        if not 0 < done < self.total:
            return f"{line}."
        # Work arrives in lumps, so the pace is measured up to the last one, or up to now if that end has passed.
        end = self.started + (self.advanced - self.started) * self.total / done
        left = end - now if end > now else (now - self.started) * (self.total - done) / done
        return f"{line}, about {duration(left)} left."


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


@contextmanager
def _logged(tally: Tally) -> Iterator[Tally]:
    """A thread keeps the time, because one shard alone may take minutes."""
    over = threading.Event()

    def report() -> None:
        wait = FIRST_WAIT
        while not over.wait(wait):
            log.info("%s", tally.line(time.monotonic()))
            wait = min(wait * WAIT_GROWTH, LONGEST_WAIT)

    (thread := threading.Thread(target=report, name="bandprobe progress", daemon=True)).start()
    try:
        yield tally
    finally:
        over.set()
        thread.join()
