"""The interface of a runtime, which decides where a run's workers live: in Ray actors, or in this process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from verl_ext.core.episode import EpisodeStore

if TYPE_CHECKING:  # under Ray, the driver must not import the workers' heavy libraries
    from verl_ext.learner.worker import LearnerWorker
    from verl_ext.rewards.model_worker import RewardModelWorker
    from verl_ext.rollout.worker import RolloutWorker

Role = TypeVar("Role", covariant=True)
"""The class of a worker, such as `LearnerWorker`."""


class ReportsProgress(Protocol):
    """A worker that the driver can check for a stall."""

    async def progress(self) -> int | None:
        """Return a count that rises while the worker works, or None while it is idle."""


class ReportsActivity(Protocol):
    """A worker that can tell whether its processes are busy, for phases in which it has no progress to count."""

    async def is_active(self) -> bool:
        """Return whether the worker's processes have computed, read or written since the last call."""


@dataclass(frozen=True, eq=False)
class Worker(Generic[Role]):
    """A handle on a worker, wherever it runs: `await worker.call.update(...)`.

    A worker is "lost" once it has died or stalled. A call to a dead worker raises `WorkerLost`.
    """

    name: str
    call: Role
    kill: Callable[[], None] = lambda: None


class Runtime(Protocol):
    """Starts the workers and the episode store. Which runtime is used never changes the results of a run.

    Example:
        await runtime.start()
        worker = runtime.start_rollout_worker(0)
        await worker.call.connect(await runtime.store_opener())
    """

    learners: "list[Worker[LearnerWorker]]"
    reward_models: "list[Worker[RewardModelWorker]]"
    """The reward models that have a resource pool of their own."""
    services: list[Worker[ReportsProgress]]
    """Other processes that the run depends on, such as TransferQueue's."""
    replica_count: int
    host: str
    """The address of the learners' rendezvous."""

    async def start(self) -> None: ...

    def start_rollout_worker(self, index: int) -> "Worker[RolloutWorker]":
        """Start the rollout worker with this index. Calling it again replaces a worker that was lost."""

    async def store_opener(self) -> Callable[[], EpisodeStore]:
        """Return a function that any of the run's processes can call to connect to the store."""

    async def close(self, store: EpisodeStore | None) -> None:
        """Stop the learners and the services. `store` is the driver's connection to the store."""
