"""The Ray runtime: the workers are Ray actors, and pass episodes to each other through TransferQueue."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from verl_ext.config.settings import ClusterSettings
from verl_ext.core.episode import EpisodeStore
from verl_ext.runtime.base import ReportsProgress, Worker
from verl_ext.runtime.ray.actors import spawn, wait_for_pending_calls
from verl_ext.runtime.ray.object_store import ObjectStoreShards
from verl_ext.runtime.ray.placement import Place, Placement
from verl_ext.runtime.ray.queue import QueueProcess
from verl_ext.runtime.ray.queue_access import queue_keys
from verl_ext.runtime.ray.store import QueueAddress, QueueStore
from verl_ext.system.concurrency import together

if TYPE_CHECKING:
    from verl_ext.learner.worker import LearnerWorker
    from verl_ext.rewards.model_worker import RewardModelWorker
    from verl_ext.rollout.worker import RolloutWorker


class RayRuntime:
    """The `Runtime` that starts each worker as a Ray actor, and keeps episodes in TransferQueue."""

    def __init__(self, settings: ClusterSettings, python: str | None = None) -> None:
        """`python` is the command that starts an actor's process, or None for Ray's default."""
        self._settings = settings
        self._placement = Placement(settings, python)
        self.replica_count = settings.replicas
        self.host = ""
        self.learners: list[Worker[LearnerWorker]] = []
        self.reward_models: list[Worker[RewardModelWorker]] = []
        self.services: list[Worker[ReportsProgress]] = []

    async def start(self) -> None:
        placement = self._placement
        await placement.reserve()
        self.host = placement.nodes[0].address
        for rank, place in enumerate(placement.learner_places()):
            build = partial(_learner, rank, place)
            options = placement.actor_options(place, trains=True)
            self.learners.append(spawn(f"Learner rank {rank}", "LearnerActor", build, options))
        self._queue = [self._start_queue_process(unit) for unit in range(self._settings.storage_units)]
        for index, place in enumerate(placement.reward_places()):
            options = placement.actor_options(place)
            worker = spawn(f"Reward model {index}", "RewardActor", partial(_reward_model, place), options)
            self.reward_models.append(worker)
        self.services += [*self._queue, *self.reward_models]

    def start_rollout_worker(self, index: int) -> "Worker[RolloutWorker]":
        place = self._placement.rollout_places()[index]
        build = partial(_rollout_worker, place)
        return spawn(f"Rollout worker {index}", "RolloutActor", build, self._placement.actor_options(place))

    async def store_opener(self) -> Callable[[], EpisodeStore]:
        addresses = await together(process.call.addresses() for process in self._queue)
        controller, *units = chain.from_iterable(addresses)  # the first process lists the controller first
        return partial(QueueStore, QueueAddress(controller, {unit.id: unit for unit in units}, queue_keys()))

    async def close(self, store: EpisodeStore | None) -> None:
        for worker in [*self.learners, *self.services]:
            worker.kill()
        self._placement.release()
        await wait_for_pending_calls()
        if isinstance(store, QueueStore):
            store.close()

    def _start_queue_process(self, unit: int) -> Worker[QueueProcess]:
        """Start a storage unit of TransferQueue. The units go round the nodes, and the first has the controller."""
        with_controller = unit == 0
        name = f"TransferQueue's {'controller and ' if with_controller else ''}storage unit {unit}"
        build = partial(QueueProcess, with_controller=with_controller, keys=queue_keys())
        nodes = self._placement.nodes
        place = Place(nodes[unit % len(nodes)], threads=1, visible_gpus=[])
        return spawn(name, "QueueActor", build, self._placement.actor_options(place))


# These run in the actors, so that only those import the workers' heavy libraries.


def _learner(rank: int, place: Place) -> "LearnerWorker":
    from verl_ext.learner.worker import LearnerWorker

    return LearnerWorker(rank, place.gpu_index, place.threads, ObjectStoreShards)


def _rollout_worker(place: Place) -> "RolloutWorker":
    from verl_ext.rollout.worker import RolloutWorker

    return RolloutWorker(place.threads)


def _reward_model(place: Place) -> "RewardModelWorker":
    from verl_ext.rewards.model_worker import RewardModelWorker

    return RewardModelWorker(place.threads)
