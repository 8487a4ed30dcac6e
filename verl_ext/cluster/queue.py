"""TransferQueue's own actors.

`transfer_queue.init` would give them cluster-wide names, so two jobs would share them and the first to finish
would end both. It also starts them one after the other, and reserves a CPU for each.
"""

from transfer_queue.controller import TransferQueueController
from transfer_queue.storage.simple_storage import SimpleStorageUnit

from verl_ext.buffer.store import QueueAddress
from verl_ext.cluster.calls import Remote, together
from verl_ext.cluster.placement import Node, Seat
from verl_ext.config.plan import Plan


class QueueActor(Remote):
    async def probe(self) -> None:
        await self.result(self.handle.get_zmq_server_info.remote())


def spawn_queue(plan: Plan, nodes: list[Node]) -> list[QueueActor]:
    """Return the controller, then the storage units."""
    options = [Seat(node, 1, []).actor_options(plan) for node in nodes]
    actors = [QueueActor("TransferQueue's controller", TransferQueueController.options(**options[0]).remote())]
    for unit in range(plan.storage_units):
        handle = SimpleStorageUnit.options(**options[unit % len(nodes)]).remote({})
        actors.append(QueueActor(f"TransferQueue's storage unit {unit}", handle))
    return actors


async def queue_address(actors: list[QueueActor]) -> QueueAddress:
    controller, *units = await together(actor.result(actor.handle.get_zmq_server_info.remote()) for actor in actors)
    return QueueAddress(controller, {unit.id: unit for unit in units})
