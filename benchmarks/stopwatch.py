"""Times a piece of work, and the part of it that is spent inside networks, forwards and backwards.

As a script it runs a bandprobe command, and prints the seconds inside networks as its last line.
"""

import contextlib
import functools
import sys
import time
from unittest import mock

import torch

from bandprobe.defenses import pixeldefend

_NETWORK_WORK = (
    (torch.nn.Module, "__call__"), (torch.autograd, "grad"), (torch.autograd, "backward"), (pixeldefend, "purify"),
)  # fmt: skip
# Modules that only route images to a network, or that are a defence's own work.
_OURS = ("bandprobe.defenses", "bandprobe.views.repairs")


class Stopwatch(contextlib.ExitStack):
    def __enter__(self):
        self.inside, self.depth = 0.0, 0
        for owner, name in _NETWORK_WORK:
            self.enter_context(mock.patch.object(owner, name, self._timed(getattr(owner, name))))
        self.started = time.perf_counter()
        return self

    def __exit__(self, *error):
        self.total = time.perf_counter() - self.started
        return super().__exit__(*error)

    def _timed(self, function):
        @functools.wraps(function)
        def timed(first, *args, **options):
            if self.depth or type(first).__module__.startswith(_OURS):
                return function(first, *args, **options)
            self.depth, started = 1, time.perf_counter()
            try:
                return function(first, *args, **options)
            finally:
                self.depth, self.inside = 0, self.inside + time.perf_counter() - started

        return timed


if __name__ == "__main__":
    from bandprobe.cli.main import main

    try:
        with Stopwatch() as watch:
            main()
    finally:
        print(watch.inside, file=sys.stderr)
