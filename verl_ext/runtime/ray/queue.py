"""A process of TransferQueue: one storage unit and, in the first, the controller.

Both serve their sockets from threads of their own. Separate processes would each load torch, which takes 300 MB.
`transfer_queue.init` would also give them cluster-wide names, so that two jobs would share them and the first to
finish would end both. And it would reserve a CPU for each.
"""

from typing import Any

from transfer_queue.controller import TransferQueueController
from transfer_queue.storage.simple_storage import SimpleStorageUnit

from verl_ext.core.private_api import private_attribute
from verl_ext.runtime.ray.queue_access import QueueKeys, require_keys


class QueueProcess:
    """The body of an actor that runs TransferQueue's servers."""

    def __init__(self, with_controller: bool, keys: QueueKeys) -> None:
        require_keys(keys)
        self._parts = [_plain_class(TransferQueueController)()] if with_controller else []
        self._parts.append(_plain_class(SimpleStorageUnit)({}))

    async def addresses(self) -> list[Any]:
        return [part.get_zmq_server_info() for part in self._parts]

    async def progress(self) -> None:
        """Always report being idle, so that the driver takes only death or silence for a failure."""


def _plain_class(actor_class: Any) -> Any:
    """Return the class under a `@ray.remote` decorator, so that it can run inside this process."""
    return private_attribute(actor_class, "__ray_actor_class__", "ray")
