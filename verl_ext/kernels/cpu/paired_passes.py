"""Running two micro-batches at once, each on half the cores, with gradients still summed in one fixed order.

When all threads share each operation, they wait for the slowest of them and for Python thousands of times a pass. So
the passes, called tasks here, run on two Python threads, or lanes: even-numbered tasks in one, odd-numbered tasks in
the other. Floating-point sums depend on their order, so the tasks take turns at whatever they share, such as a weight's
gradient: task i may touch it only after task i - 1 has.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import torch

from verl_ext.kernels.threads import set_threads

_LANES = 2
_lane_threads = ThreadPoolExecutor(_LANES, thread_name_prefix="lane")
_current = threading.local()  # while a lane runs a task, `task` holds the `_Turns` and the task's index
Work = Callable[[], object]


class _Turns:
    """The turns of one call of `run_in_pairs`.

    They cannot deadlock: a task waits only for the task before it, which is running or has ended.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.failed = False
        self.taken: dict[int, set[Hashable]] = {}
        """For each task that has not ended, the shared objects at which it has had its turn."""
        self.deferred: defaultdict[int, list[tuple[Hashable, Work]]] = defaultdict(list)
        """For each task, its changes to objects at which it had already had its turn."""


@contextmanager
def turn(shared: Hashable) -> Iterator[None]:
    """Hold this task's one turn at `shared`, which begins once the task before has had its turn there.

    Changes to `shared` that this lane's previous task deferred are made first. Outside `run_in_pairs`, this does
    nothing.
    """
    if not hasattr(_current, "task"):
        yield
        return
    turns, index = _current.task
    with turns.changed:
        turns.changed.wait_for(lambda: index - 1 not in turns.taken or shared in turns.taken[index - 1])
    if earlier := turns.deferred.get(index - _LANES):
        for change in [change for target, change in earlier if target is shared]:
            change()
        earlier[:] = [(target, change) for target, change in earlier if target is not shared]
    yield
    with turns.changed:
        turns.taken[index].add(shared)
        turns.changed.notify_all()


def in_turn(shared: Hashable, change: Work) -> None:
    """Call `change` during this task's turn at `shared`.

    A tied embedding gets two gradients in one pass, but a task has only one turn. The second change is therefore
    deferred to this lane's next turn, or to the end.
    """
    turns, index = getattr(_current, "task", (None, 0))
    if turns and shared in turns.taken[index]:
        turns.deferred[index].append((shared, change))
        return
    with turn(shared):
        change()


def run_in_pairs(tasks: Sequence[Work]) -> None:
    """Run the tasks two at a time, each on half the threads. An odd task at the end runs alone, on all threads."""
    threads = torch.get_num_threads()
    paired = len(tasks) - len(tasks) % _LANES if threads >= _LANES else 0  # how many tasks run in the lanes
    turns = _Turns()
    turns.taken = {index: set() for index in range(paired)}
    try:
        lanes = [
            _lane_threads.submit(_run_lane, tasks[:paired], lane, turns, threads) for lane in range(min(paired, _LANES))
        ]
        wait(lanes)
    finally:
        torch.set_num_threads(threads)  # the lanes lowered it, and new threads would inherit that
    for lane in lanes:
        lane.result()
    with torch.no_grad():
        for index in sorted(turns.deferred):
            for _, change in turns.deferred[index]:
                change()
    for task in tasks[paired:]:
        task()


def _run_lane(tasks: Sequence[Work], lane: int, turns: _Turns, threads: int) -> None:
    set_threads(threads // _LANES)
    for index in range(lane, len(tasks), _LANES):
        _current.task = turns, index
        try:
            if not turns.failed:
                tasks[index]()
        except BaseException:
            with turns.changed:
                turns.failed = True
                # End all of this lane's tasks, so that the other lane does not wait for them.
                turns.taken = {task: taken for task, taken in turns.taken.items() if task % _LANES != lane}
                turns.changed.notify_all()
            raise
        finally:
            del _current.task
        with turns.changed:
            del turns.taken[index]
            turns.changed.notify_all()
