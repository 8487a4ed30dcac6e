"""Files in the folder that AGENT_CONTROL names say how these tools misbehave."""

import asyncio
import os
import random
import time
from pathlib import Path

_calls = []


def _jitter():
    return random.SystemRandom().random() * 0.03


def lookup(user: str) -> str:
    """Find a code.

    Args:
        user: Whose.
    """
    time.sleep(_jitter())
    if user == "nobody":
        raise KeyError(user)
    _misbehave(user)
    _calls.append(user)
    return f"{user} {random.randrange(1000)} {len(_calls)}"


async def count(by: int) -> tuple[str, float]:
    await asyncio.sleep(_jitter())
    return str(by + random.randrange(10)), by / 10


def _misbehave(user):
    folder = Path(os.environ.get("AGENT_CONTROL", "/nonexistent"))
    for fault in ("hang", "die", "outage"):
        try:
            (folder / f"{fault}-once").unlink()
        except FileNotFoundError:
            if not (folder / f"{fault}-{user}").exists():
                continue
        with (folder / "met").open("a") as file:
            file.write(f"{fault} {os.getpid()}\n")
        if fault == "hang":
            sum(range(10**15))  # no signal handler gets a turn
        if fault == "die":
            os._exit(3)
        raise RuntimeError("no answer") from ConnectionRefusedError()
