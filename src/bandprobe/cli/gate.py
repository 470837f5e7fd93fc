"""The exit status that lets an evaluation stop a release."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from bandprobe.cli.ending import BELOW_GATE
from bandprobe.core.errors import InputError, printable

if TYPE_CHECKING:
    from bandprobe.results.summary import Summary


@dataclass(frozen=True)
class Gate:
    """The shares that the lower end of an interval must reach: over all images, and in every class."""

    overall: float | None
    each_class: float | None

    def __post_init__(self) -> None:
        for option, share in (("--fail-under", self.overall), ("--fail-worst-class-under", self.each_class)):
            if share is not None and not 0 <= share <= 1:
                raise InputError(f"{option} is {share:g}. Give a share from 0 to 1, such as 0.4 for 40%.")

    @property
    def is_set(self) -> bool:
        return self.overall is not None or self.each_class is not None

    @property
    def option(self) -> str:
        return "--fail-worst-class-under" if self.overall is None else "--fail-under"

    def apply(self, record: "Summary") -> None:
        if not self.is_set:
            return
        if not record.is_robustness:
            print("The gate was applied to this attack's accuracy, which is not a robustness figure.", file=sys.stderr)
        if reason := self._failure(record):
            print(f"Failed: {printable(reason)}.", file=sys.stderr)
            raise typer.Exit(BELOW_GATE)

    def _failure(self, record: "Summary") -> str | None:
        if record.inconclusive:
            return "the run is inconclusive"
        if self.overall is not None and record.proven < self.overall:
            return f"the interval's lower end, {record.proven:.1%}, is below {self.overall:.1%}"
        if self.each_class is not None and record.weak_spots:
            # A model of 1,001 outputs has a background class, which no image belongs to.
            settings, seen = record.settings.model_dump(), len(record.weak_spots.classes)
            classes = settings["among"] or settings["classes"] - (settings["reject"] is not None) - (
                settings["classes"] == 1001
            )
            if seen < classes:
                remedy = "Add some, or name the classes with --among"
                return f"only {seen:,} of the model's {classes:,} classes have an image. {remedy}"
            worst = min(record.weak_spots.classes, key=lambda each: each.interval[0])
            if worst.interval[0] < self.each_class:
                return (
                    f"{worst.name} keeps {worst.accuracy:.1%} of its {worst.images:,} images, and the interval's "
                    f"lower end, {worst.interval[0]:.1%}, is below {self.each_class:.1%}"
                )
        return None
