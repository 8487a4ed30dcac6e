"""TransferQueue's processes, as the driver sees them.

`transfer_queue.init` would give them cluster-wide names, so two jobs would share them and the first to finish
would end both. It also starts them one after the other, and reserves a CPU for each.
"""

from verl_ext.config.plan import Plan
from verl_ext.runtime.ray.actors import Remote, together
from verl_ext.runtime.ray.placement import Node, Seat
from verl_ext.runtime.ray.store import QueueAddress


def spawn_queue(plan: Plan, nodes: list[Node]) -> list[Remote]:
    return [
        Remote.spawn(
            f"TransferQueue's {'' if unit else 'controller and '}storage unit {unit}",
            "verl_ext.runtime.ray.queue_actor",
            "QueueActor",
            Seat(nodes[unit % len(nodes)], 1, []).actor_options(plan),
            unit == 0,
        )
        for unit in range(plan.storage_units)
    ]


async def queue_address(actors: list[Remote]) -> QueueAddress:
    controller, *units = (part for own in await together(actor.call("addresses") for actor in actors) for part in own)
    return QueueAddress(controller, {unit.id: unit for unit in units})
