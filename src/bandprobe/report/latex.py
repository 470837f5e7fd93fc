"""Any text as LaTeX that compiles with pdflatex and no package, and that can be broken into lines."""

import re
import unicodedata

from bandprobe.core.errors import printable

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega"
)
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
# By their names in Unicode, since many look like a plain letter or sign.
_MATH = {
    "GREEK LUNATE EPSILON SYMBOL": r"\epsilon", "MICRO SIGN": r"\mu", "SCRIPT SMALL L": r"\ell", "INFINITY": r"\infty",
    "MULTIPLICATION SIGN": r"\times", "PLUS-MINUS SIGN": r"\pm", "MINUS SIGN": "-", "LESS-THAN OR EQUAL TO": r"\leq",
    "GREATER-THAN OR EQUAL TO": r"\geq", "ALMOST EQUAL TO": r"\approx", "NOT EQUAL TO": r"\neq", "MIDDLE DOT": r"\cdot",
    "RIGHTWARDS ARROW": r"\rightarrow", "LEFTWARDS ARROW": r"\leftarrow", "DEGREE SIGN": r"^\circ",
    "DAGGER": r"\dagger", "SUBSCRIPT ZERO": "_0", "SUBSCRIPT ONE": "_1", "SUBSCRIPT TWO": "_2",
    "SUPERSCRIPT TWO": "^2", "SUPERSCRIPT THREE": "^3",
}  # fmt: skip
_TEXT = {
    "EN DASH": "--", "EM DASH": "---", "HORIZONTAL ELLIPSIS": r"\dots{}", "LEFT SINGLE QUOTATION MARK": "`",
    "RIGHT SINGLE QUOTATION MARK": "'", "LEFT DOUBLE QUOTATION MARK": "``", "RIGHT DOUBLE QUOTATION MARK": "''",
    "LATIN SMALL LETTER DOTLESS I": r"\i{}", "GREEK SMALL LETTER OMICRON": "o",
}  # fmt: skip
_LETTERS = {
    **{chr(ord("\N{GREEK SMALL LETTER ALPHA}") + place): rf"$\{name}$" for place, name in enumerate(_GREEK.split())},
    **{letter: rf"$\{name}$" for letter, name in zip("ΓΔΘΛΞΠΣ\u03a5ΦΨΩ", _CAPITALS.split(), strict=True)},
    **{unicodedata.lookup(name): f"${form}$" for name, form in _MATH.items()},
    **{unicodedata.lookup(name): form for name, form in _TEXT.items()},
    **{letter: rf"\{name}{{}}" for letter, name in zip("ßøØłŁæÆœŒ", "ss o O l L ae AE oe OE".split(), strict=True)},  # noqa: SIM905
    **{sign: rf"\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
}  # fmt: skip
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# The words for a threat, as a paper writes them. Inside a name or a spec they stay as they are.
_NOTATION = {
    r"(?<![^\s(])eps(?=$|\)$| \d)": r"$\varepsilon$", r"(?<![^\s(])(?:L-inf|linf)(?![^\s,.)])": r"$\ell_\infty$",
    **{rf"(?<![^\s(])[Ll]{p}(?![^\s,.)])": rf"$\ell_{p}$" for p in "012"},
}  # fmt: skip
LONGEST_PIECE = 14  # letters with no break between them. More could stick out of a narrow, justified column


def escaped(text: str) -> str:
    """A letter that LaTeX's own fonts lack, such as a Chinese one, is written as its code point."""
    parted = re.sub("(?<=-)(?=-)", "\0", unicodedata.normalize("NFC", printable(text)))  # or -- would be a dash
    return "".join(map(_letter, parted)).replace("\0", "{}")


def typeset(text: str) -> str:
    """Escaped, with eps and the norms as symbols."""
    parts = re.split(f"({'|'.join(_NOTATION)})", text)
    return "".join(_symbol(part) if place % 2 else escaped(part) for place, part in enumerate(parts))


def prose(text: str) -> str:
    """Typeset, for a paragraph or a caption."""
    parts = re.split(rf"(\S{{{LONGEST_PIECE + 1},}})", printable(text))
    breakable = (r"\allowbreak{}".join(map(escaped, pieces(p))) if i % 2 else typeset(p) for i, p in enumerate(parts))
    text = re.sub(r"(\\varepsilon\$) (?=\d)", r"\1~=~", "".join(breakable))
    return re.sub(
        r"(?<= )p (=|\\textless\{\}) ([\d.]+\d|\d)", lambda p: f"$p {p[1] if p[1] == '=' else '<'} {p[2]}$", text
    )


def code(text: str) -> str:
    """In a typewriter font, letter for letter."""
    words = (r"\allowbreak{}".join(map(escaped, pieces(word))) for word in printable(text).split(" "))
    return r"\texttt{" + re.sub(r"(?<!\\)'", r"\\textquotesingle{}", " ".join(words)) + "}"


def pieces(word: str) -> list[str]:
    """A long word cut where a line may end: after its punctuation, or else anywhere."""
    if len(word) <= LONGEST_PIECE:
        return [word]
    return re.findall(rf".{{1,{LONGEST_PIECE - 1}}}?(?:[:(,/_=]|$|(?<=\w)-)|.{{1,{LONGEST_PIECE}}}", word, re.DOTALL)


def _symbol(word: str) -> str:
    return next(symbol for pattern, symbol in _NOTATION.items() if re.fullmatch(pattern, word))


def _letter(letter: str) -> str:
    if letter in _LETTERS or letter.isascii():
        return _LETTERS.get(letter, letter)
    base, *marks = list(unicodedata.normalize("NFD", letter))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{base}}}"
    return rf"{{[}}U+{ord(letter):04X}{{]}}\allowbreak{{}}"
