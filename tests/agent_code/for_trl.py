"""An environment and rewards as they are written for TRL's GRPOTrainer."""

import threading
from collections import Counter


class Tally:
    def __init__(self):
        self._lock = threading.Lock()

    def reset(self, **kwargs):
        self.seen, self._total = Counter(), 0
        return [{"type": "text", "text": " go"}]

    def count(self, by: int) -> list:
        """Add to the total."""
        self.seen[by] += 1
        self._total += by
        return [{"type": "text", "text": "now "}, {"type": "text", "text": str(self._total)}]

    @property
    def reward(self):
        with self._lock:
            return self._total


def total(environments, **kwargs):
    assert all(isinstance(env, Tally) and env._total == sum(env.seen.elements()) for env in environments)
    return [env.reward for env in environments]


def progress(completions, trainer_state, log_metric, log_extra, **kwargs):
    log_extra("results", [[turn["content"] for turn in turns if turn["role"] == "tool"] for turns in completions])
    log_metric("done", trainer_state.global_step / trainer_state.max_steps)
    log_metric("acc", 1)
    log_metric("acc", 2)
    return [0.0 for _ in kwargs["environments"]]


class Doubler:
    def reset(self, **row):
        assert "environment" not in row
        self.reward = 0

    def count(self, by: int) -> str:
        """Double a number."""
        self.reward = -by
        return f"twice {2 * by}"

    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b


class Toolless:
    reward = 0.5

    def reset(self, **row):
        return " no tools"


def own_reward(environments, environment, **kwargs):
    assert [type(env).__name__.lower() for env in environments] == environment
    return [env.reward for env in environments]


ENVIRONMENTS = {"tally": Tally, "doubler": Doubler, "toolless": lambda: Toolless()}
