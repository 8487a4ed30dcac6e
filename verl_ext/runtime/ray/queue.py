"""A process of TransferQueue: one storage unit and, in the first, the controller.

Both serve their sockets from threads of their own, so they can share a process. We avoid `transfer_queue.init`, which
makes each an actor with a reserved CPU and its own 300 MB of torch. Those actors also get cluster-wide names, so two
jobs would share them, and the first job to finish would end them for both.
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
        self._servers = [_plain_class(TransferQueueController)()] if with_controller else []
        self._servers.append(_plain_class(SimpleStorageUnit)({}))

    async def addresses(self) -> list[Any]:
        return [server.get_zmq_server_info() for server in self._servers]

    async def progress(self) -> None:
        """Always report being idle, so that the driver takes only death or silence for a failure."""


def _plain_class(actor_class: Any) -> Any:
    """Return the class under a `@ray.remote` decorator, so that it can run inside this process."""
    return private_attribute(actor_class, "__ray_actor_class__", "ray")
