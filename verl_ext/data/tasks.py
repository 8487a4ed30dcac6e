"""Turns a row into a task: applies the transform and the templates, tokenises, and checks the length."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import PIL.Image

from verl_ext.config.settings import DataSettings
from verl_ext.core.errors import UserError
from verl_ext.core.images import Image
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.data.cells import BadRow, decoded
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.data.image_cells import Folder, StoredImage, read_image
from verl_ext.data.image_cuts import cut_text_only
from verl_ext.data.messages import parse_conversation
from verl_ext.data.roles import ColumnRoles
from verl_ext.data.routing import RowRoute, route_row
from verl_ext.data.row_images import with_images_read
from verl_ext.data.template_variables import row_variables
from verl_ext.user_code.files import describe


@dataclass(frozen=True)
class RawRow:
    """One draw's row with all that is needed to build its task, so that loader processes need no copy of the data."""

    draw: int
    epoch: int
    index: int
    """The row's number across all sources."""
    where: str
    """Its file and line, for messages."""
    values: dict[str, Any]
    roles: ColumnRoles
    folder: Folder
    """Where the paths of its images start."""


class TaskBuilder:
    """Builds tasks from rows. The driver has one, and so has each loader process."""

    def __init__(self, settings: DataSettings, tokenizer: Any) -> None:
        self.settings, self.tokenizer = settings, tokenizer
        self.code = settings.transform_code
        """Where the user's `data.transform` is defined, or None without one."""
        self._transform = self.code.load() if self.code else None
        self._wants_epoch = bool(self._transform and "epoch" in list(inspect.signature(self._transform).parameters)[1:])
        self.template = ChatTemplate(settings, tokenizer)

    def transform(self, values: dict[str, Any], epoch: int, row: int, where: str) -> dict[str, Any]:
        """Call the user's `data.transform`, if there is one, with random generators seeded by epoch and row."""
        if self._transform is None:
            return values
        try:
            with Generators(derive_seed(self.settings.transform_seed, "transform", epoch, row)):
                result = self._transform(_with_pil_images(values), **({"epoch": epoch} if self._wants_epoch else {}))
        except (Exception, SystemExit) as error:
            raise UserError(f"{where}: the transform {self.code} failed:\n{describe(error)}") from None
        if not isinstance(result, dict):
            raise UserError(f"{where}: the transform {self.code} returned {type(result).__name__}. Return the row.")
        return result

    def route(self, raw: RawRow) -> RowRoute:
        values = self.transform(raw.values, raw.epoch, raw.index, raw.where)
        with _naming_the_row(raw):
            return route_row(raw.roles.extra_info(values), self.settings.routing)

    def variables(self, raw: RawRow) -> dict[str, Any]:
        """Return the variables that the row gives the chat template."""
        with _naming_the_row(raw):
            return row_variables(self.transform(raw.values, raw.epoch, raw.index, raw.where))

    def read_image(self, entry: Any, folder: Folder) -> StoredImage:
        return read_image(entry, folder, self.settings.max_image_pixels, lambda: self.template.processor.side_step)

    def require_few_images(self, count: int) -> None:
        if (limit := self.settings.limit_images) is not None and count > limit:
            raise BadRow(
                f"the prompt has {count} image(s), more than actor_rollout_ref.rollout.limit_images={limit}. "
                "Raise or unset that, or remove the row."
            )

    def build_uncut(self, raw: RawRow, stand_in: Image | None = None) -> Task:
        """Build the task without applying the length limit. A prompt far over the limit gets no token ids.

        `stand_in` takes the place of each image, which is then not read.
        """
        values = self.transform(raw.values, raw.epoch, raw.index, raw.where)
        roles = raw.roles
        shown: list[Image] = []

        def read(entry: Any) -> Image:
            shown.append(stand_in or self.read_image(entry, raw.folder).shown())
            return shown[-1]

        with _naming_the_row(raw):
            values = with_images_read(values, roles.image_column(values), roles.prompt_column, read)
            self.require_few_images(len(shown))
            messages = roles.messages(values)
            images = {image.digest: image for image in shown}
            truth = roles.ground_truth(values)
            extra = roles.extra_info(values)
            route = route_row(extra, self.settings.routing)
            variables = self.settings.apply_chat_template_kwargs | row_variables(values)
            limit = self.settings.max_prompt_length
            text, prompt = self.template.encode(messages, route.tools, variables, limit, images)
        source = roles.data_source(values.get(roles.source_column or ""))
        is_chat = isinstance(
            parse_conversation(decoded(values.get(roles.template_columns.get("prompt", "")))), list | dict
        )
        return Task(
            draw=raw.draw,
            row_index=raw.index,
            token_ids=None if prompt is None else prompt.tokens,
            text=text,
            data_source=source,
            ground_truth=truth,
            extra_info=extra,
            messages=messages,
            tools=route.tools,
            row=values,
            uses_agent=route.uses_agent,
            plain_prompt=None if is_chat else messages[-1]["content"],
            template_variables=variables,
            images=images,
            image_spans=prompt.items if prompt else (),
        )

    def build_with_length(self, raw: RawRow, image_tokens: int) -> tuple[Task, int | None]:
        """Build the task uncut, and count its tokens. If its images' tokens are given, it gets blank images instead."""
        task = self.build_uncut(raw, self._blank if image_tokens else None)
        if task.token_ids is None:
            return task, None
        blank_tokens = len(task.image_spans) * self._blank_length if image_tokens else 0
        return task, len(task.token_ids) - blank_tokens + image_tokens

    @cached_property
    def _blank(self) -> Image:
        return Image.of_pil(PIL.Image.new("RGB", (64, 64)))

    @cached_property
    def _blank_length(self) -> int:
        return self.template.processor.length(self._blank.size)

    def is_overlong(self, task: Task) -> bool:
        return task.token_ids is None or len(task.token_ids) > self.settings.max_prompt_length

    def build(self, raw: RawRow) -> Task:
        """Build the task, and refuse, drop or cut an overlong prompt as the settings say."""
        task = self.build_uncut(raw)
        limit = self.settings.max_prompt_length
        if not self.is_overlong(task):
            return task
        if self.settings.on_overlong_prompt == "drop":
            return replace(task, token_ids=None, image_spans=())
        if self.settings.on_overlong_prompt == "error":
            length, fix = length_of(task, len(task.token_ids or ())), overlong_fix(bool(task.images))
            raise UserError(f"{raw.where}: the prompt has {length}, over the limit of {limit} tokens. {fix}")
        if task.images:
            with _naming_the_row(raw):
                return cut_text_only(task, self.template, limit, self.settings.on_overlong_prompt)
        # The setting names the part that is cut. `head` tokens are kept from the start, and the rest from the end.
        head = {"left": 0, "middle": limit // 2, "right": limit}[self.settings.on_overlong_prompt]
        if ids := task.token_ids:
            ids = ids[:head] + ids[len(ids) - (limit - head) :]
        else:
            ids = self.template.ends_of(task.text, head, limit - head)
        return replace(task, token_ids=ids, text=self.tokenizer.decode(ids))


def _with_pil_images(value: Any) -> Any:
    """Give a transform back the PIL images that were handed over from Python, which a source keeps compressed."""
    if isinstance(value, dict):
        return {key: _with_pil_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_pil_images, value))
    return value.open() if isinstance(value, Image) else value


def overlong_fix(has_images: bool) -> str:
    if has_images:
        return (
            "Raise data.max_prompt_length, or make images smaller with data.mm_processor_kwargs, as with max_pixels or "
            "do_image_splitting=false. data.filter_overlong_prompts=true drops such prompts, and data.truncation cuts "
            "only their text."
        )
    return (
        "Raise data.max_prompt_length, drop such prompts with data.filter_overlong_prompts=true, "
        "or cut them with data.truncation=left, right or middle."
    )


def length_of(task: Task, tokens: int | None) -> str:
    """Describe a prompt's length for a message: in tokens, or in characters if it was too long to tokenise."""
    if not tokens:
        return f"{len(task.text):,} characters"
    return f"{tokens} tokens with its images" if task.images else f"{tokens} tokens"


@contextmanager
def _naming_the_row(raw: RawRow) -> Iterator[None]:
    """Add the row's file and line to a `BadRow` error."""
    try:
        yield
    except BadRow as error:
        raise UserError(f"{raw.where}: {error}") from None
