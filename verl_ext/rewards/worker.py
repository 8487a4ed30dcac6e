"""A scoring process. It gets a spec and then (number, request) pairs; it answers each with None, then its result."""

import asyncio
from contextlib import suppress
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.rewards.scoring import Scoring
from verl_ext.rewards.spec import RewardRequest
from verl_ext.system.child import connect_to_parent, frame, receive

ASYNC_CALLS = 64
"""Calls of an async reward that one process has in flight."""


def main() -> None:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=connect_to_parent()))
    try:
        scoring = Scoring(loop.run_until_complete(receive(reader)))
    except UserError as error:
        writer.write(frame(error))
        loop.run_until_complete(reader.read())  # until the parent has it
        return
    writer.write(frame(ASYNC_CALLS if scoring.is_async else 1))

    async def finish(number: int, request: RewardRequest, outputs: list[Any]) -> None:
        writer.write(frame((number, await scoring.finish(request, outputs))))
        del running[number]

    running = {}  # the loop itself holds tasks only weakly
    while True:
        # The loop runs only during this wait. Plain functions are called outside it, on the main thread,
        # where they are free to set alarms or to run a loop of their own.
        number, request = loop.run_until_complete(receive(reader))
        scoring.prepare(request)
        writer.write(frame((number, None)))
        running[number] = loop.create_task(finish(number, request, scoring.begin(request)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
