"""TRL's reward arguments that are no data: `trainer_state`, `log_metric` and `log_extra`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from verl_ext.core.values import plain

_RESERVED_EXTRAS = ("score", "acc", "pred", "pred_key")
"""These extras decide what is trained, which logging must not."""


@dataclass(frozen=True, kw_only=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that say how far the run has come."""

    global_step: int
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


@dataclass(frozen=True, kw_only=True)
class RunLength:
    """The limits of a run. At least one of `steps` and `epochs` is set."""

    steps: int | None
    epochs: int | None
    batch_size: int

    def state_at(self, step: int, train_rows: int | None) -> TrainerState:
        """Return the state after `step` steps. As in TRL, an epoch has as many steps as its rows fill batches.

        With the group filter it has fewer, so a run that is limited by epochs ends before `max_steps`.

        >>> RunLength(steps=None, epochs=2, batch_size=4).state_at(5, train_rows=40).max_steps
        20
        """
        rows = train_rows or self.batch_size
        by_epochs = self.epochs and max(self.epochs * rows // self.batch_size, 1)
        max_steps = min(limit for limit in (self.steps, by_epochs) if limit)
        return TrainerState(
            global_step=step,
            max_steps=max_steps,
            epoch=step * self.batch_size / rows,
            num_train_epochs=math.ceil(max_steps * self.batch_size / rows),
        )


def logging_functions(logged: Sequence[dict[str, Any]]) -> dict[str, Callable[..., None]]:
    """Return `log_metric` and `log_extra` for one call of a reward. They fill `logged`, a dict for each completion."""
    metrics: defaultdict[str, list[float]] = defaultdict(list)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(logged):
            raise ValueError(f"log_extra got {len(values)} values for {len(logged)} completions. Give one for each.")
        name = f"logged/{column}" if column in _RESERVED_EXTRAS else column
        for extras, value in zip(logged, values, strict=True):
            extras[name] = plain(value)

    def log_metric(name: str, value: float) -> None:
        metrics[name].append(float(value))
        log_extra(name, [fmean(metrics[name])] * len(logged))

    return {"log_metric": log_metric, "log_extra": log_extra}
