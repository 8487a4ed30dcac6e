"""Named columns: what an engine records about each token that it samples.

A column has one row for each sampled token. A flat column is an array whose first axis runs over those tokens, and a
`Ragged` one has rows of different lengths. Everything between the engine and the loss carries the columns without
knowing their names, so a new one needs code at those two ends only.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

SAMPLING_MASK = "sampling_mask"
"""The ragged column of the token ids that top-p, top-k and min-p kept when each token was sampled."""
ROUTED_EXPERTS = "routed_experts"
"""The `PerPosition` column of the experts that each position went to. An entry is [expert layers, top_k]."""


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of different lengths, stored one after another. Slices and index arrays select rows, as they do in NumPy.

    >>> column = Ragged.of([np.array([4, 7]), np.array([5]), np.array([1, 2, 3])])
    >>> len(column), column[1:].values.tolist()
    (3, [5, 1, 2, 3])
    """

    values: np.ndarray
    """The entries of all rows, joined along the first axis. Each entry may itself be an array."""
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> "Ragged":
        """Join one or more rows."""
        return cls(np.concatenate(rows), np.array([len(row) for row in rows], np.int32))

    @property
    def offsets(self) -> np.ndarray:
        """Where each row starts in `values`, and then where the last one ends."""
        return np.append(0, self.lengths.cumsum())

    @property
    def row_numbers(self) -> np.ndarray:
        """For each entry of `values`, the row that it belongs to."""
        return np.arange(len(self)).repeat(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        if isinstance(rows, slice) and rows.step is None:  # adjacent rows need no copy
            start, stop, _ = rows.indices(len(self))
            return type(self)(self.values[self.lengths[:start].sum() : self.lengths[:stop].sum()], self.lengths[rows])
        lengths = self.lengths[rows]
        old_starts, new_starts = self.offsets[:-1][rows], lengths.cumsum() - lengths
        shifts = old_starts - new_starts  # Entry i of the result is entry i + (its row's shift) of `values`.
        return type(self)(self.values[np.arange(lengths.sum()) + shifts.repeat(lengths)], lengths)


class PerPosition(Ragged):
    """A column with an entry for every position that the model read, those of prompts and tool results too.

    A token's row ends with the position that predicted it, and begins where the row before ended. So a segment's
    `values` has one entry for each of its tokens but the last.

    >>> PerPosition.ending_with(tokens=2, entries=np.arange(4)).lengths.tolist()
    [3, 1]
    """

    @classmethod
    def ending_with(cls, tokens: int, entries: np.ndarray) -> "PerPosition":
        """Divide the entries among the consecutive `tokens` that the last of them predicted."""
        lengths = np.ones(tokens, np.int32)
        lengths[0] += len(entries) - tokens
        return cls(entries, lengths)


Column = np.ndarray | Ragged
Columns = dict[str, Column]


def concatenate(parts: Sequence[Column]) -> Column:
    """Join the rows of one or more parts of a column."""
    if ragged := [part for part in parts if isinstance(part, Ragged)]:
        return type(ragged[0])(
            np.concatenate([part.values for part in ragged]), np.concatenate([part.lengths for part in ragged])
        )
    return np.concatenate(parts)  # type: ignore[arg-type]


def join_columns(parts: Iterable[Columns]) -> Columns:
    """Join the columns of consecutive runs of tokens. A run without sampled tokens has no columns, and is skipped."""
    filled = [part for part in parts if part]
    if len({frozenset(part) for part in filled}) > 1:
        raise ValueError(f"An episode's turns must record the same columns, but have {[sorted(p) for p in filled]}.")
    return {name: concatenate([part[name] for part in filled]) for name in filled[0]} if filled else {}
