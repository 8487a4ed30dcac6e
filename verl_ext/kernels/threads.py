"""How many threads torch uses for the calling thread's work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def set_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first call takes the count that any other thread set last
    torch.set_num_threads(count)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
