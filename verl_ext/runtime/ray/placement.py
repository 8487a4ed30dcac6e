"""Reserving nodes, and giving each worker its node, GPUs and threads.

A `NodeAgent` on each node holds that node's GPUs, and workers are told which ones to use. Ray's own accounting
cannot express a tensor-parallel engine that shares its GPUs with learner ranks.
"""

import asyncio
import logging
import math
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
from verl_ext.config.settings import ClusterSettings
from verl_ext.core.errors import UserError
from verl_ext.runtime.ray.actors import await_ray_call
from verl_ext.runtime.ray.preloading import worker_variables
from verl_ext.system.machine import core_count, local_threads

logger = logging.getLogger(__name__)
_QUIET_WAIT_S = 10
"""How long to wait for the cluster before telling the user so."""


@dataclass(frozen=True)
class Node:
    """A node of the cluster, with the GPUs and cores that the run has on it."""

    id: str
    address: str
    gpus: list[str]
    cores: int


@dataclass(frozen=True)
class Place:
    """The part of a node that one worker gets. `gpu_index` says which of the visible GPUs a learner uses."""

    node: Node
    threads: int
    visible_gpus: list[str]
    gpu_index: int = 0


def _this_node(gpus: list[str], cores: int) -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), gpus, cores)


class NodeAgent:
    """An actor that holds a node's GPUs for the run, and reports on the node."""

    def describe(self) -> Node:
        return _this_node(ray.get_runtime_context().get_accelerator_ids().get("GPU", []), core_count())

    def sees(self, path: Path, timeout_s: float) -> bool:
        """Return whether the path exists on this node. It waits, because a network file system may lag."""
        deadline = time.monotonic() + timeout_s
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        return path.exists()


class Placement:
    """Reserves the run's nodes, and decides where each learner, rollout worker and reward model runs.

    `nodes` lists those of the learners first, then any of the rollout pool, then any of the reward model's pool.
    """

    def __init__(self, settings: ClusterSettings, python: str | None = None) -> None:
        self._settings = settings
        self._python = python
        self.nodes: list[Node] = []
        self.agents: list[Any] = []
        self._group: Any = None

    async def reserve(self) -> None:
        """Wait until the cluster has granted the nodes and GPUs, and check that each node sees the run folder."""
        needed = self._settings.gpus_by_node
        if needed == [0] and not self._settings.joins:  # a private Ray with one node and no GPU: nothing to reserve
            self.nodes = [_this_node([], local_threads())]
            return
        bundles: list[dict[str, float]] = [{"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1} for gpus in needed]
        self._group = placement_group(bundles, "PACK" if any(needed) else "STRICT_SPREAD")
        await self._wait_until_granted(needed)
        for index, gpus in enumerate(needed):
            strategy = PlacementGroupSchedulingStrategy(self._group, index)
            self.agents.append(
                ray.remote(NodeAgent).options(num_cpus=1, num_gpus=gpus, scheduling_strategy=strategy).remote()
            )
        self.nodes = await asyncio.gather(*(await_ray_call(agent.describe.remote()) for agent in self.agents))
        await self._check_run_folder_is_shared()
        roles = {"Learners": self.learner_places(), "Rollout workers": self.rollout_places()}
        if self._settings.reward_nodes:
            roles["Reward models"] = self.reward_places()
        for role, places in roles.items():
            if names := dict.fromkeys(f"{place.node.id[:8]} ({place.node.address})" for place in places):
                logger.info("%s run on node %s.", role, ", ".join(names))

    def learner_places(self) -> list[Place]:
        """Return a place for each rank. Neighbouring ranks share a node."""
        nodes = self.nodes[: self._settings.learner_nodes]
        per_node = math.ceil(self._settings.learners / len(nodes))
        rank_nodes = [nodes[rank // per_node] for rank in range(self._settings.learners)]
        return [
            Place(node, max(node.cores // per_node, 1), node.gpus, gpu_index=rank % per_node)
            for rank, node in enumerate(rank_nodes)
        ]

    def rollout_places(self) -> list[Place]:
        """Return a place for each replica, going round the rollout pool's nodes, or else those of the learners."""
        policy_nodes = self.nodes[: len(self.nodes) - self._settings.reward_nodes]
        rollout_pool = policy_nodes[self._settings.learner_nodes :]
        nodes = rollout_pool or policy_nodes
        replica_gpus = self._settings.gpus_per_replica
        places = []
        replicas_on_node = Counter(replica % len(nodes) for replica in range(self._settings.replicas))
        for replica in range(self._settings.replicas):
            slot, index = divmod(replica, len(nodes))
            node = nodes[index]
            gpus = node.gpus[slot * replica_gpus : (slot + 1) * replica_gpus]
            places.append(Place(node, max(node.cores // replicas_on_node[index], 1), gpus))
        return places

    def reward_places(self) -> list[Place]:
        """Return a place for each GPU of the reward model's pool, or one for each node if it has no GPUs."""
        nodes = self.nodes[len(self.nodes) - self._settings.reward_nodes :]
        places = []
        for node in nodes:
            if node.gpus:
                places += [Place(node, max(node.cores // len(node.gpus), 1), [gpu]) for gpu in node.gpus]
            else:
                places.append(Place(node, max(node.cores, 1), visible_gpus=[]))
        return places

    def actor_options(self, place: Place, trains: bool = False) -> dict[str, Any]:
        """Return the options that make Ray start an actor in that place. `trains` is true for a learner."""
        settings = self._settings
        contended = settings.overlaps or place.threads < place.node.cores
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(place.visible_gpus),
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            **worker_variables(settings, place.threads, trains, contended),
        }
        strategy = NodeAffinitySchedulingStrategy(place.node.id, soft=False)
        environment = {"env_vars": variables} | ({"py_executable": self._python} if self._python else {})
        return {"num_cpus": 0, "scheduling_strategy": strategy, "runtime_env": environment}

    def release(self) -> None:
        for agent in self.agents:
            ray.kill(agent)
        if self._group:
            remove_placement_group(self._group)

    async def _wait_until_granted(self, needed: list[int]) -> None:
        """Wait for the placement group. `needed` is the number of GPUs on each of its nodes."""
        ready = asyncio.ensure_future(await_ray_call(self._group.ready()))
        timeout_s = self._settings.timeout_s
        granted, _ = await asyncio.wait([ready], timeout=min(timeout_s, _QUIET_WAIT_S))
        if granted:
            return
        logger.info("Waiting up to %g s for the cluster. %s", timeout_s, _needed_and_available(needed))
        granted, _ = await asyncio.wait([ready], timeout=max(timeout_s - _QUIET_WAIT_S, 0))
        if not granted:
            ready.cancel()
            raise UserError(
                f"The cluster cannot hold the run. {_needed_and_available(needed)} Lower trainer.nnodes or "
                "trainer.n_gpus_per_node, add nodes, or raise trainer.resource_timeout_s."
            )

    async def _check_run_folder_is_shared(self) -> None:
        marker = self._settings.run_dir / f".visible-{secrets.token_hex(8)}"
        with writing_to(self._settings.run_dir):
            marker.touch()
        try:
            calls = (await_ray_call(agent.sees.remote(marker, timeout_s=10)) for agent in self.agents)
            seen = await asyncio.gather(*calls)
        finally:
            marker.unlink()
        if without_folder := [node.address for node, sees in zip(self.nodes, seen, strict=True) if not sees]:
            raise UserError(
                f"The run folder {self._settings.run_dir} cannot be seen from the node(s) {', '.join(without_folder)}. "
                "Set trainer.default_local_dir to a folder on a file system that every node shares."
            )


def _needed_and_available(needed: list[int]) -> str:
    nodes = sum(1 for node in ray.nodes() if node["Alive"])
    free = ray.available_resources()
    return (
        f"Needed: {len(needed)} node(s), each with a free CPU, and {sum(needed)} GPU(s). "
        f"Available: {nodes} node(s), with {free.get('CPU', 0):g} free CPU(s) and {free.get('GPU', 0):g} free GPU(s)."
    )
