"""Two micro-batches at once, each on half the cores, with every sum still taken in one fixed order.

Threads that share an operation wait for the slowest of them, and for Python, at each of its thousands of steps.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch

from verl_ext.kernels.threads import set_threads

_SIDES = 2
_threads = ThreadPoolExecutor(_SIDES, "side")
_here = threading.local()
Work = Callable[[], object]


class _Order:
    """A task only ever waits for the one before it, which is running or has ended."""

    def __init__(self) -> None:
        self.changed, self.failed = threading.Condition(), False
        self.taken: dict[int, set[Hashable]] = {}
        """What each task that has not ended has had its turn at."""
        self.put_off: defaultdict[int, list[tuple[Hashable, Work]]] = defaultdict(list)


@contextmanager
def turn(shared: Hashable) -> Iterator[None]:
    """Within `run_side_by_side`, wait until the task before has had its turn at `shared`. A task gets one turn."""
    if not hasattr(_here, "task"):
        yield
        return
    order, index = _here.task
    with order.changed:
        order.changed.wait_for(lambda: index - 1 not in order.taken or shared in order.taken[index - 1])
    if earlier := order.put_off.get(index - _SIDES):
        for entry in [entry for entry in earlier if entry[0] is shared]:
            entry[1]()
        earlier[:] = [entry for entry in earlier if entry[0] is not shared]
    yield
    with order.changed:
        order.taken[index].add(shared)
        order.changed.notify_all()


def in_turn(shared: Hashable, change: Work) -> None:
    """If this task has had its turn, as with a tied embedding, the change waits for this side's next one."""
    order, index = getattr(_here, "task", (None, 0))
    if order and shared in order.taken[index]:
        order.put_off[index].append((shared, change))
        return
    with turn(shared):
        change()


def run_side_by_side(tasks: Sequence[Work]) -> None:
    """An odd task at the end gets all the threads."""
    threads, order = torch.get_num_threads(), _Order()
    paired = len(tasks) // _SIDES * _SIDES if threads >= _SIDES else 0
    order.taken = {index: set() for index in range(paired)}
    try:
        sides = [
            _threads.submit(_run_side, tasks[:paired], side, order, threads) for side in range(min(paired, _SIDES))
        ]
        wait(sides)
    finally:
        torch.set_num_threads(threads)  # which is also the default of new threads
    for side in sides:
        side.result()
    with torch.no_grad():
        for _, change in (entry for index in sorted(order.put_off) for entry in order.put_off[index]):
            change()
    for task in tasks[paired:]:
        task()


def _run_side(tasks: Sequence[Work], first: int, order: _Order, threads: int) -> None:
    set_threads(threads // _SIDES)
    for index in range(first, len(tasks), _SIDES):
        _here.task = order, index
        try:
            if not order.failed:
                tasks[index]()
        except BaseException:
            with order.changed:
                order.failed = True
                order.taken = {own: taken for own, taken in order.taken.items() if own % _SIDES != first}
                order.changed.notify_all()
            raise
        finally:
            del _here.task
        with order.changed:
            del order.taken[index]
            order.changed.notify_all()
