"""A process of a pool. It gets a way to build its handler, then (number, request) pairs.

It answers each with (number,) as it begins, and with (number, result) when it is done.
"""

import asyncio
import gc
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.system.child import connect_to_parent, frame, receive
from verl_ext.system.open_files import OutputFiles
from verl_ext.system.orphans import adopt_orphans, end_descendants


def main() -> None:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    reader, writer = loop.run_until_complete(asyncio.open_connection(sock=connect_to_parent()))
    adopt_orphans()
    files = OutputFiles()
    try:
        handler = loop.run_until_complete(receive(reader))()
    except UserError as error:
        writer.write(frame(error))
        loop.run_until_complete(reader.read())  # until the parent has it
        return
    files.make_appending()
    gc.freeze()  # so that looking for files that a call opens stays quick
    writer.write(frame(handler.capacity))

    async def finish(number: int, work: Awaitable[Any]) -> None:
        result = await work
        files.flush()
        writer.write(frame((number, result)))
        del running[number]

    running = {}  # the loop itself holds tasks only weakly
    while True:
        # The loop runs only during this wait. Plain functions are called outside it, on the main thread,
        # where they are free to set alarms or to run a loop of their own.
        number, request = loop.run_until_complete(receive(reader))
        handler.prepare(request)
        writer.write(frame((number,)))
        running[number] = loop.create_task(finish(number, handler.begin(request)))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main()
    end_descendants()
