"""Resuming a checkpoint of partial rollouts after a change to the schedule or to the run's length."""

from collections.abc import Callable
from dataclasses import replace

from verl_ext.buffer.partial import window_for
from verl_ext.config.settings import BufferSettings
from verl_ext.core.progress import Progress


def with_usable_open_draws(
    progress: Progress, settings: BufferSettings, end: int | None, warn: Callable[[str, str], None]
) -> Progress:
    """Return the progress to go on with. `end` is the first draw past the last epoch.

    If the open draws cannot go on, the run goes back to the first of them, so that no prompt is skipped.
    """
    if progress.has_run_out_of_draws and end != progress.next_draw:
        cause = f"epochs were added after step {progress.step}, when partial rollouts had run out of prompts"
        progress = replace(progress, has_run_out_of_draws=False, inexact=progress.inexact or cause)
    if not progress.open_draws:
        return progress
    window = window_for(settings, progress)
    if settings.trainer.has_partial_schedule and window.can_train_in_time(window.opened_in, window.step):
        return progress
    first, count = progress.open_draws[0].draw, len(progress.open_draws)
    warn(
        f"open_draws_{progress.step}",
        f"The checkpoint's {count} open draw(s) cannot go on under the new schedule, staleness or batch size. The "
        f"run goes back to draw {first}, so {progress.next_draw - first - count} prompt(s) will be used again.",
    )
    return replace(progress, cursor=first, open_draws=(), has_run_out_of_draws=False)
