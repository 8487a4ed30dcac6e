"""A peer's greedy accuracy on held-out rows, measured with the engine that validates our own runs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.workloads import MODEL, read_rows, token_ids

_BATCH = 64
IsRight = Callable[[str, str, bool], float]
"""Scores an answer, given the truth and whether the answer was cut off."""


class HeldOut:
    """Measures a model's accuracy. Its engine loads at the first measurement, while the peer's clock is stopped."""

    def __init__(self, source: str, tokens: int, is_right: IsRight) -> None:
        self._source, self._tokens, self._is_right = source, tokens, is_right

    @functools.cached_property
    def _parts(self) -> tuple[Any, Any]:
        from benchmarks.plans import model_plan
        from verl_ext.data.tokenizer import load_tokenizer
        from verl_ext.engines.torch.model import TorchModel

        plan = model_plan(MODEL)
        return TorchModel(plan.engine), load_tokenizer(plan.model)

    @torch.no_grad()
    def accuracy(self, model: Any, give_up_below: float = 0) -> float:
        """Return the model's accuracy, or the accuracy so far once `give_up_below` is out of reach."""
        from verl_ext.engines.base import Request, Sampling

        (engine, tokenizer), rows = self._parts, read_rows(self._source)
        engine.load_weights([{name: parameter.detach() for name, parameter in model.named_parameters()}])
        sampling, right = Sampling(max_tokens=self._tokens, temperature=0, stop_ids=(tokenizer.eos_token_id,)), []
        while len(right) < len(rows) and right.count(False) <= (1 - give_up_below) * len(rows):
            for index in range(len(rows))[len(right) : len(right) + _BATCH]:
                prompt = rows[index]["prompt"]
                prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else token_ids(tokenizer, prompt)
                engine.batcher.add(Request(id=str(index), prompt=prompt, sampling=sampling, seed=0))
            while engine.batcher.busy:
                for index, answer in engine.batcher.step().items():
                    text = tokenizer.decode(answer.tokens, skip_special_tokens=True)
                    truth = rows[int(index)]["reward_model"]["ground_truth"]
                    right.append(self._is_right(text, truth, answer.finish_reason == "length"))
        return sum(right) / len(right)
