"""How a task becomes an episode."""

from typing import Protocol

from verl_ext.core.episode import Episode, Turn
from verl_ext.core.task import Task


class Policy(Protocol):
    """The model under training, within one episode."""

    episode: Episode
    seed: int
    """This episode's own; all its randomness is to be derived from it, but for the problem that it faces."""
    setup_seed: int
    """For that problem. Its siblings have the same, so that their rewards can be compared."""

    async def sample(self, turn: Turn, goes_on: bool = False) -> None:
        """Fill in the turn's answer, and how that ended. `goes_on` says that another turn may follow it."""


class Environment(Protocol):
    """Plays a task against the policy, and leaves the turns and the reward in `policy.episode`.

    class Brevity:
        async def play(self, task, policy):
            await policy.sample(turn := Turn(task.model_input, policy.seed))
            policy.episode.add(turn)
            policy.episode.reward = Reward(score=-len(turn.answer.tokens))
    """

    async def play(self, task: Task, policy: Policy) -> None: ...
