"""Episodes of four turns with a slow tool. The 135M model writes no calls, so the tool takes whatever it says."""

import asyncio
import zlib
from typing import Any

TURNS, TURN_TOKENS, WAIT_S = 4, 16, 0.2


async def tool(text: str) -> str:
    await asyncio.sleep(WAIT_S)
    return f"Result: {zlib.crc32(text.encode()) % 900 + 100}"


async def play(task: Any, chat: Any) -> None:
    for _ in range(TURNS - 1):
        reply = await chat.generate(max_tokens=TURN_TOKENS)
        chat.add("tool", await tool(reply.text))
    await chat.generate(max_tokens=TURN_TOKENS)
