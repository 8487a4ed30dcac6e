"""The interfaces by which a task becomes an episode."""

from typing import Protocol

from verl_ext.core.episode import Episode, Turn
from verl_ext.core.task import Task


class Policy(Protocol):
    """The model in training, as one episode sees it."""

    episode: Episode
    seed: int
    """The seed from which all of this episode's randomness is derived, except for the set-up of its problem."""
    setup_seed: int
    """The seed of that set-up. Siblings share it, so that their rewards can be compared."""

    async def sample(self, turn: Turn, may_continue: bool = False) -> None:
        """Fill in the turn's answer and finish reason. `may_continue` says that another turn may follow this one."""


class Environment(Protocol):
    """Runs one episode of a task with the policy, and leaves the turns and the reward in `policy.episode`.

    class Brevity:
        async def play(self, task, policy):
            await policy.sample(turn := Turn(task.model_input, policy.seed))
            policy.episode.add(turn)
            policy.episode.reward = Reward(score=-len(turn.answer.tokens))
    """

    async def play(self, task: Task, policy: Policy) -> None: ...
