"""Reading prompts off the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from verl_ext.core.task import Prompt
from verl_ext.data.stream import PromptStream

# One thread for training and validation alike, because a transform runs under seeded global generators.
_reader = ThreadPoolExecutor(1, "prompts")


async def read_prompt(stream: PromptStream, draw: int) -> Prompt:
    return await asyncio.wrap_future(_reader.submit(stream.prompt, draw))
