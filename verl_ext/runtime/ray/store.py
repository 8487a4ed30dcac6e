"""Episodes in TransferQueue: one key each, with jagged columns."""

import asyncio
import os
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import TransferQueueClient

from verl_ext.core.episode import Columns
from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.ray.queue_access import QueueKeys, require_keys
from verl_ext.system.timeline import span

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors is in prototype stage")
_PARTITION = "episodes"


@dataclass(frozen=True)
class QueueAddress:
    controller: Any
    units: dict[str, Any]
    keys: QueueKeys = field(repr=False)


class QueueStore:
    def __init__(self, address: QueueAddress) -> None:
        require_keys(address.keys)
        self._client = TransferQueueClient(f"verl_ext_{os.getpid()}", address.controller, zmq_io_threads=1)
        self._client.initialize_storage_manager("SimpleStorage", {"zmq_info": address.units})
        self._unsent: dict[str, Columns] = {}
        self._sending = asyncio.Lock()
        self._failure: Exception | None = None

    async def put(self, episodes: dict[str, Columns]) -> None:
        """Calls that arrive during a write go out together in the next, since a call costs more than its bytes."""
        self._unsent |= episodes
        async with self._sending:
            batch, self._unsent = self._unsent, {}
            if batch:
                try:
                    await self._write(batch)
                except Exception as error:
                    self._failure = error
            if self._failure:
                raise WorkerLost(f"TransferQueue refused a write: {self._failure}")

    async def get(self, keys: list[str], columns: list[str]) -> list[Columns]:
        if not keys:
            return []
        with span("queue get"):
            meta = await self._client.async_kv_retrieve_meta(keys, _PARTITION, create=False)
            if meta.size != len(keys):
                raise WorkerLost(f"TransferQueue has lost {len(keys) - meta.size} of {len(keys)} episodes.")
            data = await self._client.async_get_data(meta.select_fields(columns))
            rows = zip(*(_rows(data[column]) for column in columns), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in rows]

    async def clear(self, keys: list[str]) -> None:
        if keys:
            with span("queue clear"):
                meta = await self._client.async_kv_retrieve_meta(keys, _PARTITION, create=False)
                if meta.size:
                    await self._client.async_clear_samples(meta)

    async def live_keys(self) -> int:
        return sum(map(len, (await self._client.async_kv_list()).values()))

    def close(self) -> None:
        self._client.close()

    async def _write(self, episodes: dict[str, Columns]) -> None:
        rows = list(episodes.values())
        with span("queue put"):
            fields = TensorDict({name: _jagged([row[name] for row in rows]) for name in rows[0]}, len(rows))
            meta = await self._client.async_kv_retrieve_meta(list(episodes), _PARTITION, create=True)
            await self._client.async_put(fields, meta)


def _jagged(rows: list[np.ndarray]) -> Tensor:
    """TransferQueue takes a column apart three times, which torch does in Python for its newer layout."""
    return torch.nested.as_nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.strided)


def _rows(column: Any) -> list[np.ndarray]:
    return (
        np.split(column.values().numpy(), column.offsets()[1:-1].numpy()) if column.is_nested else list(column.numpy())
    )
