"""The robustness spectrum: each image's distance in each ring of frequencies, and what paired tests make of it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bandprobe.core.statistics import LEVEL, median_interval, paired_test
from bandprobe.report.lengths import show_length
from bandprobe.report.wording import counted

RINGS = 8
SAME = 1.25  # two budgets count as the same if the whole interval of their ratio lies within this factor
HEADLINE = 180  # letters, which fit two lines of the page and of a terminal
_NEVER = 1e30  # stands for an infinite distance, so that ratios stay numbers


def ring_count(height: int, width: int) -> int:
    return min(RINGS, height * width)


def edges(rings: int) -> list[float]:
    """In shares of the highest frequency. The rings hold equally many coefficients, so the outer ones are thin."""
    return [math.sqrt(number / rings) for number in range(rings + 1)]


def zones(rings: int) -> np.ndarray:
    middles = np.sqrt((np.arange(rings) + 0.5) / rings)
    return np.where(np.arange(rings) == 0, "low", np.where(middles < 0.7, "middle", "high"))


@dataclass(frozen=True)
class Spectrum:
    """Of one model, perhaps behind a defence. `distance` is (rings, images), and `free` the same with no band."""

    name: str
    model: str
    defense: str | None
    right: np.ndarray
    distance: np.ndarray
    free: np.ndarray

    def figures(self) -> dict[str, Any]:
        """Medians with their intervals. JSON has no infinity, so None stands for it."""

        def median(values: np.ndarray) -> list[float | None]:
            found = median_interval(values[self.right]) if self.right.any() else (0.0, 0.0, 0.0)
            return [each if math.isfinite(each) else None for each in found]

        rings = list(map(median, self.distance))
        return {"name": self.name, "right": int(self.right.sum()), "no_band": median(self.free), "rings": rings}


def _ratio(first: np.ndarray, second: np.ndarray) -> dict[str, Any]:
    """Of the first budget to the second, as the median over rows and then over images, with the sign test."""
    ratios = np.median(first.astype(float).clip(1e-30, _NEVER) / second.astype(float).clip(1e-30, _NEVER), 0)
    median, lower, upper = median_interval(ratios)
    p = paired_test(np.log(ratios), 0 * ratios).p
    return {"ratio": median, "interval": [lower, min(upper, _NEVER)], "p": p, "images": len(ratios)}


def _times(ratio: float) -> str:
    return (
        f"{ratio:,.0f} times" if ratio >= 10 else f"{ratio:.2g} times" if abs(ratio - 1) > 0.1 else f"{ratio:.2f} times"
    )


def weakness(spectrum: Spectrum, name: str, norm: str) -> str:
    """Its weakest ring, if that can be told from all the rings of the other zones."""
    if not spectrum.right.any():
        return f"{name} gets no image right to begin with."
    distance = spectrum.distance[:, spectrum.right]
    medians, zone = np.median(distance, 1), zones(len(distance))
    if not np.isfinite(medians).any():
        return f"No single ring of frequencies fools {name} on most images."
    weakest = int(medians.argmin())
    strongest = int(np.where(zone == zone[weakest], -1, medians).argmax())
    budget = show_length(medians[weakest], norm)

    def beats(ring: int) -> bool:
        test = _ratio(distance[[ring]], distance[[weakest]])
        return bool(test["ratio"] > 1 and test["p"] < LEVEL / max(1, math.comb(len(distance), 2)))  # for all pairs

    if not beats(strongest):
        unclear = (
            f"On {counted(distance.shape[1], 'image')}, there are no frequencies at which {name} is clearly weaker"
        )
        return f"{unclear}: the least budget is {budget}."
    ratio = _ratio(distance[[strongest]], distance[[weakest]])["ratio"]
    others = "do not fool it" if ratio > 1e6 else f"take up to {_times(ratio)} as much"
    if all(map(beats, np.flatnonzero(zone != zone[weakest]).tolist())):
        found = f"{name} gives way most at {zone[weakest]} frequencies, at a budget of {budget}"
        return f"{found}; {zone[strongest]} ones {others}."
    return f"No one zone is clearly the weakest for {name}. Its rings need {budget} or more, and some {others}."


def comparisons(spectra: list[Spectrum]) -> list[dict[str, Any]]:
    """Each defence against its bare model, and each further model against the first, on images that both get right."""
    bare, found = {each.model: each for each in spectra if each.defense is None}, []
    for spectrum in spectra[1:]:
        baseline = bare[spectrum.model] if spectrum.defense else spectra[0]
        both, zone = spectrum.right & baseline.right, zones(len(spectrum.distance))
        tests = {
            name: _ratio(*(each.distance[zone == name][:, both] for each in (spectrum, baseline)))
            for name in ("low", "middle", "high") if both.any() and name in zone
        }  # fmt: skip
        found.append({"name": spectrum.name, "against": baseline.name, "defense": spectrum.defense, "zones": tests})
    return found


def contrast(comparison: dict[str, Any], name: str, against: str) -> str:
    def amount(test: dict[str, Any]) -> str | None:
        (lower, upper), ratio = test["interval"], test["ratio"]
        if lower >= 1 / SAME and upper <= SAME:
            return "the same"
        if test["p"] >= LEVEL / 2:  # two zones are spoken of
            return None
        return "far more than" if ratio > 1e6 else "far less than" if ratio < 1e-6 else _times(ratio)

    if not (tests := comparison["zones"]):
        return f"{name} and {against} get no image right in common."
    high, low = amount(tests.get("high", tests["low"])), amount(tests["low"])
    if comparison["defense"]:
        name, against = f"Behind {comparison['defense']}, {against}", "the bare model"
    if not (found := high or low):
        return f"{name} is not clearly different from {against}, at high or at low frequencies."
    budget = f"the same budget as {against}" if found == "the same" else f"{found} the budget of {against}"
    if not (high and low):
        clear, unclear = ("high", "low") if high else ("low", "high")
        return f"{name} needs {budget} at {clear} frequencies, and is not clearly different at {unclear} ones."
    rest = f"{low} as much" if low.endswith("times") else low.removesuffix(" than")
    return f"{name} needs {budget} at high frequencies, and {rest} at low ones."


def conclusions(spectra: list[Spectrum], compared: list[dict[str, Any]], norm: str) -> tuple[str, list[str]]:
    """The headline, and every sentence. With several subjects, the headline is the first comparison."""

    def sentences(letters: int) -> list[str]:
        def short(name: str) -> str:
            return name if len(name) <= letters else f"…{name[1 - letters :]}"

        cut = [each | {"defense": each["defense"] and short(each["defense"])} for each in compared]
        found = [contrast(each, short(each["name"]), short(each["against"])) for each in cut]
        return [*found, *(weakness(each, short(each.name), norm) for each in spectra)]

    headlines = (sentences(letters)[0] for letters in range(HEADLINE, 0, -4))
    return next(each for each in headlines if len(each) <= HEADLINE), sentences(10_000)
