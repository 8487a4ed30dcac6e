"""An open draw's answers in the episode store. They are one file, which a checkpoint takes over unchanged."""

import numpy as np

from verl_ext.core.episode import EpisodeStore

_COLUMN = "answers_file"


async def write_answers(store: EpisodeStore, key: str, file: bytes) -> None:
    await store.put({key: {_COLUMN: np.frombuffer(file, np.uint8).copy()}})  # torch needs a writable array


async def read_answers(store: EpisodeStore, key: str) -> bytes:
    [columns] = await store.get([key], [_COLUMN])
    return bytes(columns[_COLUMN].tobytes())
