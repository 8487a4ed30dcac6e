"""Fills `data.prompt_template`: finds its placeholders, and writes cells as text."""

import pprint
import re
import sys
from collections.abc import Callable
from typing import Any

from verl_ext.data.cells import as_text, decoded, parse_serialised

# A placeholder is `{name}`, or `{name|A}`, `{name|0}` or `{name|1}` to label the items of a list.
# `{{x}}` is a literal `{x}`, and so is the argument of a LaTeX command: `\boxed{answer}` must not leak the answer.
PLACEHOLDER = re.compile(
    r"\{(?P<literal>\{\w*\})\}|\\[A-Za-z]+\{\w*\}|\{(?P<name>[^\W\d][\w -]*)(?:\|(?P<label>[A01]))?\}"
)


def placeholders(template: str | None) -> list[str]:
    """Return the names in a template, with repeats. Without a template there is only `prompt`."""
    return [match["name"] for match in PLACEHOLDER.finditer(template or "{prompt}") if match["name"]]


def labels(template: str | None) -> dict[str, str]:
    """For each placeholder that labels its items, as `{choices|A}` does, return the first label."""
    return {match["name"]: match["label"] for match in PLACEHOLDER.finditer(template or "") if match["label"]}


def fill(template: str, cell: Callable[[str], Any]) -> str:
    """Replace each placeholder by the text of `cell(name)`."""

    def replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return render(cell(match["name"]), match["label"])
        return match["literal"] or match[0]  # a LaTeX command stays as it is

    return PLACEHOLDER.sub(replacement, template)


def render(value: Any, label: str | None = None) -> str:
    """Write a cell as text. Each item of a list or an object gets a line, labelled from `label` on if given.

    Python's notation is the last resort, since it doubles LaTeX's backslashes. Keys are sorted, because the fingerprint
    ignores their order and so the prompt must too.
    """
    value = decoded(parse_serialised(value) if label else value)
    if isinstance(value, dict):
        names, texts = value.get("label"), value.get("text")
        if len(value) == 2 and isinstance(names, list) and isinstance(texts, list) and len(names) == len(texts):
            return _labelled(names, texts)  # ARC's choices, and those of many sets after it
        if not any(isinstance(item, list | dict) for item in value.values()):
            keys = sorted((key for key in value if value[key] is not None), key=str)
            return "\n".join(f"{key}: {as_text(value[key])}" for key in keys)
    elif not isinstance(value, list):
        return as_text(value)
    elif label:
        return _labelled([chr(ord("A") + n) if label == "A" else int(label) + n for n in range(len(value))], value)
    elif all(isinstance(item, str) for item in value):
        return "\n".join(map(as_text, value))
    return pprint.pformat(value, width=sys.maxsize)


def _labelled(names: list[Any], items: list[Any]) -> str:
    return "\n".join(f"{name}. {render(item)}" for name, item in zip(names, items, strict=True))
