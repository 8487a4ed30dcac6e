"""Counting vLLM's tokens, preemptions and cache use, through its interface for custom stat loggers."""

from typing import Any

from verl_ext.core.cache_usage import CacheUsage


class EngineStatistics:
    """The totals over all of one replica's engine cores. It has the methods of vLLM's `StatLoggerBase`."""

    def __init__(self) -> None:
        self.tokens = 0
        self.usage = CacheUsage()

    def record(self, scheduler_stats: Any, iteration_stats: Any, *_: Any, **__: Any) -> None:
        """vLLM calls this after each step of an engine core."""
        if scheduler_stats:
            self.usage.observe(share=scheduler_stats.kv_cache_usage, preemptions=0)
        if iteration_stats:
            self.tokens += iteration_stats.num_generation_tokens
            self.usage.observe(share=0, preemptions=iteration_stats.num_preempted_reqs)

    def log_engine_initialized(self) -> None:
        pass

    def record_sleep_state(self, *_: Any) -> None:
        pass
