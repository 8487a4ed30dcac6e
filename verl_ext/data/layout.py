"""Which column means what, and how a row becomes messages, a ground truth and extras."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_ext.config.schema import Config, Data
from verl_ext.data.text_files import fold
from verl_ext.errors import UserError

# Within a tier two matches are ambiguous; a later tier counts only when the earlier ones have none.
PROMPT_NAMES = [("prompt", "question", "problem", "messages", "instruction", "query", "input"), ("text", "task")]
ANSWER_NAMES = [
    ("ground_truth", "reward_model.ground_truth", "answer", "final_answer", "expected_answer", "correct_answer"),
    ("solution", "target", "label", "output", "expected"),
]
VERL_ANSWER = "reward_model.ground_truth"
# `{{x}}` is a literal `{x}`, and so is the argument of a LaTeX command: `\boxed{answer}` must not leak the answer.
PLACEHOLDER = re.compile(r"\{(\{\w*\})\}|\\[A-Za-z]+\{\w*\}|\{([^\W\d][\w -]*)\}")


class BadRow(ValueError):
    """What is wrong with a row. Whoever knows the file and line adds them."""


def placeholders(data: Data) -> list[str]:
    return [match[2] for match in PLACEHOLDER.finditer(data.prompt_template or "{prompt}") if match[2]]


def headings(data: Data) -> set[str]:
    """The column names that mark a row of a CSV file as its header."""
    known = [name for tier in PROMPT_NAMES + ANSWER_NAMES for name in tier]
    return {fold(name) for name in [*known, data.prompt_key, data.answer_key, *placeholders(data)] if name}


@dataclass(frozen=True)
class Layout:
    data: Data
    fields: dict[str, str]
    """The column of each placeholder in the template; `prompt` is the only one without a template."""
    answer: str | None
    """A column, or `column.field`."""
    needs_answer: bool
    source: str | None
    extra: str | None

    def messages(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        column = self.fields.get("prompt")
        messages = as_messages(row.get(column), column) if column else [{"role": "user", "content": ""}]
        if self.data.prompt_template:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            values = {name: as_text(row.get(column)) for name, column in self.fields.items()}
            values["prompt"] = last["content"]
            last["content"] = PLACEHOLDER.sub(
                lambda match: values[match[2]] if match[2] else match[1] or match[0], self.data.prompt_template
            )
        if self.data.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.data.system_prompt})
        return messages

    def ground_truth(self, row: dict[str, Any]) -> Any:
        if self.answer is None:
            return None
        column, _, field = (self.answer, "", "") if self.answer in row else self.answer.partition(".")
        value = row.get(column)
        if field:
            value = value.get(field) if isinstance(value, dict) else None
        if self.needs_answer and not as_text(value).strip():
            raise BadRow(f"'{self.answer}' is empty. Fill in the answer or remove the row.")
        if field or value is None or isinstance(value, bool | list | dict):
            return value
        text = as_text(value).strip()
        final = re.search(r"\s#### *(\S[^\n]*)\Z", text)  # a worked solution in the manner of GSM8K
        return re.sub(r"(?<=\d),(?=\d{3}\b)", "", final[1]) if final else text

    def data_source(self, value: Any) -> str:
        return as_text(value).strip() or self.data.data_source or "default"

    def extra_info(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row's `extra_info`, over the columns that have no other role."""
        taken = (self.fields.get("prompt"), self.answer, self.source, "reward_model")
        others = {key: value for key, value in row.items() if key not in taken}
        own = others.pop(self.extra, None) if self.extra else None
        if isinstance(own, str):
            with suppress(ValueError, RecursionError):
                own = json.loads(own or "{}")
        if own is not None and not isinstance(own, dict):
            raise BadRow(f"'{self.extra}' must hold named values, such as {{\"level\": 3}}.")
        return others | (own or {})


def find_layout(config: Config, file: str, columns: Sequence[str], notes: list[str]) -> Layout:
    data, reward = config.data, config.reward
    listing = f"Its columns are {', '.join(map(repr, columns[:20]))}."

    def find(*names: str) -> list[str]:
        return [column for column in columns if fold(column) in map(fold, names)]

    def named(name: str, key: str) -> str:
        matches = [name] if name in columns else find(name)
        if len(matches) != 1:
            raise UserError(f"{file} has no single column '{name}', which {key} names. {listing}")
        return matches[0]

    def guess(tiers: Sequence[Sequence[str]], role: str, key: str, required: bool) -> str | None:
        matches = next(filter(None, (find(*tier) for tier in tiers)), [])
        if len(matches) > 1:
            raise UserError(f"{file}: the {role} could be in {' or '.join(map(repr, matches))}. Choose with {key}.")
        if not matches and required:
            raise UserError(f"{file}: no column looks like the {role}. {listing} Name it with {key}, or add a header.")
        notes.append(f"{file}: the {role} is column '{matches[0]}'." if matches else f"{file}: there is no {role}.")
        return matches[0] if matches else None

    if not placeholders(data):
        raise UserError("data.prompt_template would make all prompts the same. Put {prompt} or a {column} into it.")
    is_verl = "reward_model" in columns
    fields = {name: named(name, "data.prompt_template") for name in placeholders(data) if name != "prompt"}
    if "prompt" in placeholders(data):
        key = data.prompt_key or ("prompt" if is_verl and "prompt" in columns else None)
        fields["prompt"] = named(key or guess(PROMPT_NAMES, "prompt", "data.prompt_key", True) or "", "data.prompt_key")
    own_reward = reward.custom_reward_function.path or reward.reward_model.enable or reward.functions
    needs_answer = not own_reward or any(function.path is None for function in reward.functions.values())
    answer: str | None
    if data.answer_key:
        nested = "." in data.answer_key and data.answer_key.partition(".")[0] in columns
        answer = data.answer_key if nested else named(data.answer_key, "data.answer_key")
    else:
        answer = VERL_ANSWER if is_verl else guess(ANSWER_NAMES, "answer", "data.answer_key", needs_answer)
    source, extra = (next(iter(find(name)), None) for name in ("data_source", "extra_info"))
    # A flat file's answer column with a hole in it is a mistake, whoever scores it.
    return Layout(data, fields, answer, needs_answer or answer != VERL_ANSWER, source, extra)


def as_text(value: Any) -> str:
    if isinstance(value, float):  # a column of integers turns into floats on its way through a data frame
        return "" if math.isnan(value) else np.format_float_positional(value, trim="-")
    # Pasted text brings no-break spaces and exports bring NULs: invisible, but other tokens to the model.
    return "" if value is None else str(value).replace("\xa0", " ").replace("\0", "")


def as_messages(value: Any, column: str) -> list[dict[str, Any]]:
    if isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|content)"', value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list | dict):
        value = [{"role": "user", "content": as_text(value)}]
    messages = []
    for entry in value if isinstance(value, list) else [value]:
        message = {fold(k): v for k, v in entry.items() if v is not None} if isinstance(entry, dict) else {}
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise BadRow(f"'{column}' must be text, or a list of messages whose 'role' and 'content' are text.")
        messages.append(message)
    if not any(message["content"].strip() for message in messages):
        raise BadRow(f"'{column}' is empty. Fill in the prompt or remove the row.")
    if messages[-1]["role"] == "assistant":
        raise BadRow(f"'{column}' ends with the assistant's turn, which would give the answer away. Remove that turn.")
    return messages
