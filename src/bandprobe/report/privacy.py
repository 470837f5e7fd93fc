"""A page gets sent on, so it must not show where files lie on its maker's machine."""

import re
from collections.abc import Callable
from typing import Any

_ROOT = r"(?:/|[A-Za-z]:[\\/]|\\\\)"
# A path may hold spaces if it is a whole value or stands in quotes.
_PATH = re.compile(
    rf"^{_ROOT}[^'\"(;,]+?(?=$|[;,]| ?\(|:\w| behind |: )|(?<=['\"]){_ROOT}[^'\"]+|(?<![^\s(=,]){_ROOT}[^\s'\"(),;:]+"
)


def without_absolute_paths(content: Any) -> Any:
    """Each absolute path, wherever it stands, is cut to the shortest ending that tells it from the others."""
    paths: dict[str, list[str]] = {}

    def note(text: str) -> str:
        paths.update({path: re.split(r"[\\/]+", path.rstrip("\\/")) for path in _PATH.findall(text)})
        return text

    def ending(path: str) -> str:
        parts, others = paths[path], [each for each in paths.values() if each != paths[path]]
        length = next((n for n in range(1, len(parts)) if all(each[-n:] != parts[-n:] for each in others)), 1)
        return "/".join(parts[-length:])

    with_text_changed(content, note)
    if not paths:
        return content
    known = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, sorted(paths, key=len, reverse=True)))})")
    return with_text_changed(content, lambda text: known.sub(lambda found: ending(found[0]), text))


def with_text_changed(content: Any, change: Callable[[str], str]) -> Any:
    """Nested dicts, lists and tuples, with each string in them changed."""
    if isinstance(content, dict):
        return {with_text_changed(key, change): with_text_changed(value, change) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(with_text_changed(each, change) for each in content)
    return change(content) if isinstance(content, str) else content
