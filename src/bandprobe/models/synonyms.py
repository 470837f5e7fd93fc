"""Finding a class by any of its names. A class's name may list synonyms, separated by commas."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

Table = dict[str, list[int]]  # the classes that go by each name


def plain_name(name: str) -> str:
    """Without differences of letter case, separators or Unicode form."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def name_tables(names: Sequence[str]) -> list[Table]:
    """Classes by exact name, by plain first synonym, and by any plain name, in that order of preference."""
    exact, first, other = (defaultdict[str, list[int]](list) for _ in range(3))
    has_synonyms = any("," in name for name in names)
    for index, name in enumerate(names):
        synonyms = [plain_name(synonym) for synonym in name.split(",")]
        if not has_synonyms:
            exact[name].append(index)
        first[synonyms[0]].append(index)
        for synonym in {plain_name(name), *synonyms}:
            other[synonym].append(index)
    return [dict(exact), dict(first), dict(other)]


def synonyms_in(names: Sequence[str]) -> set[str]:
    return {synonym.strip() for name in names for synonym in name.split(",")}
