"""How a task becomes an episode."""

from typing import Protocol

from verl_ext.core.episode import Episode
from verl_ext.core.task import Task


class Policy(Protocol):
    """The model under training, within one episode. It records all that it reads and samples there."""

    episode: Episode
    seed: int
    """This episode's own; all its randomness is to be derived from it."""

    def observe(self, tokens: list[int]) -> None:
        """Append tokens that it attends to and is not trained on."""

    async def sample(self) -> list[int]:
        """Append one turn, and note in the episode how that ended."""


class Environment(Protocol):
    """Plays a task against the policy, and leaves the reward in `policy.episode`.

    class Brevity:
        async def play(self, task, policy):
            policy.observe(task.token_ids)
            policy.episode.reward = Reward(score=-len(await policy.sample()))
    """

    async def play(self, task: Task, policy: Policy) -> None: ...
