"""From a row to a task: transform, template, tokenise, check the length."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

from verl_ext.config.settings import PromptSettings
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.data.casting import Part, cast
from verl_ext.data.cells import decoded
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.messages import conversation_in
from verl_ext.data.roles import BadRow, ColumnRoles
from verl_ext.user_code.files import describe

OVERLONG_FIX = (
    "Raise data.max_prompt_length, drop such prompts with data.filter_overlong_prompts=true, "
    "or cut them with data.truncation=left, right or middle."
)


@dataclass(frozen=True)
class RawRow:
    """All that is needed to build one draw, so that loader processes need no copy of the data."""

    draw: int
    epoch: int
    index: int
    where: str
    values: dict[str, Any]
    roles: ColumnRoles


class TaskBuilder:
    def __init__(self, settings: PromptSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer, self.code = settings, tokenizer, settings.transform
        self._transform = self.code.load() if self.code else None
        self._wants_epoch = bool(self._transform and "epoch" in list(inspect.signature(self._transform).parameters)[1:])
        self.template = ChatTemplate(settings, tokenizer)

    def transform(self, values: dict[str, Any], epoch: int, row: int, where: str) -> dict[str, Any]:
        if self._transform is None:
            return values
        try:
            with Generators(derive_seed(self.settings.transform_seed, "transform", epoch, row)):
                result = self._transform(values, **({"epoch": epoch} if self._wants_epoch else {}))
        except (Exception, SystemExit) as error:
            raise UserError(f"{where}: the transform {self.code} failed:\n{describe(error)}") from None
        if not isinstance(result, dict):
            raise UserError(f"{where}: the transform {self.code} returned {type(result).__name__}. Return the row.")
        return result

    def cast(self, raw: RawRow) -> Part:
        values = self.transform(raw.values, raw.epoch, raw.index, raw.where)
        try:
            return cast(raw.roles.extra_info(values), self.settings.casting)
        except BadRow as error:
            raise UserError(f"{raw.where}: {error}") from None

    def build_whole(self, raw: RawRow) -> Task:
        """The prompt, however long it is."""
        values, roles = self.transform(raw.values, raw.epoch, raw.index, raw.where), raw.roles
        try:
            messages, truth, extra = roles.messages(values), roles.ground_truth(values), roles.extra_info(values)
            part = cast(extra, self.settings.casting)
            text, ids = self.template.encode(messages, part.tools, prefills=messages[-1]["role"] == "assistant")
        except BadRow as error:
            raise UserError(f"{raw.where}: {error}") from None
        source = roles.data_source(values.get(roles.source or ""))
        is_chat = isinstance(conversation_in(decoded(values.get(roles.fields.get("prompt", "")))), list | dict)
        task = Task(raw.draw, raw.index, ids, text, source, truth, extra, messages, part.tools, values, part.is_played)
        return task if is_chat else replace(task, plain_prompt=messages[-1]["content"])

    def build(self, raw: RawRow) -> Task:
        task = self.build_whole(raw)
        ids, limit = task.token_ids or [], self.settings.max_length
        if len(ids) <= limit:
            return task
        if self.settings.overlong == "drop":
            return replace(task, token_ids=None)
        if self.settings.overlong == "error":
            raise UserError(f"{raw.where}: the prompt has {len(ids)} tokens, over the limit of {limit}. {OVERLONG_FIX}")
        head = {"left": 0, "middle": limit // 2, "right": limit}[self.settings.overlong]
        ids = ids[:head] + ids[len(ids) - (limit - head) :]
        return replace(task, token_ids=ids, text=self.tokenizer.decode(ids))
