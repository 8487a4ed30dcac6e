"""The console logger: one line for each step and, on a terminal, a progress bar below the lines."""

import logging
import math
import re
import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from verl_ext.core.text import printable

logger = logging.getLogger(__name__)

_FORMATS = {
    "sampling/score_mean": "reward {:.3f}",
    "response_length/mean": "length {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "timing_s/step": "{:.1f} s",
}
# What stands before and after the data source in a name such as "val-core/openai/gsm8k/acc/best@8/mean".
_AROUND_DATA_SOURCE = re.compile(r"^val-core/|/(acc|reward)/\w+@\d+(/mean)?$")


class ConsoleLog:
    """Prints a run's progress, from `step` to `total`. The lines go through `logging`, and rich draws the bar."""

    def __init__(self, step: int, total: int | None, with_bar: bool) -> None:
        self._total = total
        self._step_times = deque([(step, time.monotonic())], maxlen=21)
        """The recent steps and the times at which they ended, for the ETA."""
        self._bar: bars.Progress | None = None
        self._redirected: list[tuple[logging.StreamHandler, Any]] = []
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if with_bar and sys.stderr.isatty() and console.is_interactive:
            self._open_bar(console, step)

    def _open_bar(self, console: Console, step: int) -> None:
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(bar_width=16),
            bars.TextColumn("{task.description}", markup=False),
            bars.TextColumn("{task.fields[status]}", "dim", markup=False, table_column=Column(ratio=1, no_wrap=True)),
            console=console,
            expand=True,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(self._position(step), total=self._total, completed=step, status="")
        terminal = sys.stderr
        self._bar.start()
        # rich has replaced `sys.stderr` with a stream that prints above the bar. Point the log handlers at it too.
        for handler in logging.getLogger("verl_ext").handlers + logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                self._redirected.append((handler, handler.setStream(sys.stderr)))

    def show(self, step: int, metrics: Mapping[str, float]) -> None:
        """Print a line for the step's training, if `metrics` covers that, and one for each main validation metric."""
        if parts := [form.format(metrics[name]) for name, form in _FORMATS.items() if name in metrics]:
            if {"sampling/groups_kept", "sampling/prompts_examined"} <= metrics.keys():
                parts.insert(
                    1, f"kept {metrics['sampling/groups_kept']:.0f}/{metrics['sampling/prompts_examined']:.0f}"
                )
            eta = self._eta(step)
            line = [self._position(step), *parts]
            if not self._bar:
                logger.info("  ".join([*line, *eta]))
            else:
                logger.info("  ".join(line))
                description = "  ".join([self._position(step), parts[0], *eta])
                self._bar.update(self._task, completed=step, description=description)
        for name, value in sorted(metrics.items()):
            if name.startswith("val-core/") and not name.endswith("/std"):
                label = printable(name.removeprefix("val-core/").removesuffix("/mean"))
                logger.info(
                    "%s  validation  %s %.3f%s", self._position(step), label, value, _failure_remark(name, metrics)
                )

    def status(self, text: str) -> None:
        if self._bar:
            self._bar.update(self._task, status=printable(text))

    def close(self) -> None:
        for handler, stream in self._redirected:
            handler.setStream(stream)
        if self._bar:
            with suppress(OSError):  # the terminal may be gone, which is often why the run ends
                self._bar.stop()

    def _position(self, step: int) -> str:
        """Return a text such as "step   7/100"."""
        if not self._total:
            return f"step {step}"
        width = len(str(self._total))
        return f"step {step:>{width}}/{self._total}"

    def _eta(self, step: int) -> list[str]:
        """Record that `step` has ended. Return the ETA's text in a list, which is empty if there is no estimate.

        The estimate comes from the wall time of recent steps, so validation and saves count too.
        """
        first_step, first_time = self._step_times[0]
        now = time.monotonic()
        self._step_times.append((step, now))
        if not self._total or not first_step < step < self._total:
            return []
        seconds_per_step = (now - first_time) / (step - first_step)
        minutes, seconds = divmod(math.ceil(seconds_per_step * (self._total - step)), 60)
        return [f"ETA {minutes // 60}:{minutes % 60:02}:{seconds:02}"]


def _failure_remark(metric_name: str, metrics: Mapping[str, float]) -> str:
    """Return a remark on the share of failed episodes in a metric's data source, or "" if none failed."""
    source = _AROUND_DATA_SOURCE.sub("", metric_name)
    share = metrics.get(f"val-aux/{source}/failed_share")
    return f"  ({share:.0%} failed, counted as wrong)" if share else ""
