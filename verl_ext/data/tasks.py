"""From a row to a task: transform, template, tokenise, check the length."""

from dataclasses import dataclass, replace
from typing import Any

from verl_ext.config.settings import PromptSettings
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.data.roles import BadRow, ColumnRoles
from verl_ext.data.tokenizer import fixed_date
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
        self.chat = bool(tokenizer.chat_template) and settings.chat is not False
        if settings.chat and not self.chat:
            raise UserError(
                f"data.apply_chat_template is true, but {settings.model.path} has no chat template. "
                "Unset it, or give one in actor_rollout_ref.model.custom_chat_template."
            )

    def transform(self, values: dict[str, Any], epoch: int, row: int, where: str) -> dict[str, Any]:
        if self._transform is None:
            return values
        try:
            with Generators(derive_seed(self.settings.transform_seed, "transform", epoch, row)):
                result = self._transform(values)
        except (Exception, SystemExit) as error:
            raise UserError(f"{where}: the transform {self.code} failed:\n{describe(error)}") from None
        if not isinstance(result, dict):
            raise UserError(f"{where}: the transform {self.code} returned {type(result).__name__}. Return the row.")
        return result

    def encode(self, messages: list[dict[str, Any]]) -> tuple[str, list[int]]:
        if self.chat:
            options = {"add_generation_prompt": True} | fixed_date(self.settings.template_date)
            options |= self.settings.template_variables | {"tokenize": False}
            try:
                text = self.tokenizer.apply_chat_template(messages, **options)
            except Exception as error:  # templates raise whatever they like
                raise BadRow(f"the chat template fails: {error}. Fix the messages or the template.") from None
        else:
            text = "\n\n".join(message["content"] for message in messages)
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise BadRow("the prompt holds half of a Unicode surrogate pair. Remove that character.")
        # A template writes its own special tokens; letting the tokenizer add them too would double the BOS.
        has_specials = self.chat or text.startswith(self.tokenizer.bos_token or "\0")
        ids = self.tokenizer.encode(text, add_special_tokens=not has_specials, verbose=False)
        if not ids:
            raise BadRow("the prompt has no tokens after templating. Fix the row or the template.")
        return text, ids

    def build_whole(self, raw: RawRow) -> Task:
        """The prompt, however long it is."""
        values, roles = self.transform(raw.values, raw.epoch, raw.index, raw.where), raw.roles
        try:
            messages = roles.messages(values)
            text, ids = self.encode(messages)
            truth, extra = roles.ground_truth(values), roles.extra_info(values)
        except BadRow as error:
            raise UserError(f"{raw.where}: {error}") from None
        source = roles.data_source(values.get(roles.source or ""))
        return Task(raw.draw, raw.index, ids, text, source, truth, extra, messages)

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
