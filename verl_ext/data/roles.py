"""Turns a row into messages, a ground truth and `extra_info`, once the role of each column is known."""

from dataclasses import dataclass
from typing import Any

from verl_ext.config.settings import DataSettings
from verl_ext.data.cells import BadRow, as_object, as_text, decoded, is_null, readable
from verl_ext.data.media import refuse_media
from verl_ext.data.messages import as_messages
from verl_ext.data.rendering import SYSTEM_ROLES
from verl_ext.data.template import fill, render
from verl_ext.data.truths import field_of, flat_truth, is_missing, search_truth


@dataclass(frozen=True)
class ColumnRoles:
    """Says which column of one source is the prompt, which the answer and so on, and reads rows accordingly."""

    settings: DataSettings
    fields: dict[str, str]
    """The column of each placeholder in the template; `prompt` is the only one without a template."""
    system: str | None
    answer: str | None
    answer_field: str | None
    """Where the answer column holds objects, the key of the truth in them."""
    needs_answer: bool
    searches_truth: bool
    """Whether a row without a truth in the answer column may have it under another of the usual names."""
    source: str | None
    """The `data_source` column."""
    extra: str | None
    """The `extra_info` column."""

    @property
    def shown(self) -> list[str]:
        """The columns that reach the model."""
        return [*self.fields.values(), *filter(None, [self.system])]

    @property
    def answer_place(self) -> str:
        """The answer's `column` or `column.field`, as `data.answer_key` would name it."""
        return ".".join(filter(None, [self.answer, self.answer_field]))

    def messages(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the row's conversation, with the prompt template and the system message applied."""
        for name, value in row.items():
            self.check_media(name, value)
        column = self.fields.get("prompt")
        messages = [{"role": "user", "content": ""}]
        if column:
            messages = as_messages(row.get(column), column, self.settings.continue_final_message)
        if self.settings.prompt_template:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] = fill(
                self.settings.prompt_template,
                lambda name: last["content"] if name == "prompt" else self.template_cell(row, self.fields[name]),
            )
        system = render(readable(row.get(self.system), self.system)) if self.system else ""
        system = system if system.strip() else self.settings.system_prompt or ""
        if system and all(message["role"] not in SYSTEM_ROLES for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def check_media(self, column: str, value: Any) -> None:
        if column not in (self.answer, self.fields.get("prompt")):
            refuse_media(str(column), value)

    def template_cell(self, row: dict[str, Any], column: str) -> Any:
        """Return a cell that `data.prompt_template` uses, and refuse one that has no value."""
        value = readable(row.get(column), column)
        if len(self.fields) == 1 and not render(value).strip():
            raise BadRow(f"'{column}' is empty. Fill in the prompt or remove the row.")
        if is_null(value):
            raise BadRow(
                f"'{column}' has no value, but data.prompt_template uses it. "
                'Fill it in, with "" if the row needs none, or remove the row.'
            )
        return value

    def ground_truth(self, row: dict[str, Any]) -> Any:
        return self.find_truth(row)[1]

    def find_truth(self, row: dict[str, Any]) -> tuple[str, Any]:
        """Return the ground truth's `column` or `column.field` in this row, and its value."""
        value = None
        if self.answer and (field := self.answer_field):
            value = decoded(field_of(as_object(row.get(self.answer), self.answer, f'{{"{field}": "7"}}'), field))
        elif self.answer:
            value = flat_truth(readable(row.get(self.answer), self.answer))
        if is_missing(value):
            if self.searches_truth and (found := search_truth(row, (self.fields.get("prompt"), self.system))):
                return found
            if self.needs_answer and not self.answer:
                raise BadRow("no column looks like the answer. Name it with data.answer_key, or remove the row.")
            if self.needs_answer:
                raise BadRow(f"'{self.answer_place}' is empty. Fill in the answer or remove the row.")
        return self.answer_place, value

    def data_source(self, value: Any) -> str:
        return as_text(value).strip() or self.settings.data_source or "default"

    def extra_info(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the columns that have no other role, updated with the row's `extra_info`."""
        prompt = self.fields.get("prompt")
        taken = (prompt, None if self.answer_field else self.answer, self.source, "reward_model")
        others = {key: value for key, value in row.items() if key not in taken}
        if self.extra:
            others |= as_object(others.pop(self.extra, None), self.extra, '{"level": 3}')
        # If the prompt is stored as bytes, so is all other text. Otherwise bytes are real binary data, and stay.
        shown = [row.get(column) for column in self.fields.values()]
        return others if decoded(shown) == shown else decoded(others)
