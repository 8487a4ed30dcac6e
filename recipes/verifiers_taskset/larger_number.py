"""A verifiers taskset whose id is `larger-number`. It knows nothing of this trainer."""

import random
import re

import verifiers.v1 as vf

__all__ = ["LargerNumber"]


class Question(vf.TaskData):
    """A prompt, and its answer."""

    answer: str


class Comparison(vf.Task[Question]):
    """Pays 1 if the reply's only number is the answer."""

    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply) == [self.data.answer])


class Settings(vf.TasksetConfig):
    """What may follow the id, as in `verifiers://larger-number?size=100`."""

    size: int = 64


class LargerNumber(vf.Taskset[Comparison, Settings]):
    """Questions about two numbers."""

    def load(self) -> list[Comparison]:
        tasks = []
        for index in range(self.config.size):
            one, other = random.Random(index).sample(range(10, 100), 2)
            prompt = f"Which is larger, {one} or {other}? Reply with that number only."
            tasks.append(Comparison(Question(prompt=prompt, answer=str(max(one, other))), self.config.task))
        return tasks
