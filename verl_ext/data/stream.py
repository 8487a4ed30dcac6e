"""The numbered streams of training and validation prompts, and the checks made before a run starts."""

import hashlib
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.core.task import Prompt
from verl_ext.data.builder import OVERLONG_FIX, RawRow, PromptBuilder
from verl_ext.data.format_1 import Format1Rows
from verl_ext.data.loader import Loader
from verl_ext.data.order import Order
from verl_ext.data.rows import Rows
from verl_ext.data.selection import select
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.user_code.files import UserCode

SAMPLE = 2000
"""Rows tokenised at start-up where an estimate will do, or where a transform makes certainty impossible."""


class PromptStream:
    def __init__(self, rows: Rows, chosen: np.ndarray, seed: int, loader: Loader | None, training: bool) -> None:
        self._rows, self._chosen, self._loader, self._builder = rows, chosen, loader, rows.builder
        self._end = None if training else len(chosen)
        self._ahead: dict[int, Future[Prompt]] = {}
        self.order = Order(len(chosen), seed, shuffle=training and self._builder.data.shuffle)
        self.data_sources = rows.data_sources(chosen)
        self.fingerprint = _fingerprint(rows, chosen, self._builder.code.digest if self._builder.code else "")

    @cached_property
    def format_1_fingerprint(self) -> str:
        """What a checkpoint of format 1 holds as the fingerprint of these files and settings."""
        rows, chosen = Format1Rows(self._rows), self._chosen
        if self._end is None:  # only the training rows depend on what counts as a copy
            with suppress(UserError):  # that format refused these files, so no checkpoint will match
                chosen = select(rows, 0, self.order.seed, [])[0]
        return _fingerprint(rows, chosen, self._builder.code.format_1_digest if self._builder.code else "")

    def __len__(self) -> int:
        return len(self._chosen)

    def prompt(self, draw: int) -> Prompt:
        if self._loader:
            return self._loader.fetch(draw, self._end, self._job, self._ahead)
        return self._builder.build(self._job(draw))

    def _job(self, draw: int) -> RawRow:
        epoch, _, index = self.order.locate(draw)
        return self._rows.job(int(self._chosen[index]), draw, epoch)

    def check(self, label: str, notes: list[str]) -> None:
        """Find overlong prompts, and a transform's faults, now rather than hours into the run."""
        builder, data, rows = self._builder, self._builder.data, self._rows
        limit, refuse = data.max_prompt_length, data.truncation == "error" and not data.filter_overlong_prompts
        builder.build_whole(self._job(0))
        suspects = self._chosen
        if not builder.code:
            suspects = suspects[rows.token_bounds[suspects] > limit]
        tried = suspects
        if len(suspects) > SAMPLE and (builder.code or not refuse):
            tried = suspects[np.linspace(0, len(suspects) - 1, SAMPLE).astype(int)]
        overlong = []
        for number, row in enumerate(tried, 1):
            prompt = builder.build_whole(job := rows.job(int(row)))
            self.data_sources.add(prompt.data_source)
            if (length := len(prompt.token_ids or [])) > limit:
                overlong.append((length, job.where))
            if refuse and overlong and number >= SAMPLE:  # enough to show the size of the problem
                tried = tried[:number]
                break
        if builder.code and refuse:
            notes.append(f"A transform can make a {label} prompt overlong at any draw, which would stop the run.")
        if not overlong:
            return
        exact = len(tried) == len(suspects)
        count = len(overlong) if exact or refuse else round(len(overlong) * len(suspects) / len(tried))
        length, where = max(overlong, key=lambda entry: entry[0])
        finding = (
            f"{'' if exact else 'At least ' if refuse else 'About '}{count} of {len(self)} {label} prompts exceed "
            f"data.max_prompt_length={limit}; the longest found has {length} tokens ({where})."
        )
        if refuse:
            raise UserError(f"{finding} {OVERLONG_FIX}")
        if data.filter_overlong_prompts and count == len(self):
            raise UserError(f"{finding} Dropping them would leave nothing: raise the limit.")
        notes.append(f"{finding} They are {'dropped' if data.filter_overlong_prompts else f'cut ({data.truncation})'}.")


def _fingerprint(rows: Rows, chosen: np.ndarray, transform: str) -> str:
    return hashlib.sha256(rows.digest + chosen.tobytes() + transform.encode()).hexdigest()


@dataclass
class Datasets:
    train: PromptStream
    validation: PromptStream | None
    tokenizer: Any
    notes: list[str]
    warnings: list[str]
    loader: Loader | None

    def close(self) -> None:
        if self.loader:
            self.loader.close()


def open_data(plan: Plan, tokenizer: Any = None) -> Datasets:
    """Read and check the data. Loader processes start at the first draw. `tokenizer` saves loading it again."""
    data = plan.config.data
    if not data.train_files:
        raise UserError("There is no training data. Set data.train_files.")
    if data.train_max_samples == 0:
        raise UserError("data.train_max_samples=0 leaves nothing to train on. Use -1 for all rows.")
    seed = plan.seed if data.seed is None else data.seed
    code = UserCode.read(data.transform.path, data.transform.name) if data.transform.path else None
    builder = PromptBuilder(plan, load_tokenizer(plan) if tokenizer is None else tokenizer, code)
    notes = [] if builder.chat else ["Prompts are plain text, without a chat template."]
    warnings: list[str] = []
    train_rows = Rows(data.train_files, builder, notes, warnings)
    has_val_files = data.val_files and data.val_max_samples
    val_rows = Rows(data.val_files, builder, notes, warnings) if has_val_files else train_rows
    train, val = select(train_rows, len(val_rows) if has_val_files else 0, seed, notes)
    if data.val_files and len(val):
        questions = val_rows.texts_of(val).dictionary_encode()
        seen = val[np.isin(questions.indices.to_numpy(), train_rows.among(questions.dictionary)[train])]
        if len(seen):
            warnings.append(
                f"{len(seen)} of {len(val)} validation prompts also occur in training (first: "
                f"{val_rows.job(int(seen[0])).where}), so validation will look better than it is. Remove them from "
                "data.train_files, or unset data.val_files to have rows held out."
            )
    loader = Loader(builder) if data.dataloader_num_workers else None
    training = PromptStream(train_rows, train, seed, loader, training=True)
    validation = PromptStream(val_rows, val, seed, loader, training=False) if len(val) else None
    training.check("training", notes)
    if validation:
        validation.check("validation", notes)
    return Datasets(training, validation, builder.tokenizer, notes, warnings, loader)
