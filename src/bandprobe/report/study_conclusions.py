"""What a grid's standings show, in sentences and in a table of tests."""

from collections.abc import Iterator, Mapping

from bandprobe.core.statistics import LEVEL
from bandprobe.report.study_labels import (
    LABELS,
    Row,
    cell_of,
    estimate_of,
    grouped,
    name_of,
    rate_name,
    shown,
    subject_keys,
    titled,
    varying,
)
from bandprobe.report.tables import Difference, Table
from bandprobe.report.wording import listing, p_value, percent, tests_named

MOST_SUBJECTS = 8  # that get a sentence of their own. The table has them all


def conclusions(standings: list[Row], baseline: Mapping[str, str]) -> list[str]:
    if not standings:
        return []
    keys, sentences = subject_keys(standings, baseline), []
    for own in grouped(standings, ("measure",)).values():
        places = [key for key in LABELS if key not in keys and key in ("eps", "norm", *varying(own, LABELS))]
        subjects = list(grouped([each for each in own if each["test"]], keys).values())
        alike = [tested for tested in subjects if set(map(outcome, tested)) == {"undecided"}]
        alike = alike if len(alike) > 1 else []
        told = [tested for tested in subjects if not any(tested is each for each in alike)]
        sentences += _together(told[:MOST_SUBJECTS], keys, places, baseline)
        if left := told[MOST_SUBJECTS:]:
            sentences.append(f"The table of tests has the outcomes for {len(left):,} more.")
        if rest := [each for tested in alike for each in tested]:
            sentences.append(
                f"The {own[0]['images']:,} images cannot tell {_names(rest, keys, 'or')} from "
                f"{_baseline_name(baseline)} by {_name_of_rate(rest)}. That does not show that they are equal."
            )
        sentences.append(_clean_losses([*left, *alike], keys))
        if len(subjects) != 1:
            sentences += _ranked(own, keys, places, by_attack=not set(baseline) <= {"model", "defense"})
    return [each for each in (*sentences, *_caveats(standings, keys)) if each]


def outcome(standing: Row) -> str:
    """Whether its figure is higher or lower than its baseline's, as far as the images can tell."""
    test = standing["test"]
    if standing["inconclusive"] or test["baseline"]["inconclusive"]:
        return "inconclusive"
    direction = test["higher"] - test["lower"] if test["difference"] is None else test["difference"]
    # Medians, and rates over repeated images, can point the other way.
    ours, theirs = (estimate_of(each).value for each in (standing, standing | test["baseline"]))
    if test["adjusted_p"] >= LEVEL or (ours < theirs if direction > 0 else ours > theirs):
        return "undecided"
    return "higher" if direction > 0 else "lower"


def tests_tables(standings: list[Row], baseline: Mapping[str, str]) -> Iterator[Table]:
    count = sum(bool(each["test"]) for each in standings)
    for own in grouped([each for each in standings if each["test"]], ("measure",)).values():
        keys = [key for key in LABELS if key in {*subject_keys(standings, baseline), *varying(own, LABELS)}]
        distances = own[0]["measure"] == "distance"
        rows = [
            [*(shown(each, key) for key in keys), cell_of(each), cell_of(each | test["baseline"]),
             _change(test), f"{test['adjusted_p']:.2g}", outcome(each)]
            for each, test in ((each, each["test"]) for each in own)
        ]  # fmt: skip
        figures = [_name_of_rate(own).capitalize(), f"{_baseline_name(baseline)} (baseline)"]
        figures += ["Images farther / nearer" if distances else "Difference (points)", "Adjusted p", "Outcome"]
        title = titled(f"Tests against {_baseline_name(baseline)}", own, keys)
        note = f"Each is {tests_named(each['test']['method'] for each in own)} on the same images."
        note += f" Holm's method adjusts p, but not the intervals, for the {count:,} tests." * (count > 1)
        yield Table(title, [*(LABELS[key] for key in keys), *figures], rows, len(keys), note=note)


def _change(test: Row) -> Difference | str:
    if test["difference"] is None:
        return f"{test['higher']:,} / {test['lower']:,}"
    return Difference(test["difference"], *test["interval"])


def _subject(standing: Row, keys: list[str]) -> str:
    name = name_of(standing, keys)
    return name.replace("from ", "the source ", 1) if keys[0] == "source" else name


def _baseline_name(baseline: Mapping[str, str]) -> str:
    return _subject(dict(baseline), [key for key in LABELS if key in baseline])


def _names(standings: list[Row], keys: list[str], last: str = "and") -> str:
    every = list(dict.fromkeys(_subject(each, keys) for each in standings))
    return listing(every if len(every) <= 4 else [*every[:3], f"{len(every) - 3:,} others"], last)


def _name_of_rate(tested: list[Row]) -> str:
    return rate_name([*tested, *(each["test"]["baseline"] for each in tested)])


def _at(standing: Row, places: list[str]) -> str:
    name = name_of(standing, sorted(places, key=lambda key: key not in ("eps", "norm")))
    return name and f"{'in' if standing['eps'] is None else 'at'} {name}"


def _together(subjects: list[list[Row]], keys: list[str], places: list[str], baseline: Mapping[str, str]) -> list[str]:
    """A passage for each subject, or one sentence for several whose single tests came out the same way."""
    single = [tested[0] for tested in subjects if len(tested) == 1 and not _clean_change(tested[0])]
    same = ["outcome", *places, *(key for key in keys if key not in baseline)]
    sentences, said = [], set[tuple[str, ...]]()
    for (way, *_), own in grouped([each | {"outcome": outcome(each)} for each in single], same).items():
        if len(own) > 1 and way in ("higher", "lower"):
            theirs = own[0] | dict(baseline) | own[0]["test"]["baseline"]
            ours = [f"{_subject(each, keys)} ({estimate_of(each).figure()}, {_p(each)})" for each in own]
            opening = " ".join(filter(None, (_name_of_rate(own).capitalize(), _at(theirs, places))))
            base = f"{estimate_of(theirs).figure()} with {_subject(theirs, keys)}"
            sentences.append(f"{opening} is {base}, and {way} with {listing(ours)}.")
            said |= grouped(own, keys).keys()
    rest = (tested for tested in subjects if not said & grouped(tested, keys).keys())
    return sentences + [" ".join(_against(tested, keys, places, baseline)) for tested in rest]


def _against(tested: list[Row], keys: list[str], places: list[str], baseline: Mapping[str, str]) -> Iterator[str]:
    """One subject's tests, with those of one outcome together."""

    def evidence(each: Row) -> str:
        ours, theirs = (estimate_of(side).figure() for side in (each, each | each["test"]["baseline"]))
        return f"{_at(each, places)} ({ours} against {theirs}, {_p(each)})".strip()

    def where(own: list[Row], details: bool = True) -> str:
        if len(own) <= 2:
            return listing([evidence(each) if details else _at(each, places) for each in own])
        clearest = min(own, key=lambda each: each["test"]["p"])
        share = f"all {len(own):,}" if len(own) == len(tested) else f"{len(own):,} of {len(tested):,}"
        return f"in {share} settings" + f", most clearly {evidence(clearest)}" * details

    first, by_outcome = tested[0], grouped([each | {"outcome": outcome(each)} for each in tested], ("outcome",))
    ours, theirs, rate = _subject(first, keys), _subject(first | dict(baseline), keys), _name_of_rate(tested)
    decided = [way for way in ("higher", "lower") if (way,) in by_outcome]
    for way in decided:
        opening = (
            f"{rate.capitalize()} is {way} with {ours} than with {theirs}" if way == decided[0] else f"It is {way}"
        )
        yield f"{opening} {where(by_outcome[way,])}."
    if (undecided := by_outcome.get(("undecided",))) and decided:
        yield f"The images cannot tell the two apart {where(undecided, details=False)}."
    elif undecided:
        ending = where(undecided, details=len(undecided) <= 2)
        yield f"The {first['images']:,} images cannot tell {ours} from {theirs} by {rate} {ending}."
    if doubtful := by_outcome.get(("inconclusive",)):
        yield f"Nothing follows for {ours} against {theirs} {where(doubtful, False)}: an attack was inconclusive."
    if change := _clean_change(min(tested, key=_clean_gain)):
        yield change


def _p(standing: Row) -> str:
    return p_value(standing["test"]["adjusted_p"])


def _clean_change(standing: Row) -> str:
    ours, theirs = (percent(each["clean_accuracy"]) for each in (standing, standing["test"]["baseline"]))
    return "" if ours == theirs else f"Clean accuracy is {ours} against {theirs}."


def _clean_gain(standing: Row) -> float:
    return float(standing["clean_accuracy"] - standing["test"]["baseline"]["clean_accuracy"])


def _clean_losses(subjects: list[list[Row]], keys: list[str]) -> str:
    """For subjects with no passage of their own, the largest loss first."""
    worst = sorted((min(tested, key=_clean_gain) for tested in subjects), key=_clean_gain)
    losses = [
        f"{_subject(each, keys)} ({percent(each['clean_accuracy'])} against "
        f"{percent(each['test']['baseline']['clean_accuracy'])})"
        for each in worst
        if _clean_gain(each) < 0 and _clean_change(each)
    ]
    if len(losses) > MOST_SUBJECTS:
        losses[MOST_SUBJECTS - 1 :] = [f"{len(losses) - MOST_SUBJECTS + 1:,} others that lose no more"]
    return f"Clean accuracy is lower with {listing(losses)}." if losses else ""


def _ranked(standings: list[Row], keys: list[str], places: list[str], by_attack: bool) -> list[str]:
    """The best in each setting if they are few, and else in the one where the figures lie furthest apart."""

    def spread(own: list[Row]) -> float:
        values = [estimate_of(each).value for each in own]
        return max(values) - min(values) if len(set(values)) > 1 else 0.0

    settings = list(grouped([each for each in standings if not each["inconclusive"]], places).values())
    lowest, sentences = (standings[0]["measure"] == "success") != by_attack, []
    for own in settings if len(settings) <= 2 else [max(reversed(settings), key=spread)]:
        best = (min if lowest else max)(own, key=lambda each: estimate_of(each).value)
        names = [_subject(each, keys) for each in own if each["value"] == best["value"]]
        who = listing(names) if len(names) <= 3 else f"{len(names):,} of the {len(own):,}"
        rate, at, figure = rate_name(own), _at(best, places), estimate_of(best)
        stated = f"{figure.figure()} (95% interval {figure.span()})"
        if len(own) == 1:
            sentences.append(" ".join(filter(None, (f"With {who}, {rate}", at, f"is {stated}."))))
        elif len(names) < len(own):
            end = "lowest" if lowest else "highest"
            who += ", not significantly beyond the baseline" * bool(best["test"] and outcome(best) == "undecided")
            sentences.append(" ".join(filter(None, (f"The {end} {rate}", at, f"is {stated}, with {who}."))))
    return sentences


def _caveats(standings: list[Row], keys: list[str]) -> Iterator[str]:
    if not all(each["labelled"] for each in standings):
        yield "The data has no labels, so each model's own clean predictions stand in for them."
    if max(each["attacks"] for each in standings) > 1:
        yield "Each figure takes every image's worst case over the attacks that were run on it."
    if any(each["measure"] == "distance" for each in standings):
        yield "These medians count an image that is wrong when clean as 0, and one that was never fooled as infinite."
    weak = [each for each in standings if not each["robustness"]]
    if len(weak) == len(standings):
        yield "These are not robustness figures: an untargeted white-box search (auto) may do far more harm."
    elif weak := [each for each in weak if each["targets"] == "none"]:
        yield f"No white-box search (auto) backs some figures for {_names(weak, keys)}, so those may be far too high."
    else:
        yield "The figures are upper bounds: a stronger attack could only lower them."
    if doubtful := [each for each in standings if each["inconclusive"]]:
        yield f"Some figures for {_names(doubtful, keys)} are inconclusive: the true ones may be far worse."
