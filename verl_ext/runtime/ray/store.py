"""The episode store on TransferQueue. Each episode has one key, and each column travels as a nested tensor."""

import asyncio
import os
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from transfer_queue import TransferQueueClient

from verl_ext.core.columns import Columns, Ragged
from verl_ext.core.errors import WorkerLost
from verl_ext.runtime.ray.queue_access import QueueKeys, require_keys
from verl_ext.system.timeline import span

warnings.filterwarnings("ignore", "The PyTorch API of nested tensors is in prototype stage")
_PARTITION = "episodes"
_LENGTHS = "/lengths"
"""A ragged column takes two of the queue's fields. The one with the lengths of its rows has this suffix."""
_UNSIGNED = "/unsigned"
"""torch cannot nest unsigned integers of more than a byte. They travel as signed ones, in a field with this suffix."""


@dataclass(frozen=True)
class QueueAddress:
    """What a process needs to connect to the queue: its controller, its storage units and the encryption keys."""

    controller: Any
    units: dict[str, Any]
    keys: QueueKeys = field(repr=False)


class QueueStore:
    """One process's connection to the queue, as an `EpisodeStore`."""

    def __init__(self, address: QueueAddress) -> None:
        require_keys(address.keys)
        self._client = TransferQueueClient(f"verl_ext_{os.getpid()}", address.controller, zmq_io_threads=1)
        self._client.initialize_storage_manager("SimpleStorage", {"zmq_info": address.units})
        self._unsent: dict[str, Columns] = {}
        self._sending = asyncio.Lock()
        self._failure: Exception | None = None

    async def put(self, episodes: dict[str, Columns]) -> None:
        """Store episodes.

        Those that arrive during a write are sent together in the next, since each call is expensive.
        """
        self._unsent |= episodes
        async with self._sending:
            batch, self._unsent = self._unsent, {}
            if batch:
                try:
                    await self._write(batch)
                except Exception as error:
                    self._failure = error
            if self._failure:  # this may come from another caller's write, which carried our episodes
                raise WorkerLost(f"TransferQueue refused a write: {self._failure}")

    async def get(self, keys: list[str], columns: list[str] | None = None) -> list[Columns]:
        if not keys:
            return []
        with span("queue get"):
            meta = await self._client.async_kv_retrieve_meta(keys, _PARTITION, create=False)
            if meta.size != len(keys):
                raise WorkerLost(f"TransferQueue has lost {len(keys) - meta.size} of {len(keys)} episodes.")
            names = [name for name in meta.field_names if not columns or _column_of(name) in columns]
            data = await self._client.async_get_data(meta.select_fields(names))
            rows = zip(*(_rows(data[name]) for name in names), strict=True)
            return [_as_columns(dict(zip(names, row, strict=True))) for row in rows]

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
        """One call takes only keys with the same fields, and a group's images have others than its episodes."""
        by_fields: defaultdict[frozenset[str], dict[str, dict[str, np.ndarray]]] = defaultdict(dict)
        for key, columns in episodes.items():
            row = _as_fields(columns)
            by_fields[frozenset(row)][key] = row
        for names, rows in by_fields.items():
            with span("queue put"):
                fields = {name: _nested([row[name] for row in rows.values()]) for name in sorted(names)}
                meta = await self._client.async_kv_retrieve_meta(list(rows), _PARTITION, create=True)
                await self._client.async_put(TensorDict(fields, len(rows)), meta)


def _as_fields(columns: Columns) -> dict[str, np.ndarray]:
    """Turn an episode's columns into the queue's fields, which are flat arrays. `_as_columns` is the inverse."""
    fields: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if isinstance(column, Ragged):
            fields[name] = column.values
            fields[name + _LENGTHS] = column.lengths
        else:
            fields[name] = column
    for name, values in list(fields.items()):
        if values.dtype.kind == "u" and values.itemsize > 1:
            fields[name + _UNSIGNED] = fields.pop(name).view(f"i{values.itemsize}")
    return fields


def _column_of(field_name: str) -> str:
    return field_name.removesuffix(_UNSIGNED).removesuffix(_LENGTHS)


def _as_columns(stored: dict[str, np.ndarray]) -> Columns:
    fields = {
        name.removesuffix(_UNSIGNED): values.view(f"u{values.itemsize}") if name.endswith(_UNSIGNED) else values
        for name, values in stored.items()
    }
    return {
        name: Ragged(values, fields[name + _LENGTHS]) if name + _LENGTHS in fields else values
        for name, values in fields.items()
        if not name.endswith(_LENGTHS)
    }


def _nested(rows: list[np.ndarray]) -> Tensor:
    """Join one field of several episodes into a nested tensor, [episodes, varying length].

    The layout is strided, because TransferQueue splits a column three times, and the jagged layout splits slowly.
    """
    return torch.nested.as_nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.strided)


def _rows(column: Any) -> list[np.ndarray]:
    """Split a field that the queue returned, nested or dense, into one array for each episode."""
    if column.is_nested:
        return np.split(column.values().numpy(), column.offsets()[1:-1].numpy())
    return list(column.numpy())
