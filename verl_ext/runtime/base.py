"""Where a run's roles live."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from verl_ext.core.episode import EpisodeStore

if TYPE_CHECKING:  # under Ray, the driver never imports what the roles compute with
    from verl_ext.learner.worker import LearnerWorker
    from verl_ext.rewards.model_worker import RewardModelWorker
    from verl_ext.rollout.worker import RolloutWorker

Role = TypeVar("Role", covariant=True)


class Watched(Protocol):
    async def progress(self) -> int | None:
        """A count that rises while it works; None while it is idle."""


class Active(Protocol):
    async def is_active(self) -> bool:
        """Whether its processes have computed, read or written since the last call."""


@dataclass(frozen=True, eq=False)
class Worker(Generic[Role]):
    """A role, wherever it runs: `await worker.call.update(...)`. If it is gone, a call raises `WorkerLost`."""

    name: str
    call: Role
    kill: Callable[[], None] = lambda: None


class Runtime(Protocol):
    """Starts the roles somewhere, and the store through which they pass episodes. It cannot reach a result.

    await runtime.start()
    worker = runtime.start_rollout_worker(0)
    await worker.call.connect(await runtime.store_opener())
    """

    learners: "list[Worker[LearnerWorker]]"
    reward_models: "list[Worker[RewardModelWorker]]"
    """Those in a pool of their own."""
    services: list[Worker[Watched]]
    """Whatever else the run cannot go on without."""
    replica_count: int
    host: str
    """At which the learners meet."""

    async def start(self) -> None: ...

    def start_rollout_worker(self, index: int) -> "Worker[RolloutWorker]":
        """It may be called again, to replace one."""

    async def store_opener(self) -> Callable[[], EpisodeStore]:
        """What any of the run's processes can call to reach the store."""

    async def close(self, store: EpisodeStore | None) -> None:
        """End the learners and services. `store` is the driver's."""
