"""What a run found out besides its figures."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`code` is for programs and does not change between releases. `text` is for people, and may."""

    code: str
    text: str
    inconclusive: bool = False  # it is a reason why the figure may be far too high

    def __str__(self) -> str:
        return f"Inconclusive: {self.text}" if self.inconclusive else self.text

    @classmethod
    def from_warning(cls, text: str) -> "Finding":
        """Format 1 stored only the sentence."""
        return cls("note", text.removeprefix("Inconclusive: "), text.startswith("Inconclusive: "))


def joined(groups: Iterable[Iterable[Finding]]) -> list[Finding]:
    """Inconclusive ones first. A later group adds only new codes, as shards word the same finding differently."""
    found: list[Finding] = []
    for group in groups:
        known = {(each.code, each.inconclusive) for each in found}
        found += [each for each in dict.fromkeys(group) if (each.code, each.inconclusive) not in known]
    return sorted(found, key=lambda each: not each.inconclusive)
