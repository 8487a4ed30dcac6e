"""The versions of the weights that exist, and how one gets to an engine. Version N is the weights after step N."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from verl_ext.system.concurrency import together
from verl_ext.weights.parcels import Parcel


class Publisher(Protocol):
    async def publish(self, version: int, checkpoint: Path | None) -> Parcel | None: ...
    async def withdraw(self, oldest_needed: int) -> None: ...


class Receiver(Protocol):
    async def load_weights(self, version: int, parcels: list[Parcel]) -> None: ...


class WeightChannel:
    """The driver's record of what the learner ranks offer.

    await channel.publish(3)
    await channel.withdraw(oldest_needed=2)
    await channel.deliver(3, rollout_worker)
    """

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
        await receiver.load_weights(version, self._parcels[version])
