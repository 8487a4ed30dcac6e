"""Splits an answer into its parts: the members of a list, and the sides of an equation."""

import re
from itertools import product
from typing import NamedTuple

MAX_NESTING = 12
BRACKET = r"(?P<open>[(\[{])|(?P<close>[)\]}])"
LIST_SEPARATOR = r",? (?:and|or) |(?<=[)\]])(?:and|or)(?=[(\[])|(?<!\\)[,;]"
"""What separates the members of a list: a comma, a semicolon, "and" or "or"."""
INEQUALITY = re.compile(r"[<>]|\\(?:[lgn]e|[lg]t)(?![a-z])")
SET_OPERATION = re.compile(r"\\(?:cup|cap|setminus|backslash|mathbb|emptyset)")


class Bracketed(NamedTuple):
    """A tuple, an interval or a set. `[0, 1)` has the brackets "[)" and the members "0" and "1"."""

    brackets: str
    members: list[str]

    @property
    def is_set(self) -> bool:
        return self.brackets.endswith("}")


def split(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets. Brackets need not match in kind, as in `[0, 1)`."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(f"{BRACKET}|{separator}", text):
        if found["open"]:
            depth += 1
        elif found["close"]:
            depth -= 1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def members(text: str) -> list[str]:
    """Return the members of a list. `1 ± 2` gives two members, and `1, 2; 3, 4` gives two pairs."""
    if len(rows := split(text, ";")) > 1 and all(len(split(row, ",")) > 1 for row in rows):
        return [f"({row})" for row in rows]
    return [signed for member in split(text, LIST_SEPARATOR) if member for signed in _both_signs(member)]


def _both_signs(text: str) -> list[str]:
    r"""Expand each `\pm` and `\mp` into its two cases. Text with over three of them, or a set, is left as it is."""
    pieces = re.split(r"\\(pm|mp)(?![a-z]) ?", text)
    terms, signs = pieces[::2], pieces[1::2]
    if not 0 < len(signs) < 4 or text.startswith((r"\{", "{")):
        return [text]
    choices: list[tuple[str, ...]] = list(product("+-", repeat=len(signs)))
    if "mp" in signs:  # with a ∓, the signs are linked and there are only two cases
        choices = [tuple("+" if sign == plus else "-" for sign in signs) for plus in ("pm", "mp")]
    return ["".join(term + sign for term, sign in zip(terms, (*chosen, ""), strict=True)) for chosen in choices]


def bracketed(text: str) -> Bracketed | None:
    """Parse a tuple, an interval or a set. Return None for any other text, such as the mere grouping `(x + 1)`."""
    found = re.fullmatch(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})", text)
    if not found or not _is_balanced(found[2]):
        return None
    opening, content, closing = found.groups()
    inside = members(content) if opening.endswith("{") else split(content, LIST_SEPARATOR)
    is_explicit_set = opening == r"\{"  # only that may have fewer than two members
    return Bracketed(opening + closing, inside) if len(inside) > 1 or is_explicit_set else None


def _is_balanced(text: str) -> bool:
    """Return whether the brackets balance and are shallow enough, since members are compared by recursion."""
    depth = 0
    for found in re.finditer(BRACKET, text):
        depth += 1 if found["open"] else -1
        if not 0 <= depth <= MAX_NESTING:
            return False
    return depth == 0


def sides(text: str) -> list[str]:
    r"""Split an equation, or a statement with `\in`, into its sides."""
    return split(text, r"=|\\in(?![a-z])")
