"""From a row to a task: transform, template, tokenise, check the length."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.data.casting import Part, cast
from verl_ext.data.cells import decoded
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.messages import conversation_in
from verl_ext.data.roles import BadRow, ColumnRoles
from verl_ext.data.template_variables import row_variables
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
    def __init__(self, settings: DataSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer, self.code = settings, tokenizer, settings.transform_code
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
        with _located(raw):
            return cast(raw.roles.extra_info(values), self.settings.routing)

    def variables(self, raw: RawRow) -> dict[str, Any]:
        with _located(raw):
            return row_variables(self.transform(raw.values, raw.epoch, raw.index, raw.where))

    def build_uncut(self, raw: RawRow) -> Task:
        """The prompt, however long it is. One that is far over the limit has no tokens."""
        values, roles = self.transform(raw.values, raw.epoch, raw.index, raw.where), raw.roles
        with _located(raw):
            messages, truth, extra = roles.messages(values), roles.ground_truth(values), roles.extra_info(values)
            part = cast(extra, self.settings.routing)
            variables = self.settings.apply_chat_template_kwargs | row_variables(values)
            text, ids = self.template.encode(messages, part.tools, variables, self.settings.max_prompt_length)
        source = roles.data_source(values.get(roles.source or ""))
        is_chat = isinstance(conversation_in(decoded(values.get(roles.fields.get("prompt", "")))), list | dict)
        task = Task(raw.draw, raw.index, ids, text, source, truth, extra, messages, part.tools, values, part.is_played)
        return replace(task, plain_prompt=None if is_chat else messages[-1]["content"], template_variables=variables)

    def is_overlong(self, task: Task) -> bool:
        return task.token_ids is None or len(task.token_ids) > self.settings.max_prompt_length

    def build(self, raw: RawRow) -> Task:
        task, limit = self.build_uncut(raw), self.settings.max_prompt_length
        if not self.is_overlong(task):
            return task
        if self.settings.on_overlong_prompt == "drop":
            return replace(task, token_ids=None)
        if self.settings.on_overlong_prompt == "error":
            raise UserError(
                f"{raw.where}: the prompt has {length_of(task)}, over the limit of {limit} tokens. {OVERLONG_FIX}"
            )
        head = {"left": 0, "middle": limit // 2, "right": limit}[self.settings.on_overlong_prompt]
        if ids := task.token_ids:
            ids = ids[:head] + ids[len(ids) - (limit - head) :]
        else:
            ids = self.template.ends_of(task.text, head, limit - head)
        return replace(task, token_ids=ids, text=self.tokenizer.decode(ids))


def length_of(task: Task) -> str:
    return f"{len(task.token_ids)} tokens" if task.token_ids else f"{len(task.text):,} characters"


@contextmanager
def _located(raw: RawRow) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise UserError(f"{raw.where}: {error}") from None
