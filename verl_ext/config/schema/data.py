"""The keys under `data`."""

from datetime import date
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
)

from verl_ext.config.schema.base import UNSET, Auto, Names, Section


class Transform(Section):
    """`data.transform`: a function of the user's that rewrites each row."""

    path: str | None = None
    """Python file, or `pkg://module`, with a function that takes a row and returns a row."""
    name: str = "transform"
    """Name of that function."""


class Curriculum(Section):
    """`data.curriculum`: drawing prompts less often while they teach nothing."""

    enable: bool = False
    """Draw prompts less often while the filter keeps dropping their groups."""
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Each consecutive drop multiplies a prompt's chance by this. A kept group restores it."""
    floor: Annotated[float, Field(ge=0.001, le=1)] = 0.03
    """The minimum chance, so that every prompt comes back now and then."""


class Generator(Section):
    """An entry of `data.reasoning_gym`. Every key but these three is one of the generator's own settings."""

    model_config = ConfigDict(extra="allow")

    size: PositiveInt = 2000
    """Training questions."""
    validation_size: PositiveInt = 256
    """Validation questions."""
    seed: NonNegativeInt = 0
    """Where in the generator's sequence of items to begin."""

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Data(Section):
    """`data`: the files, how their rows become prompts, and the batch and length limits."""

    train_files: Names = []
    """[Data files](data.md#files) as paths, folders, globs or fsspec URLs, or `hub://OWNER/NAME/SUBSET/SPLIT`."""
    val_files: Names = []
    """The same, for validation. Without any, `val_split` of the training rows is held out."""
    val_split: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Share of rows held out when `val_files` is empty, 512 at most. 0 turns validation off."""
    train_batch_size: PositiveInt = 512
    """Prompts (groups) that a step trains on."""
    gen_batch_size: Auto[PositiveInt] = UNSET
    """Prompts; the unit of `max_num_gen_batches`. Null: `train_batch_size`."""
    max_prompt_length: PositiveInt = 2048
    """Tokens, after templating."""
    max_response_length: PositiveInt = 20480
    """Tokens, the stop token included."""
    prompt_key: str | None = None
    """Column of the prompt. Null: guessed from the usual names, if only one fits."""
    answer_key: str | None = None
    """Ground-truth `column` or `column.field`. Files in verl's schema may lack it. Null: guessed likewise."""
    image_key: str | None = None
    """Column of the prompt's [images](data.md#images). Null: `images` or `image`."""
    max_image_pixels: PositiveInt = 64_000_000
    """Refuse an image whose width times height is larger, before it is decoded."""
    mm_processor_kwargs: dict[str, Any] = {}
    """Settings of the model's image processor, such as `{max_pixels: 401408}` or `{do_image_splitting: false}`."""
    allow_values: list[Literal["dates", "errors", "rounded", "separators", "totals"]] = []
    """[Doubtful values](data.md#spreadsheets) that are meant: `dates`, `errors`, `rounded`, `separators`, `totals`."""
    data_source: str | None = None
    """Data source of rows that name none; it chooses the built-in scorer. Null: `default`."""
    system_key: str | None = None
    """Column of the system message, for prompts that have none."""
    system_prompt: str | None = None
    """System message for prompts that still have none."""
    prompt_template: str | None = None
    """Text in which `{column}` stands for a column's value, and `{prompt}` for the prompt."""
    apply_chat_template: bool | None = None
    """Null: whenever the tokenizer has a chat template."""
    apply_chat_template_kwargs: dict[str, Any] = {}
    """Passed to the chat template."""
    continue_final_message: bool = False
    """Let a prompt end with the beginning of the assistant's turn, which the model then goes on with."""
    chat_template_date: date | None = None
    """Today's date for a chat template that prints it, as `2026-01-31`. Null: the day on which the run began."""
    filter_overlong_prompts: bool = False
    """Drop prompts that exceed `max_prompt_length`."""
    truncation: Literal["error", "left", "right", "middle"] = "error"
    """Otherwise refuse them, or cut them on this side."""
    shuffle: bool = True
    """Give each epoch its own row order."""
    source_weights: dict[str, NonNegativeFloat] = {}
    """By data source, its share of the draws. Empty: each row once an epoch."""
    reasoning_gym: dict[str, Generator] = {}
    """By the name of a [reasoning-gym generator](data.md#reasoning-gym), its settings and sizes."""
    curriculum: Curriculum = Curriculum()
    seed: Auto[NonNegativeInt] = UNSET
    """Seed of the row order and of subsets. Null: `trainer.seed`."""
    train_max_samples: Annotated[int, Field(ge=-1)] = -1
    """Use at most this many training rows; -1 uses all."""
    val_max_samples: Annotated[int, Field(ge=-1)] = -1
    """Use at most this many validation rows; -1 uses all."""
    dataloader_num_workers: NonNegativeInt = 0
    """Processes that tokenise and prefetch prompts; 0 does it in the driver."""
    transform: Transform = Transform()

    @property
    def on_overlong_prompt(self) -> Literal["error", "drop", "left", "right", "middle"]:
        return "drop" if self.filter_overlong_prompts else self.truncation
