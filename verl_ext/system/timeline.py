"""Timing blocks of code, for the timing metrics and for the traces of `trainer.profile_steps`."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_spans: deque[tuple[str, float, float]] = deque(maxlen=0)
"""The name, start and end of each recorded span, in Unix time. With a `maxlen` of 0, nothing is recorded."""
_ids = itertools.count()


def set_span_recording(wanted: bool) -> None:
    """Turn the recording of spans for `trace_events` on or off, and forget those recorded so far."""
    global _spans
    _spans = deque(maxlen=100_000 if wanted else 0)


@contextmanager
def span(name: str, metrics: dict[str, float] | None = None) -> Iterator[None]:
    """Time a block. With `metrics`, also add the seconds to `timing_s/<name>`."""
    start, counter_at_start = time.time(), time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - counter_at_start
        _spans.append((name, start, start + seconds))
        if metrics is not None:
            metrics[f"timing_s/{name}"] = metrics.get(f"timing_s/{name}", 0.0) + seconds


def trace_events(process: str, since: float) -> list[dict[str, Any]]:
    """Return the spans that ended after `since` in Chrome's trace format, as async events since they may overlap."""
    where = {"pid": os.getpid(), "tid": 0}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": process}, **where}]
    for name, start, end in list(_spans):
        if end >= since:
            common = {"name": name, "cat": process, "id2": {"local": hex(next(_ids))}, **where}
            # The phases "b" and "e" begin and end an async event. Times are in microseconds.
            events += [{"ph": "b", "ts": start * 1e6, **common}, {"ph": "e", "ts": end * 1e6, **common}]
    return events
