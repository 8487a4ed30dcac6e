"""Counting vLLM's tokens, preemptions and cache use, through its interface for custom stat loggers."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from verl_ext.core.cache_usage import CacheUsage


class EngineStatistics(StatLoggerBase):
    """The totals over all of one replica's engine cores."""

    def __init__(self) -> None:
        self.tokens = 0
        self.usage = CacheUsage()

    def record(
        self, scheduler_stats: SchedulerStats | None, iteration_stats: IterationStats | None, *_: Any, **__: Any
    ) -> None:
        """vLLM calls this after each step of an engine core."""
        # The iteration counts the preemptions before vLLM 0.35, and the scheduler from then on.
        preemptions = sum(getattr(stats, "num_preempted_reqs", 0) for stats in (scheduler_stats, iteration_stats))
        self.usage.observe(share=scheduler_stats.kv_cache_usage if scheduler_stats else 0, preemptions=preemptions)
        if iteration_stats:
            self.tokens += iteration_stats.num_generation_tokens

    def log_engine_initialized(self) -> None:
        pass
