"""A peer's greedy accuracy on the addition task's held-out sums, by the engine and scorer that validate our runs."""

import functools
from typing import Any

import torch

from benchmarks.workloads import MODEL, WORKLOADS, read_rows, token_ids
from verl_ext.rewards.builtin import addition

_AT_ONCE = 64


class HeldOut:
    """It loads at the first measurement, when the peer's clock stands still."""

    @functools.cached_property
    def _parts(self) -> tuple[Any, Any]:
        from benchmarks.plans import model_plan
        from verl_ext.data.tokenizer import load_tokenizer
        from verl_ext.engines.torch.model import TorchModel

        plan = model_plan(MODEL)
        return TorchModel(plan.engine), load_tokenizer(plan.model)

    @torch.no_grad()
    def accuracy(self, model: Any, give_up_below: float) -> float:
        """Once `give_up_below` is out of reach, return the accuracy so far."""
        from verl_ext.engines.base import Request, Sampling

        (engine, tokenizer), rows = self._parts, read_rows("builtin://addition/validation")
        engine.load_weights([{name: parameter.detach() for name, parameter in model.named_parameters()}])
        limit = WORKLOADS["short"].response_limit
        sampling, right = Sampling(max_tokens=limit, temperature=0, stop_ids=(tokenizer.eos_token_id,)), []
        while len(right) < len(rows) and right.count(False) <= (1 - give_up_below) * len(rows):
            for index in range(len(rows))[len(right) : len(right) + _AT_ONCE]:
                prompt = token_ids(tokenizer, rows[index]["prompt"])
                engine.batcher.add(Request(id=str(index), prompt=prompt, sampling=sampling, seed=0))
            while engine.batcher.busy:
                for index, answer in engine.batcher.step().items():
                    text = tokenizer.decode(answer.tokens, skip_special_tokens=True)
                    truth = rows[int(index)]["reward_model"]["ground_truth"]
                    right.append(addition(text, truth, answer.finish_reason == "length")["acc"])
        return sum(right) / len(right)
