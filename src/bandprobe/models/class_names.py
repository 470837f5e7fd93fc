"""What the options `classes` and `among` say about a model's classes."""

import json
import numbers
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bandprobe.core.errors import InputError, brief, quoted, suggest
from bandprobe.core.files import PathLike, user_path
from bandprobe.models.classifier import ModelInfo
from bandprobe.models.imagenet import imagenet_names, may_be_imagenet, wordnet_ids
from bandprobe.models.synonyms import Table, name_tables, plain_name, synonyms_in

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")


def described_classes(classes: int | PathLike | Sequence[str], known: int | None) -> dict[str, Any]:
    """The fields of `ModelInfo` that `classes` sets."""
    changes: dict[str, Any]
    if isinstance(classes, int) or str(classes).isdecimal():
        changes = {"classes": int(str(classes))}
    else:
        names = tuple(filter(None, map(_name, _listed(classes))))
        changes = {"classes": len(names), "class_names": names}
    if changes["classes"] < 2 or known not in (None, changes["classes"]):
        raise InputError(
            f"--classes gives {changes['classes']}, but the model has {known or 'at least 2'} classes. "
            "Name every class in the order of the model's outputs, in a file one per line."
        )
    return changes


def described_subset(among: Any, info: ModelInfo) -> dict[str, Any]:
    """The fields of `ModelInfo` that `among` sets."""
    if isinstance(among, str | Path) and "," not in str(among) and (folder := user_path(among)).is_dir():
        among = [each.name for each in folder.iterdir() if each.is_dir() and not each.name.startswith((".", "__"))]
    entries = [each for each in _listed(list(among) if isinstance(among, set | frozenset) else among) if _name(each)]
    count, names = info.classes, info.class_names
    is_imagenet = may_be_imagenet(count or 1000, names)
    if is_imagenet and not all(_name(each).isdecimal() or isinstance(each, numbers.Number) for each in entries):
        count = count or 1000  # a guess that the first call to the model checks
        names = names or imagenet_names(count)
    tables = name_tables(names or ())
    if is_imagenet and names:
        tables.append({wordnet: [index] for index, wordnet in enumerate(wordnet_ids(), (count or 1000) - 1000)})
    # As with labels, digits are names only if all of them are.
    if all(_name(each).isdecimal() for each in entries) and not all(_name(each) in tables[0] for each in entries):
        tables = []
    indices = sorted({_index(each, tables, names or ()) for each in entries})
    if len(indices) < 2:
        raise InputError(f"--among gives {len(indices)} classes. Name at least 2.")
    if indices[0] < 0 or (count and indices[-1] >= count):
        raise InputError(
            f"--among runs from {indices[0]} to {indices[-1]}, beyond the model's classes. Number them from 0."
        )
    return {"classes": count, "among": None if len(indices) == count else tuple(indices)}


def _index(entry: Any, tables: list[Table], names: Sequence[str]) -> int:
    if isinstance(entry, numbers.Integral) and not isinstance(entry, bool):
        return int(entry)
    text = _name(entry)
    wordnet = _WORDNET_ID.match(entry[0] if isinstance(entry, list | tuple) else text)
    keys = [*([wordnet[0]] if wordnet else []), text, plain_name(text)]
    found = next((table[key] for key in keys for table in tables if key in table), [])
    if len(found) > 1:
        raise InputError(f"{quoted(text)} could be class {found[0]} or {found[1]}. Use class numbers or WordNet ids.")
    if found or text.isdecimal():
        return found[0] if found else int(text)
    remedy = suggest(text, synonyms_in(names)) if names else "Give class numbers, or the model's names with --classes."
    raise InputError(f"--among names {quoted(text)}, which is no class of the model. {remedy}")


def _name(entry: Any) -> str:
    """A list is a class's synonyms. Keras puts the WordNet id before them."""
    if not isinstance(entry, list | tuple):
        return str(entry).strip()
    parts = [str(part).strip() for part in entry]
    return ", ".join([part for part in parts if not _WORDNET_ID.fullmatch(part)] or parts)


def _lines(text: str) -> list[str]:
    """A name a line, without the numbers of `0 cat` or `1,dog` and any header above them, or one line of names."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if len(lines) == 1:
        return lines[0].split(",")
    rows = [re.fullmatch(r"(\d+)[\s,:;]+(.+)", line) for line in lines]
    header = bool(lines) and not rows[0] and bool(re.match(r"(id|idx|index|class_?id|label)?[\s,;]", lines[0], re.I))
    names = {int(row[1]): row[2].strip("'\", ") for row in rows if row}
    # The numbers in `1 star`, `2 stars`, `3 stars` are part of the names, which would repeat without them.
    distinct = len(set(names.values())) > 0.9 * len(names) and len(names) == len(lines) - header
    if names and distinct and min(names) in (0, 1) and max(names) - min(names) == len(names) - 1:
        return [names[number] for number in sorted(names)]
    return lines


def _listed(classes: Any) -> Sequence[Any]:
    classes = classes.tolist() if hasattr(classes, "tolist") else classes
    if isinstance(classes, Mapping):  # class_to_idx or id2label
        by_name = all(isinstance(index, int) for index in classes.values())
        names = {str(index): name for name, index in classes.items()} if by_name else {
            str(index): name for index, name in classes.items()
        }  # fmt: skip
        if set(names) != set(map(str, range(len(names)))):
            raise InputError(
                "The classes are not numbered 0, 1, 2 and so on. Give a list of names in the model's order."
            )
        return [names[str(index)] for index in range(len(names))]
    if isinstance(classes, Sequence) and not isinstance(classes, str):
        return list(classes)
    if isinstance(classes, str) and "," in classes:
        return classes.split(",")
    try:
        text = (path := user_path(classes)).read_text(encoding="utf-8-sig")
        return _listed(json.loads(text)) if path.suffix.lower() == ".json" else _lines(text)
    except InputError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the class names ({brief(error)}). Give cat,dog or a UTF-8 text file.") from None
