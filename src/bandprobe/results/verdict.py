"""An evaluation's verdict: its figure, and all that must be said with it."""

from bandprobe.report.wording import counted, percent, span
from bandprobe.results.summary import Distances, Summary


def verdict_of(record: Summary) -> str:
    settings, images = record.settings, counted(record.images, "image")
    figure, interval = percent(record.robust_accuracy), f"95% interval {span(record.interval)}"
    clean, outcome = f"Clean accuracy is {percent(record.clean_accuracy)}.", "stay correct"
    if not record.labelled:
        whose = "undefended model's clean" if settings.defenses else "clean"
        clean, outcome = (
            f"There are no labels, so the {whose} predictions stand in for them.",
            "keep their prediction",
        )
    if record.distances:
        sentence = _distance_sentence(record, record.distances)
    elif record.is_robustness and record.curve:
        shown = record.curve[:: -(-len(record.curve) // 4)]
        points = [
            f"{percent(each.accuracy)} at {record.length(each.eps)}" for each in shown if each is not record.curve[-1]
        ]
        sentence = (
            f"Robust accuracy is at most {', '.join(points)} and {figure} at {record.threat} ({interval}), "
            f"measured white-box with {settings.attack} on {images}."
        )
    elif record.is_robustness:
        sentence = (
            f"Robust accuracy at {record.threat} is at most {figure} ({interval}), "
            f"measured white-box with {settings.attack} on {images}."
        )
    else:
        setting = "transfer" if record.only_transferred else settings.setting
        kind = f"{'targeted ' if settings.targets else ''}{setting} attack ({settings.attack})"
        attack = "random-noise control" if settings.attack == "noise" else kind + _resources(record, "of")
        threat = record.threat + ("" if settings.band else " with no band")
        sentence = f"Under a {attack} at {threat}, {figure} of {images} {outcome} ({interval})."
        if settings.targets:
            sentence += f" It reached its target on {percent(record.success_rate)} of those that were right."
    if settings.setting == "white-box" and any(each.code == "scores_only" for each in record.findings):
        mean = sum(each.passes for each in record.stages) / record.images
        sentence += f" With no gradient to be had, the attack only asked the model: {mean:,.0f} passes per image."
    if record.answers:
        sentence += " An image that was right, and is rejected under attack, counts as having held."
    if among := getattr(settings, "among", None):
        sentence += f" Only {among:,} of the model's classes competed."
    elif any(each.code == "all_classes" for each in record.findings):
        sentence += " All of the model's classes competed, though the data uses far fewer."
    clean = f"{clean} {record.imbalance()}".rstrip()
    return f"{'Inconclusive: the true figure may be far lower. ' if record.inconclusive else ''}{sentence} {clean}"


def _resources(record: Summary, preposition: str) -> str:
    """What an attacker with queries had to work with."""
    if record.only_transferred:
        return f" from {record.query_source} that made no query"
    guided = f", with the gradients of {record.query_source}," * bool(record.query_source)
    return f" {preposition} {record.queries.limit}{guided}" if record.queries else ""


def _distance_sentence(record: Summary, distances: Distances) -> str:
    settings, goal = record.settings, "sent to their target" if record.settings.targets else "fooled"
    images = counted(distances.attacked, "image") + " that the model gets right" * record.labelled
    method = f"measured {settings.setting} with {settings.attack}"
    method += _resources(record, "in").removesuffix(",")
    if not distances.attacked:
        return f"There is no distance to measure in {record.threat}, as none of the {record.images:,} images is right."
    if distances.median is None:
        return f"Most of the {images} were not {goal} at any distance in {record.threat}, {method}."
    which = "The" if distances.attacked == 1 else "At least half of the"
    sentence = f"{which} {images} can be {goal} within {record.median_text(distances)} in {record.threat}, {method}."
    return sentence + " The model is random, so an image counts by most of its draws." * (settings.judge_draws > 1)
