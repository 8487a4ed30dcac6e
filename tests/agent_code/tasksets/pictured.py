"""A verifiers taskset whose prompts have an image."""

import verifiers.v1 as vf

from tests.vision_families import noise_image
from verl_ext.core.content import chat_block

__all__ = ["Pictured"]


class Look(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        return sum(trace.last_reply.encode()) % 10


class Pictured(vf.Taskset[Look, vf.TasksetConfig]):
    def load(self):
        prompts = [[{"role": "user", "content": list(map(chat_block, ["See", noise_image(seed)]))}] for seed in (0, 1)]
        return [Look(vf.TaskData(prompt=prompt), self.config.task) for prompt in prompts]
