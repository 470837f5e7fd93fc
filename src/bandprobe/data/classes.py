"""From labels as people write them to a model's class indices."""

import re
from collections.abc import Sequence

from bandprobe.core.errors import InputError, quoted, suggest
from bandprobe.models.classifier import ModelInfo
from bandprobe.models.imagenet import imagenet_names, may_be_imagenet, wordnet_ids
from bandprobe.models.synonyms import Table, name_tables, plain_name, synonyms_in


def class_indices(labels: Sequence[str], info: ModelInfo, folders: Sequence[str] | None) -> tuple[dict[str, int], str]:
    """Each distinct label's index, and in words the rule that gave it."""
    distinct = sorted(set(labels))
    named = _by_name(distinct, info.class_names or ())
    if len(named) == len(distinct):
        return _unambiguous(named, info.class_names or ()), "name"
    numbers = {label: as_number(label) for label in distinct}
    if None not in numbers.values():
        return {label: number for label, number in numbers.items() if number is not None}, "number"
    if info.classes and may_be_imagenet(info.classes, info.class_names):
        shift = info.classes - 1000
        ids = {wordnet: index + shift for index, wordnet in enumerate(wordnet_ids())}
        if all(label[:9].lower() in ids for label in distinct):
            return {label: ids[label[:9].lower()] for label in distinct}, "WordNet id"
        if len(guessed := _by_name(distinct, imagenet_names(info.classes))) == len(distinct):
            return _unambiguous(guessed, imagenet_names(info.classes)), "ImageNet name"

    if folders and len(folders) == 1 and (info.classes or info.class_names):
        raise InputError(
            f"The data holds the one folder {quoted(folders[0])}, which names no class of the model. "
            "If it holds the class folders, or its images are unlabelled, give that folder itself."
        )
    order = list(folders or distinct)
    unknown = next(label for label in distinct if label not in named and numbers[label] is None)
    if folders is None and any(number is not None for number in numbers.values()):
        raise InputError(f"Among numbers, the labels hold {quoted(unknown)}. Correct that cell, or remove its row.")
    if info.class_names and (named or len(order) != len(info.class_names)):
        raise InputError(
            f"The model has no class {quoted(unknown)}. {suggest(unknown, synonyms_in(info.class_names))} "
            "Rename it, or if the model's own names are wrong, give them with --classes."
        )
    return {label: index for index, label in enumerate(order)}, "alphabetical order"


def check_same_order(names: Sequence[str], info: ModelInfo) -> None:
    """Before numbers are taken as they are: those names that the model does know must stand where it has them."""
    known = _by_name(names, info.class_names or ())
    shift = int(info.classes == 1001 and len(names) == 1000)  # a background class
    moved = [name for index, name in enumerate(names) if name in known and index + shift not in known[name]]
    # Lists of ImageNet's names disagree on a few synonyms.
    if len(moved) > len(known) // 20:
        unclear = next((name for name in names if len(known.get(name, ())) != 1), moved[0])
        raise InputError(
            f"The data has its classes in another order than the model: {quoted(moved[0])} is its class "
            f"{names.index(moved[0])} and the model's {known[moved[0]][0]}. They cannot be matched by name, as "
            f"{quoted(unclear)} names no one class of the model. "
            "Give the data's names in the model's order with --classes."
        )


def as_number(label: str) -> int | None:
    """7, 007, 7.0 and 7,00 are all seven. Three decimals might be a thousands separator, so they are no number."""
    match = re.fullmatch(r"([+-]?\d{1,9})([.,](0{1,2}|0{4,}))?", label)
    if not match and re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", label) and float(label).is_integer():
        return int(float(label))
    return int(match[1]) if match else None


def _by_name(labels: Sequence[str], class_names: Sequence[str]) -> Table:
    """The labels that name a class, each with the classes that it could mean."""
    exact, first, other = name_tables(class_names)
    keys = {label: plain_name(label) for label in labels}
    found = {label: exact.get(label) or first.get(key) or other.get(key) for label, key in keys.items() if key}
    return {label: indices for label, indices in found.items() if indices}


def _unambiguous(named: Table, class_names: Sequence[str]) -> dict[str, int]:
    for label, indices in named.items():
        if len(indices) > 1:
            options = " or ".join(f"{index} ({class_names[index]!r})" for index in indices)
            raise InputError(f"{quoted(label)} could be class {options}. Use class numbers or WordNet ids.")
    return {label: indices[0] for label, indices in named.items()}
