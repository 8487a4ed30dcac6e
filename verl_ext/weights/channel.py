"""The driver's side of weight transfer: which versions exist, and how one gets to an engine.

Version N is the weights after step N.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from verl_ext.system.concurrency import together
from verl_ext.weights.broadcast import Layout, Transmission
from verl_ext.weights.pair_groups import Rendezvous
from verl_ext.weights.shards import WeightShards


@dataclass(frozen=True)
class BroadcastEndpoint:
    """What a learner rank tells the driver about its end of a broadcast."""

    device: str | None
    """The UUID of the rank's GPU, or None on a CPU."""
    port: int | None
    """The port of the rendezvous store. Only rank 0 has one."""
    layout: Layout


class Publisher(Protocol):
    """What the channel needs of a learner rank."""

    async def publish(self, version: int, checkpoint: Path | None) -> WeightShards | None: ...
    async def withdraw(self, oldest_needed: int) -> None: ...
    async def broadcast_endpoint(self) -> BroadcastEndpoint: ...
    async def broadcast(self, version: int, peers: list[Rendezvous]) -> None: ...


class Receiver(Protocol):
    """What the channel needs of a rollout worker."""

    async def load_weights(self, version: int, source: list[WeightShards] | Transmission) -> None: ...
    async def device(self) -> str | None: ...


class WeightChannel:
    """Tracks the versions that the learner ranks have published, and has engines load them.

    In this base class, an engine is given the address of each rank's shards and fetches them itself.

    Example:
        await channel.publish(3)
        await channel.withdraw(oldest_needed=2)
        await channel.deliver(3, rollout_worker)
    """

    needs_learners = False
    """Whether the learners take part in a delivery, which must then wait for a running update to end."""

    def __init__(self, ranks: Sequence[Publisher]) -> None:
        self._ranks = ranks
        self._shards: dict[int, list[WeightShards]] = {}

    @property
    def versions(self) -> list[int]:
        return sorted(self._shards)

    async def publish(self, version: int, checkpoint: Path | None = None) -> None:
        """Publish the learners' current weights as `version`, or the copy of that version that `checkpoint` holds."""
        by_rank = await together(rank.publish(version, checkpoint) for rank in self._ranks)
        self._shards[version] = [shards for shards in by_rank if shards]

    async def withdraw(self, oldest_needed: int) -> None:
        """Free every version before `oldest_needed`."""
        if any(version < oldest_needed for version in self._shards):
            self._shards = {version: shards for version, shards in self._shards.items() if version >= oldest_needed}
            await together(rank.withdraw(oldest_needed) for rank in self._ranks)

    async def deliver(self, version: int, receiver: Receiver) -> None:
        """Have `receiver` load `version`."""
        if version in self._shards:  # a version is withdrawn only when no episode needs it any more
            await receiver.load_weights(version, self._shards[version])


_Loads = dict[Receiver, asyncio.Task[None]]
"""For each receiver, the task that ends when it has loaded a version, or has failed to."""


class BroadcastChannel(WeightChannel):
    """A channel in which the ranks send each version, once for all the engines that are waiting for it.

    Sending is a collective, and two collectives at once could deadlock the GPUs. So it holds `collective_lock`, which
    the learners' updates hold too.
    """

    needs_learners = True

    def __init__(self, ranks: Sequence[Publisher], host: str, collective_lock: asyncio.Lock, timeout_s: float) -> None:
        super().__init__(ranks)
        self._host, self._collective_lock, self._timeout_s = host, collective_lock, timeout_s
        self._endpoints: list[BroadcastEndpoint] = []
        self._assignments: dict[Receiver, tuple[int, Rendezvous]] = {}
        """For each receiver, the number of the rank that serves it, and where the two meet."""
        self._waiting: dict[int, tuple[list[Receiver], asyncio.Task[_Loads]]] = {}
        """For each version whose broadcast has not begun, the receivers that want it and the task that will send it."""

    async def withdraw(self, oldest_needed: int) -> None:
        async with self._collective_lock:
            await super().withdraw(oldest_needed)

    async def deliver(self, version: int, receiver: Receiver) -> None:
        if version not in self._waiting:
            self._waiting[version] = [], asyncio.create_task(self._send(version))
        receivers, sending = self._waiting[version]
        receivers.append(receiver)
        loads = await asyncio.shield(sending)  # one receiver's cancellation must not stop the others' broadcast
        if receiver in loads:
            await loads[receiver]

    async def _send(self, version: int) -> _Loads:
        """Broadcast to all receivers that wait for `version`. Return a task for each, so that each fails separately."""
        async with self._collective_lock:
            self._endpoints = self._endpoints or await together(rank.broadcast_endpoint() for rank in self._ranks)
            receivers, _ = self._waiting.pop(version)
            if version not in self._shards:
                return {}
            # This asks each receiver for its device, which finds a dead one before a rank starts to wait for it.
            lookups = {receiver: asyncio.create_task(self._assign_rank(receiver)) for receiver in receivers}
            await asyncio.wait(lookups.values())
            assigned = {
                receiver: self._assignments[receiver] for receiver in receivers if not lookups[receiver].exception()
            }
            loads = {
                receiver: asyncio.create_task(self._receive(version, receiver, peer))
                for receiver, (_, peer) in assigned.items()
            }
            await together(
                rank.broadcast(version, [peer for sender, peer in assigned.values() if sender == number])
                for number, rank in enumerate(self._ranks)
            )
            return lookups | loads  # a dead receiver keeps its failed lookup, which raises in `deliver`

    async def _receive(self, version: int, receiver: Receiver, rendezvous: Rendezvous) -> None:
        await receiver.load_weights(version, Transmission(rendezvous, self._endpoints[0].layout))

    async def _assign_rank(self, receiver: Receiver) -> None:
        """Choose the rank that serves a new receiver: the one on the same GPU if there is one, else round-robin."""
        device = await receiver.device()
        if receiver in self._assignments:
            return
        rank_devices = [endpoint.device for endpoint in self._endpoints]
        shares_device = device is not None and device in rank_devices
        pair_number = len(self._assignments)
        rank = rank_devices.index(device) if shares_device else pair_number % len(rank_devices)
        port = self._endpoints[0].port or 0
        rendezvous = Rendezvous(f"pair {pair_number}", self._host, port, shares_device, self._timeout_s)
        self._assignments[receiver] = rank, rendezvous
