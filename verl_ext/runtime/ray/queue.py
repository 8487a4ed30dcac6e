"""A process of TransferQueue: one storage unit and, in the first, the controller.

Both serve their sockets from threads of their own. A process apiece would load torch twice, for 300 MB and seconds.
`transfer_queue.init` would also give them cluster-wide names, so that two jobs shared them and the first to finish
ended both, and would reserve a CPU for each.
"""

from typing import Any

from transfer_queue.controller import TransferQueueController
from transfer_queue.storage.simple_storage import SimpleStorageUnit

from verl_ext.core.internals import private
from verl_ext.runtime.ray.queue_access import QueueKeys, require_keys


class QueueProcess:
    def __init__(self, with_controller: bool, keys: QueueKeys) -> None:
        require_keys(keys)
        self._parts = [_plain_class(TransferQueueController)()] if with_controller else []
        self._parts.append(_plain_class(SimpleStorageUnit)({}))

    async def addresses(self) -> list[Any]:
        return [part.get_zmq_server_info() for part in self._parts]

    async def progress(self) -> None:
        """It counts as idle, so only its death or its silence is a loss."""


def _plain_class(actor_class: Any) -> Any:
    """Return the class under a `@ray.remote` decorator, so that it can run inside this process."""
    return private(actor_class, "__ray_actor_class__", "ray")
