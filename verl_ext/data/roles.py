"""How a row becomes messages, a ground truth and extras, once it is known which column means what."""

import re
from dataclasses import dataclass
from typing import Any

from verl_ext.config.settings import ColumnSettings
from verl_ext.data.cells import BadRow, as_object, as_text, decoded, fold, is_null, readable
from verl_ext.data.media import refuse_media
from verl_ext.data.messages import as_messages
from verl_ext.data.template import fill, render

NUMBER = r"[-+−]?[$€£]?-?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+|/\d+|%)?"
# The end of a worked solution in the manner of GSM8K, and all that looks like one. Arrow reads these patterns too.
FINAL_NUMBER = rf"(?:^|\s)#### *({NUMBER})\s*$"
FINAL_MARK = r"(?:^|\s)#### *\S[^\n]*\s*$"
INDENTED = re.compile(rf"\n*(\t|  )(?!\s*{NUMBER}\s*$)")


@dataclass(frozen=True)
class ColumnRoles:
    settings: ColumnSettings
    fields: dict[str, str]
    """The column of each placeholder in the template; `prompt` is the only one without a template."""
    system: str | None
    answer: str | None
    answer_field: str | None
    """Where the answer column holds objects, the key of the truth in them."""
    needs_answer: bool
    source: str | None
    extra: str | None

    @property
    def shown(self) -> list[str]:
        """The columns that reach the model."""
        return [*self.fields.values(), *filter(None, [self.system])]

    def messages(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        for name, value in row.items():
            self.check_media(name, value)
        column = self.fields.get("prompt")
        messages = [{"role": "user", "content": ""}]
        if column:
            messages = as_messages(row.get(column), column, self.settings.prefills)
        if self.settings.prompt_template:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] = fill(
                self.settings.prompt_template,
                lambda name: last["content"] if name == "prompt" else self.template_cell(row, self.fields[name]),
            )
        system = render(readable(row.get(self.system), self.system)) if self.system else ""
        system = system if system.strip() else self.settings.system_prompt or ""
        if system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def check_media(self, column: str, value: Any) -> None:
        if column not in (self.answer, self.fields.get("prompt")):
            refuse_media(str(column), value)

    def template_cell(self, row: dict[str, Any], column: str) -> Any:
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
        if self.answer is None:
            return None
        if field := self.answer_field:
            named = as_object(row.get(self.answer), self.answer, f'{{"{field}": "7"}}')
            key = field if field in named else next((key for key in named if fold(str(key)) == fold(field)), field)
            value = decoded(named.get(key))
        else:
            value = readable(row.get(self.answer), self.answer)
        if self.needs_answer and not as_text(value).strip():
            name = f"{self.answer}.{field}" if field else self.answer
            raise BadRow(f"'{name}' is empty. Fill in the answer or remove the row.")
        if field or value is None or isinstance(value, bool | list | dict):
            return value
        text = as_text(value)
        if final := re.search(FINAL_NUMBER, text):
            return final[1].replace(",", "")
        return text if INDENTED.match(text) else text.strip()

    def data_source(self, value: Any) -> str:
        return as_text(value).strip() or self.settings.data_source or "default"

    def extra_info(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row's `extra_info`, over the columns that have no other role."""
        prompt = self.fields.get("prompt")
        taken = (prompt, None if self.answer_field else self.answer, self.source, "reward_model")
        others = {key: value for key, value in row.items() if key not in taken}
        if self.extra:
            own = as_object(others.pop(self.extra, None), self.extra, '{"level": 3}')
            others |= own
        # A writer that stored the prompt as bytes stores all text so. Other writers' bytes are meant as bytes.
        shown = [row.get(column) for column in self.fields.values()]
        return others if decoded(shown) == shown else decoded(others)
