"""Seeds. Each is derived from the identity of what it seeds, and never from order or time."""

import hashlib
import json
import random
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

import numpy as np

_in_use = threading.RLock()
"""Held within each `with Generators`. The global generators exist once, so another thread waits for the block's end."""


def derive_seed(*identity: int | str) -> int:
    """Return a 63-bit seed, as in `derive_seed(run_seed, "sample", draw, sibling)`."""
    digest = hashlib.blake2b(json.dumps(identity).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


class Generators:
    """A private state of Python's, NumPy's and torch's global random generators, which is in place within `with`.

    Users' code thus draws the same numbers whatever else runs in its process, and does not disturb other code's
    numbers.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.state: dict[str, Any] = {}

    def __enter__(self) -> None:
        _in_use.acquire()
        self._outside = _global_state()
        torch = sys.modules.get("torch")
        if not self.state:
            random.seed(self._seed)
            # Both use the same algorithm, so without the final 1 NumPy would repeat Python's numbers.
            np.random.seed([self._seed & 0xFFFFFFFF, self._seed >> 32, 1])
        if torch and "torch" not in self.state:
            torch.default_generator.manual_seed(self._seed)
        _set_global_state(self.state)

    def __exit__(self, *_: object) -> None:
        self.state = _global_state()
        _set_global_state(self._outside)
        _in_use.release()

    @types.coroutine
    def awaiting(self, awaitable: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await with this state in place, and swap it out whenever other tasks get to run.

        This does by hand what `await` does: it runs the awaitable up to its next suspension, passes what that waits for
        to the event loop, and passes the loop's answer or exception back.
        """
        steps = awaitable.__await__()
        resume: Callable[[Any], Any] = steps.send
        received = None
        while True:
            try:
                with self:
                    waiting_for = resume(received)
            except StopIteration as stop:
                return stop.value
            try:
                resume, received = steps.send, (yield waiting_for)
            except BaseException as error:
                resume, received = steps.throw, error


def _global_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.get_rng_state()
    return state


def _set_global_state(state: dict[str, Any]) -> None:
    if state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
    if "torch" in state:
        sys.modules["torch"].set_rng_state(state["torch"])
