"""How many threads torch uses for the calling thread's work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def set_threads(count: int) -> None:
    """Set the number of threads for the calling thread's torch operations."""
    torch.get_num_threads()  # initialises this thread's count, which would otherwise overwrite ours later
    torch.set_num_threads(count)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Use this number of threads within the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
