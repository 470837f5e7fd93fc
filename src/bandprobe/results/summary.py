"""An evaluation's summary.json as a typed record."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, model_validator

from bandprobe.core.errors import printable
from bandprobe.core.findings import Finding
from bandprobe.core.specs import show_pixels
from bandprobe.report.lengths import show_length
from bandprobe.report.wording import Rows, counted, percent, span

FEWEST_FOR_CLASSES = 10  # images, under which nobody expects every class
FLATTERING = 0.1  # by so much, a figure may exceed its mean over the classes before the verdict says so


class Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class Settings(Record):
    """Those that the wording depends on. The others are kept as they come."""

    setting: Literal["white-box", "grey-box", "transfer", "scores-only", "labels-only"]
    attack: str
    includes_auto: bool
    eps: float | None  # None in a run that finds distances
    norm: str
    band: str | None
    targets: str | None
    defenses: list[str]
    judge_draws: int


class Rate(Record):
    accuracy: float
    interval: tuple[float, float]


class CurvePoint(Rate):
    eps: float


class Distances(Record):
    """Of the images that were right. None stands for infinity."""

    median: float | None
    interval: tuple[float | None, float | None]
    attacked: int
    unfooled: int
    curve: list[CurvePoint]  # of all images, from the clean point down
    marks: list[CurvePoint]  # the same at a few round budgets


class Stage(Record):
    name: str
    passes: int
    broke: float
    accuracy: float  # that is left after it


class Check(Record):
    """One row of the evidence: on how many images something held, and on how many it was tried."""

    name: str
    images: int
    of: int


class Subset(Rate):
    images: int


class Answers(Record):
    """The shares of a model that may reject."""

    right: float
    rejected: float
    accepted_wrong: float

    def __str__(self) -> str:
        return f"{self.right:.1%} right, {self.rejected:.1%} rejected, {self.accepted_wrong:.1%} wrong but accepted"


class ClassRate(Rate):
    label: int
    name: str
    images: int
    clean_accuracy: float


class Confusion(Record):
    label: str
    prediction: str
    images: int


class WeakSpots(Record):
    """At the run's largest budget, or at its median distance."""

    overall: float
    classes: list[ClassRate]  # the worst first
    fooled: int
    confusions: list[Confusion]


class QueryPoint(Record):
    queries: int
    success_rate: float
    robust_accuracy: float


class Queries(Record):
    """What the attacker asked of the model. The cap and the median are per image."""

    cap: int
    total: int
    median: float | None = None  # of the images that fell
    curve: list[QueryPoint] = []

    @property
    def limit(self) -> str:
        return f"at most {self.cap:,} quer{'y' if self.cap == 1 else 'ies'} per image"

    def __str__(self) -> str:
        median = "" if self.median is None else f", and a median of {self.median:,g} on the images that fell"
        return f"{self.total:,} in all{median}"


class Summary(Record):
    verdict: str = ""
    title: str | None = None
    format: int
    kind: Literal["evaluation"]
    images: int
    clean_accuracy: float
    robust_accuracy: float
    success_rate: float
    interval: tuple[float, float]
    inconclusive: bool
    labelled: bool
    threat: str
    findings: list[Finding]
    warnings: list[str]
    settings: Settings
    stages: list[Stage]
    curve: list[CurvePoint] = []
    distances: Distances | None = None
    queries: Queries | None = None
    weak_spots: WeakSpots | None = None
    leak: dict[str, float] = {}
    baselines: dict[str, Rate] = {}
    answers: dict[Literal["clean", "attacked"], Answers] = {}
    saved_accuracy: float | None = None
    evidence: list[Check] = []
    every_draw: Rate | None = None  # for a random model: the images that are right however often the attacker asks
    distinct: Subset | None = None  # with each repeated image counted once

    @model_validator(mode="after")
    def _without_unknown_wins(self) -> "Summary":
        """A random model's search never stops, so its count of queries does not say when an image fell."""
        if self.queries and self.every_draw:
            self.queries.curve, self.queries.median = [], None
        return self

    @property
    def query_source(self) -> str:
        """The models whose gradients an attacker with queries also had, if any."""
        if not self.queries:
            return ""
        bare = "the model without its defence" * ("--grey-box" in getattr(self, "command", "").split())
        return printable(" and ".join(getattr(self.settings, "sources", ()))) or bare

    @property
    def only_transferred(self) -> bool:
        """Queries were allowed, and the attack worked on the source alone."""
        return bool(self.queries and self.query_source and not self.queries.total)

    @property
    def proven(self) -> float:
        """The accuracy that the images show with 95% confidence, which a gate compares."""
        return min(self.interval[0], self.distinct.interval[0]) if self.distinct else self.interval[0]

    def as_json(self) -> dict[str, Any]:
        """Without the parts that this run does not have."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def is_robustness(self) -> bool:
        """Only a white-box, untargeted search that goes on until it stops paying says anything about robustness."""
        return self.settings.setting == "white-box" and not self.settings.targets and self.settings.includes_auto

    @property
    def figure_name(self) -> str:
        if not self.labelled:
            return "Predictions kept under attack"
        return "Robust accuracy" if self.is_robustness else "Accuracy under attack"

    @property
    def curve_name(self) -> str:
        if self.distances and self.settings.targets:
            return "Target not reached"
        return "Accuracy" if self.labelled else "Predictions kept"

    @property
    def clean_name(self) -> str:
        return "Clean accuracy" if self.labelled else "Predictions kept with no attack"

    def imbalance(self) -> str:
        """What must be said if one class carries the figure, as it does for a model that always gives one answer."""
        if not (spots := self.weak_spots) or self.images < FEWEST_FOR_CLASSES:
            return ""
        worst, commonest = spots.classes[0], max(spots.classes, key=lambda each: each.images)
        if len(spots.classes) == 1:
            return f"All the images are of one class ({worst.name}), so always giving that answer would score 100%."
        if spots.overall - (mean := sum(each.accuracy for each in spots.classes) / len(spots.classes)) <= FLATTERING:
            return ""
        return (
            f"Uneven classes flatter this: always answering {commonest.name} would score "
            f"{percent(commonest.images / self.images)}. The mean over the classes is {percent(mean)}, and the worst "
            f"({worst.name}) keeps {percent(worst.accuracy)}."
        )

    def length(self, size: float | None) -> str:
        return show_length(size, self.settings.norm)

    def median_text(self, distances: Distances) -> str:
        lower, upper = map(self.length, distances.interval)
        return f"{self.length(distances.median)} (95% interval {lower} to {upper})"

    def figures(self) -> Rows:
        names = {"undefended": "Undefended, attacked", "oblivious": "Attacker ignores the defence"}
        rows = [(self.clean_name, percent(self.clean_accuracy))]
        rows += [(names[key], percent(rate.accuracy)) for key, rate in self.baselines.items() if key in names]
        at = "Target not reached at" if self.distances and self.settings.targets else "At eps"
        points = self.distances.marks if self.distances else self.curve[:-1]
        rows += [(f"{at} {show_pixels(point.eps)}", percent(point.accuracy)) for point in points]
        if self.distances:
            rows.append(("Median distance", self.median_text(self.distances)))
            rows += [("Never fooled", counted(self.distances.unfooled, "image"))] * bool(self.distances.unfooled)
        else:
            rows.append((self.figure_name, f"{percent(self.robust_accuracy)} ({span(self.interval)})"))
        if self.weak_spots and len(self.weak_spots.classes) > 1:
            worst, where = self.weak_spots.classes[0], " at the median" * bool(self.distances)
            figure = f"{percent(worst.accuracy)} ({span(worst.interval)})"
            rows.append((f"Worst class{where}", f"{figure}: {printable(worst.name)}, {counted(worst.images, 'image')}"))
        if self.every_draw:
            rows.append(("Right in every draw", percent(self.every_draw.accuracy)))
        rows += [("Success rate", percent(self.success_rate))] * (not self.distances)
        rows += [("Queries", str(self.queries))] * bool(self.queries)
        rows += [(f"Answers when {state}", str(answers)) for state, answers in self.answers.items()]
        if self.leak:
            rows.append(("Energy outside the band", f"{self.leak['mean']:.2%}"))
        if self.saved_accuracy is not None:
            rows.append(("Accuracy on the saved PNGs", percent(self.saved_accuracy)))
        return rows
