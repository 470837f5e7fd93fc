"""An evaluation for a reader who does not know the field: what was found, and what to do next."""

from typing import Any

from bandprobe.report.lengths import meaning

WIDE = 0.1  # an interval of more than this calls for more images
_ATTACKERS = {
    "white-box": "An attacker who knows the model",
    "grey-box": "An attacker who knows the model but not its defence",
    "transfer": "An attacker who works on another model",
}


def _of_100(share: float) -> str:
    return "fewer than 1" if 0 < share < 0.005 else "over 99" if 0.995 <= share < 1 else f"{100 * share:.0f}"


def _attacker(record: Any) -> str:
    if record.settings.attack == "noise":
        return "Random noise"
    if record.only_transferred:
        return f"An attacker who works on {record.query_source}, and makes no query,"
    if record.query_source:
        return f"An attacker who can query the model, and has the gradients of {record.query_source},"
    return _ATTACKERS.get(record.settings.setting, "An attacker who can only query the model")


def findings(record: Any) -> list[str]:
    settings, distances, spots = record.settings, record.distances, record.weak_spots
    attacker = _attacker(record)
    band = f", in the frequencies of {settings.band} alone" if settings.band else ""
    found = [f"The model gets {_of_100(record.clean_accuracy)} in 100 ordinary images right."] * record.labelled
    those = "those" if record.labelled else "the images"
    if not distances:
        limit = meaning(settings.eps, settings.norm, settings.image_shape)
        outcome = "right" if record.labelled else "with their answer unchanged"
        left = "at most " * record.is_robustness + _of_100(record.robust_accuracy)
        found.append(f"{attacker} leaves {left} in 100 {outcome}, when {limit}{band}.")
        if record.curve:
            first, *_ = record.curve
            least = f"At the smallest budget that was tried, {record.length(first.eps)}"
            found.append(f"{least}, it leaves {_of_100(first.accuracy)} in 100.")
    elif distances.median is None:
        found.append(f"{attacker} found no way to fool it on most of {those}{band}.")
    elif distances.attacked:
        limit = meaning(distances.median, settings.norm, settings.image_shape)
        goal = "choose the answer" if settings.targets else "fool it"
        found.append(f"{attacker} can {goal} on at least half of {those}, while {limit}{band}.")
    if record.imbalance():
        found.append(record.imbalance())
    elif spots and (worst := spots.classes[0]).interval[1] < spots.overall:
        found.append(
            f"The weakest class is {worst.name}: {worst.accuracy:.0%} of its {worst.images:,} images hold, against "
            f"{spots.overall:.0%} over all classes."
        )
    if record.inconclusive:
        found.append("The attack could not show that it had done its worst, so the model may be far weaker than this.")
    return found


def next_steps(record: Any) -> list[tuple[str, str]]:
    """Each with the option or command that takes it."""
    steps = []
    if record.inconclusive:
        steps.append(("Do not rely on this result until the notes below are settled.", ""))
    if not record.is_robustness:
        steps.append(
            ("This is one attack, not the worst case. For that, run it white-box and untargeted with", "--attack auto")
        )
    if not record.distances and record.interval[1] - record.interval[0] > WIDE:
        steps.append(
            (f"With {record.images:,} images the figure is uncertain. Four times as many halve its interval.", "")
        )
    if record.distances:
        steps.append(
            ("Choose the budget that matters in your use, and hold releases to it with", "--eps E --fail-under SHARE")
        )
    elif not record.curve:
        steps.append(("To see every budget at once, run the same command without", "--eps"))
    if record.is_robustness and (record.distances or record.robust_accuracy < record.clean_accuracy / 2):
        steps.append(("If that is not enough, harden the model with", "bandprobe train adversarial --model MODEL"))
    steps.append(("Tell whether the next release is better or worse with", "bandprobe compare"))
    return steps[:3]
