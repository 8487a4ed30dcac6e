"""Reserving nodes, and giving each worker its node, GPUs and threads.

An agent on each node holds that node's GPUs, and workers are told which ones to use. Ray's own accounting
cannot express a tensor-parallel engine that shares its GPUs with learner ranks.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from verl_ext.checkpoint.run_folder import writing_to
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.runtime.machine import (
    QUIET_LIBRARIES,
    REUSING_ALLOCATOR,
    core_count,
    gpus_needed,
    kernel_environment,
    local_threads,
)
from verl_ext.runtime.ray.actors import answer
from verl_ext.runtime.ray.session import joins_cluster

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    gpus: list[str]
    cores: int


@dataclass(frozen=True)
class Seat:
    node: Node
    threads: int
    visible_gpus: list[str]
    gpu_index: int = 0

    def actor_options(self, plan: Plan, learner: bool = False) -> dict[str, Any]:
        contended = plan.config.trainer.max_staleness > 0 or self.threads < self.node.cores
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(self.visible_gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "OMP_NUM_THREADS": str(self.threads),
            "GOMP_SPINCOUNT": "1000" if contended else "30000",  # spinning threads would starve the other side
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            **kernel_environment(plan.deterministic, learner),
            **(REUSING_ALLOCATOR if plan.device == "cpu" else {}),
            **QUIET_LIBRARIES,
        }
        strategy = NodeAffinitySchedulingStrategy(self.node.id, soft=False)
        return {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": {"env_vars": variables}}


def _this_node(gpus: list[str], cores: int) -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpus, cores)


class NodeAgent:
    def describe(self) -> Node:
        return _this_node(ray.get_runtime_context().get_accelerator_ids().get("GPU", []), core_count())

    def sees(self, path: Path, patience_s: float) -> bool:
        deadline = time.monotonic() + patience_s  # a network file system may lag
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        return path.exists()


def cluster_gpus_per_node() -> int:
    return int(max((node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]), default=0))


class Placement:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.agents: list[Any] = []
        self._group: Any = None

    async def reserve(self, plan: Plan) -> None:
        needed = gpus_needed(plan)
        if needed == [0] and not joins_cluster(plan.config):
            self.nodes = [_this_node([], local_threads())]
            return
        bundles: list[dict[str, float]] = [{"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1} for gpus in needed]
        self._group = placement_group(bundles, "PACK" if any(needed) else "STRICT_SPREAD")
        ready, patience = asyncio.ensure_future(answer(self._group.ready())), plan.config.trainer.resource_timeout_s
        if not (await asyncio.wait([ready], timeout=min(patience, 10)))[0]:
            logger.info("Waiting up to %g s for the cluster. %s", patience, _needed_and_available(needed))
            if not (await asyncio.wait([ready], timeout=max(patience - 10, 0)))[0]:
                ready.cancel()
                raise UserError(
                    f"The cluster cannot hold the run. {_needed_and_available(needed)} Lower trainer.nnodes or "
                    "trainer.n_gpus_per_node, add nodes, or raise trainer.resource_timeout_s."
                )
        for index, gpus in enumerate(needed):
            strategy = PlacementGroupSchedulingStrategy(self._group, index)
            self.agents.append(
                ray.remote(NodeAgent).options(num_cpus=1, num_gpus=gpus, scheduling_strategy=strategy).remote()
            )
        self.nodes = await asyncio.gather(*(answer(agent.describe.remote()) for agent in self.agents))
        await self._check_shared(plan)
        for role, seats in (("Learners", self.learner_seats(plan)), ("Rollout workers", self.rollout_seats(plan))):
            names = dict.fromkeys(f"{seat.node.id[:8]} ({seat.node.address})" for seat in seats)
            logger.info("%s run on node %s.", role, ", ".join(names))

    def learner_seats(self, plan: Plan) -> list[Seat]:
        nodes = self.nodes[: plan.config.trainer.nnodes]
        each = -(-plan.num_learners // len(nodes))
        homes = [nodes[rank // each] for rank in range(plan.num_learners)]
        return [Seat(node, max(node.cores // each, 1), node.gpus, rank % each) for rank, node in enumerate(homes)]

    def rollout_seats(self, plan: Plan) -> list[Seat]:
        nodes = self.nodes[plan.config.trainer.nnodes :] or self.nodes
        width, seats = plan.config.rollout.tensor_model_parallel_size, []
        load = Counter(replica % len(nodes) for replica in range(plan.num_rollout_workers))
        for replica in range(plan.num_rollout_workers):
            turn, index = divmod(replica, len(nodes))
            node = nodes[index]
            seats.append(Seat(node, max(node.cores // load[index], 1), node.gpus[turn * width : (turn + 1) * width]))
        return seats

    def release(self) -> None:
        for agent in self.agents:
            ray.kill(agent)
        if self._group:
            remove_placement_group(self._group)

    async def _check_shared(self, plan: Plan) -> None:
        marker = plan.run_dir / f".visible-{secrets.token_hex(8)}"
        with writing_to(plan.run_dir):
            marker.touch()
        try:
            seen = await asyncio.gather(*(answer(agent.sees.remote(marker, 10)) for agent in self.agents))
        finally:
            marker.unlink()
        if blind := [node.address for node, sees in zip(self.nodes, seen, strict=True) if not sees]:
            raise UserError(
                f"The run folder {plan.run_dir} cannot be seen from the node(s) {', '.join(blind)}. "
                "Set trainer.default_local_dir to a folder on a file system that every node shares."
            )


def _needed_and_available(needed: list[int]) -> str:
    nodes, free = sum(node["Alive"] for node in ray.nodes()), ray.available_resources()
    return (
        f"Needed: {len(needed)} node(s), each with a free CPU, and {sum(needed)} GPU(s). "
        f"Available: {nodes} node(s), with {free.get('CPU', 0):g} free CPU(s) and {free.get('GPU', 0):g} free GPU(s)."
    )
