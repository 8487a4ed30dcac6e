"""The versions of the weights that exist, and how one gets to an engine. Version N is the weights after step N."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from verl_ext.system.concurrency import together
from verl_ext.weights.broadcast import Layout, Transmission
from verl_ext.weights.links import Route
from verl_ext.weights.parcels import Parcel


@dataclass(frozen=True)
class Station:
    """What a learner rank tells the driver of its end of a broadcast."""

    device: str | None
    port: int | None
    """Rank 0's, at which the links' ends meet."""
    layout: Layout


class Publisher(Protocol):
    async def publish(self, version: int, checkpoint: Path | None) -> Parcel | None: ...
    async def withdraw(self, oldest_needed: int) -> None: ...
    async def station(self) -> Station: ...
    async def broadcast(self, version: int, routes: list[Route]) -> None: ...


class Receiver(Protocol):
    async def load_weights(self, version: int, source: list[Parcel] | Transmission) -> None: ...
    async def device(self) -> str | None: ...


class WeightChannel:
    """The driver's record of what the learner ranks offer. An engine fetches a version's parcels by itself.

    await channel.publish(3)
    await channel.withdraw(oldest_needed=2)
    await channel.deliver(3, rollout_worker)
    """

    needs_learners = False
    """Whether a delivery must wait for an update to end."""

    def __init__(self, ranks: Sequence[Publisher]) -> None:
        self._ranks = ranks
        self._parcels: dict[int, list[Parcel]] = {}

    @property
    def versions(self) -> list[int]:
        return sorted(self._parcels)

    async def publish(self, version: int, checkpoint: Path | None = None) -> None:
        """Offer the learners' live weights under this number, or those that a checkpoint has under it."""
        parcels = await together(rank.publish(version, checkpoint) for rank in self._ranks)
        self._parcels[version] = [parcel for parcel in parcels if parcel]

    async def withdraw(self, oldest_needed: int) -> None:
        if any(version < oldest_needed for version in self._parcels):
            self._parcels = {version: own for version, own in self._parcels.items() if version >= oldest_needed}
            await together(rank.withdraw(oldest_needed) for rank in self._ranks)

    async def deliver(self, version: int, receiver: Receiver) -> None:
        if version in self._parcels:  # else all that it was to generate has been trained on
            await receiver.load_weights(version, self._parcels[version])


class BroadcastChannel(WeightChannel):
    """The ranks send a version, once for all the engines that ask for it at one time.

    Sending is a collective, so it takes its `turn` with the updates: two at once could deadlock the GPUs.
    """

    needs_learners = True

    def __init__(self, ranks: Sequence[Publisher], host: str, turn: asyncio.Lock, timeout_s: float) -> None:
        super().__init__(ranks)
        self._host, self._turn, self._timeout_s = host, turn, timeout_s
        self._stations: list[Station] = []
        self._routes: dict[Receiver, tuple[int, Route]] = {}
        self._asking: dict[int, tuple[list[Receiver], asyncio.Task[dict[Receiver, asyncio.Task[None]]]]] = {}

    async def withdraw(self, oldest_needed: int) -> None:
        async with self._turn:
            await super().withdraw(oldest_needed)

    async def deliver(self, version: int, receiver: Receiver) -> None:
        if version not in self._asking:
            self._asking[version] = [], asyncio.create_task(self._send(version))
        receivers, sending = self._asking[version]
        receivers.append(receiver)
        if loading := (await asyncio.shield(sending)).get(receiver):
            await loading

    async def _send(self, version: int) -> dict[Receiver, asyncio.Task[None]]:
        """Return each receiver's load, so that one's failure is its own."""
        async with self._turn:
            self._stations = self._stations or await together(rank.station() for rank in self._ranks)
            receivers, _ = self._asking.pop(version)
            if version not in self._parcels:
                return {}
            # One that has died is found here, before a rank waits for it.
            answers = {receiver: asyncio.create_task(self._find_route(receiver)) for receiver in receivers}
            await asyncio.wait(answers.values())
            routes = {own: self._routes[own] for own in receivers if not answers[own].exception()}
            loads = {own: asyncio.create_task(self._load(version, own, route)) for own, (_, route) in routes.items()}
            await together(
                rank.broadcast(version, [route for sender, route in routes.values() if sender == number])
                for number, rank in enumerate(self._ranks)
            )
            return answers | loads

    async def _load(self, version: int, receiver: Receiver, route: Route) -> None:
        await receiver.load_weights(version, Transmission(route, self._stations[0].layout))

    async def _find_route(self, receiver: Receiver) -> None:
        """From the rank on the engine's own GPU, if there is one. Otherwise from each rank in turn."""
        device, devices = await receiver.device(), [station.device for station in self._stations]
        if receiver not in self._routes:
            number, shares = len(self._routes), device is not None and device in devices
            route = Route(f"link {number}", self._host, self._stations[0].port or 0, shares, self._timeout_s)
            self._routes[receiver] = devices.index(device) if shares else number % len(devices), route
