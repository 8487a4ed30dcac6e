"""Agents that use the real `openai` client."""

import asyncio
import random
import zlib

import openai
import openai.resources.chat

LOOKUP = {"type": "function", "function": {"name": "lookup", "parameters": {"type": "object", "properties": {}}}}


async def streaming(task, chat):
    client, messages = openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key), list(task.messages)
    for _ in range(2):
        with client.chat.completions.stream(model="any", messages=messages, tools=[LOOKUP], temperature=0) as stream:
            chunks = [event.snapshot for event in stream if event.type == "chunk"]
        messages.append((message := chunks[-1].choices[0].message).model_dump(exclude_none=True))
        answers = [{"role": "tool", "tool_call_id": call.id, "content": "7"} for call in message.tool_calls or ()]
        messages += answers or [{"role": "user", "content": [{"type": "text", "text": "go on"}]}]
    answer = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "anew"}], stop="1")
    assert "1" not in answer.choices[0].message.content and 1 <= answer.usage.completion_tokens <= 4


async def concurrent(task, chat):
    client = openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key)

    async def ask(question):
        await asyncio.sleep(random.SystemRandom().random() * 0.05)
        answer = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": question}])
        return answer.choices[0].message.content

    first, *twins = await asyncio.gather(ask("one"), ask("two"), ask("two"))
    return zlib.crc32(repr([first, sorted(twins)]).encode()) % 100


async def rude(task, chat):
    client, statuses = openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key), []
    good = {"model": "any", "messages": task.messages}
    for who, request in (
        (client.with_options(api_key="another"), good),
        (client, good | {"messages": []}),
        (client, good | {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}),
        (client, good | {"max_tokens": -1}),
        (client, good | {"messages": [{"role": "user", "content": "x" * 17 * 2**20}]}),
    ):
        try:
            who.chat.completions.create(**request)
        except openai.APIStatusError as error:
            statuses.append(error.status_code)
    answer = client.chat.completions.create(**good, n=2)
    return {"score": task.seed % 9, "statuses": statuses, "choices": len(answer.choices), "url": chat.base_url[:17]}
