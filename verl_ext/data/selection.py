"""Chooses the rows that are trained on, and those that are used for validation."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from verl_ext.core.errors import UserError
from verl_ext.core.seeding import derive_seed
from verl_ext.data.order import permutation
from verl_ext.data.rows import Rows

MAX_HELD_OUT = 512


def select(
    rows: Rows, val_size: int, notes: list[str], questions: Callable[[], pa.ChunkedArray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the training rows and of the validation rows.

    `val_size` is the number of rows in `data.val_files`. Without such files, validation rows are held out of `rows`.
    `questions` may replace `rows.questions` as the texts by which copies are found.
    """
    data = rows.settings

    def subset(numbers: np.ndarray, size: int, label: str) -> np.ndarray:
        if size < 0 or size >= len(numbers):  # a negative size means no limit
            return numbers
        picks = permutation(len(numbers), derive_seed(data.seed, "subset", label)) if data.shuffle else np.arange(size)
        return numbers[np.sort(picks[:size])]

    train, val = np.arange(len(rows)), np.arange(val_size)
    if data.val_split and data.val_max_samples != 0:
        size = min(max(1, round(len(train) * data.val_split)), MAX_HELD_OUT)
        val = np.sort(permutation(len(train), derive_seed(data.seed, "split"))[:size])
        texts = questions() if questions else rows.questions
        is_held_out_or_copy = np.isin(train, val) | occur_in(texts, texts_at(texts, val))
        train = train[~is_held_out_or_copy]
        if not len(train):
            raise UserError("Holding out validation rows leaves none to train on. Add rows, or set data.val_split=0.")
        copies = len(rows) - len(train) - size
        also = f", and left {copies} copies of them out of training" if copies else ""
        notes.append(f"Held out {size} of {len(rows)} rows for validation (data.val_split){also}.")
    return subset(train, data.train_max_samples, "train"), subset(val, data.val_max_samples, "validation")


def texts_at(texts: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Return the texts of the given rows, in row order. `take` would first copy all chunks into one."""
    return texts.filter(np.isin(np.arange(len(texts)), rows))


def occur_in(texts: pa.ChunkedArray, others: pa.ChunkedArray) -> np.ndarray:
    """Say for each text whether `others` has it too. A null is no copy of anything."""
    return pc.is_in(texts, others, skip_nulls=True).to_numpy()
