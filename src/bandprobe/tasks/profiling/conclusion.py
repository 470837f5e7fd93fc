"""A profile in one sentence, which says only what paired tests support."""

from dataclasses import dataclass

import numpy as np

from bandprobe.core.statistics import LEVEL, Paired, mean_test, paired_test, wilson_interval

FAMILIES = {"low": "low", "mid": "middle", "high": "high"}
UNCLEAR = "has no clear effect on"
REMOVED = 0.15  # an attack counts as removed if the whole interval of its success lies below this
NEGLIGIBLE = 0.1  # and a defence as doing nothing if the whole interval of its effect lies within this


@dataclass(frozen=True)
class Outcomes:
    """Per image: whether it is right when clean, and for each family of bands its mean success over the sizes."""

    name: str
    model: str
    defense: str | None
    right: np.ndarray
    success: dict[str, np.ndarray]


def conclusion(subjects: list[Outcomes], setting: str) -> str:
    bare = {each.model: each for each in subjects if each.defense is None}
    defended = [each for each in subjects if each.defense]
    clauses = [*map(_weakness, bare.values()), *(_effect(each, bare[each.model], len(bare) > 1) for each in defended)]
    attacker = {
        "white-box": "Against an attacker who knows the defence" if defended else "Under a white-box attack",
        "grey-box": "Against an attacker who ignores the defence",
        "transfer": "Under an attack made on another model",
    }[setting]
    return f"{attacker}, {'; '.join(clauses)}."


def _weakness(subject: Outcomes) -> str:
    if not subject.right.any():
        return f"{subject.name} gets no image right to begin with"
    success = {family: subject.success[family][subject.right] for family in FAMILIES}
    if not any(shares.any() for shares in success.values()):
        return f"no band fools {subject.name} at this budget"
    most, middle, least = sorted(success, key=lambda family: -success[family].mean())

    def beats(first: str, second: str) -> bool:
        higher = success[first].mean() > success[second].mean()
        # Any of three pairs could have been compared.
        return bool(higher) and mean_test(success[first], success[second]) < LEVEL / 3

    def rate(family: str) -> str:
        return f"{success[family].mean():.0%}"

    if beats(most, least) and beats(most, middle):
        return (
            f"{subject.name} gives way most at {FAMILIES[most]} frequencies ({rate(most)} success, against "
            f"{rate(middle)} at {FAMILIES[middle]} and {rate(least)} at {FAMILIES[least]} ones)"
        )
    if beats(most, least):
        return (
            f"{subject.name} gives way more at {FAMILIES[most]} frequencies ({rate(most)} success) than at "
            f"{FAMILIES[least]} ones ({rate(least)})"
        )
    return (
        f"these {len(success[most])} images show no frequencies at which {subject.name} is clearly weaker "
        f"({rate('low')} success at low, {rate('mid')} at middle and {rate('high')} at high ones)"
    )


def _effect(defended: Outcomes, bare: Outcomes, name_model: bool) -> str:
    name, both = f"{defended.defense}{f' on {defended.model}' * name_model}", defended.right & bare.right
    if not both.any():
        return f"{name} leaves no image right to begin with"
    parts, verbs = [], set()
    for family, noun in (("high", "high-frequency attacks"), ("low", "low ones")):
        after, before = defended.success[family][both], bare.success[family][both]
        test = paired_test(after, before)._replace(p=mean_test(after, before))
        verbs.add(verb := _verb(test, after - before))
        parts.append(f"{verb} {noun}" + f" ({test.second:.0%} success to {test.first:.0%})" * (verb != UNCLEAR))
    effect = f"{UNCLEAR} either high or low frequencies" if verbs == {UNCLEAR} else " and ".join(parts)
    cost = paired_test(defended.right.astype(float), bare.right.astype(float))
    if cost.p < LEVEL and cost.first < cost.second:
        effect += f", and lowers clean accuracy from {cost.second:.0%} to {cost.first:.0%}"
    return f"{name} {effect}"


def _verb(test: Paired, change: np.ndarray) -> str:
    if test.p < LEVEL / 2 and test.first > test.second:
        return "strengthens"
    if test.p < LEVEL / 2 and test.first < test.second:
        return "removes" if wilson_interval(test.first, len(change))[1] < REMOVED else "weakens"
    # No effect is a claim too: the share of images that it changes at all must be shown to be small.
    if wilson_interval(float(np.abs(change).mean()), len(change))[1] < NEGLIGIBLE:
        return "does nothing against"
    return UNCLEAR
