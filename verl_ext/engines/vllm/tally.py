"""What is noted of each token that vLLM makes. Its own notes take so long that they would cap a replica's rate."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from verl_ext.core.cache_usage import CacheUsage


class Tally:
    """Takes the place of vLLM's latency statistics, of Prometheus, and of its table of log-probs and ranks."""

    def __init__(self, llm: Any) -> None:
        from vllm.sampling_params import RequestOutputKind
        from vllm.v1.engine import EngineCoreEventType

        self.tokens, self.usage = 0, CacheUsage()
        self._preempted, self._final_only = EngineCoreEventType.PREEMPTED, RequestOutputKind.FINAL_ONLY
        llm.output_processor._update_stats_from_output = self._note_output
        llm.logger_manager.stat_loggers = [SimpleNamespace(record=self._note_step, record_sleep_state=lambda *_: None)]
        self._stock = stock = llm.engine_core.decoder
        stock.decoder = type(stock.decoder)(stock.decoder.type, ext_hook=stock.ext_hook, dec_hook=self._decoded)

    def _decoded(self, kind: type, value: Any) -> Any:
        """Each token comes with three tiny arrays."""
        if kind is np.ndarray and not isinstance(value[2], int):  # which would be the number of another buffer
            dtype, shape, data = value
            return np.ndarray(shape, dtype, data)
        return self._stock.dec_hook(kind, value)

    def _note_output(self, request: Any, output: Any, *_: Any) -> None:
        self.tokens += len(output.new_token_ids)
        if output.events:
            self.usage.observe(0, sum(event.type == self._preempted for event in output.events))
        if output.new_logprobs is not None and request.output_kind is self._final_only:
            request.logprobs_processor.logprobs.logprobs += output.new_logprobs.logprobs[:, 0].tolist()
            output.new_logprobs = None

    def _note_step(self, scheduler: Any, *_: Any, **__: Any) -> None:
        self.usage.observe(scheduler.kv_cache_usage if scheduler else 0, 0)
