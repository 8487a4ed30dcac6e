"""Agents that use the real `openai` client."""

import asyncio
import contextlib
import os
import random
import time
import zlib
from pathlib import Path

import httpx2
import openai
import openai.resources.chat
import openai.resources.responses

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
    return {
        "score": task.episode_seed % 9,
        "statuses": statuses,
        "choices": len(answer.choices),
        "url": chat.base_url[:17],
    }


def _client(chat, **options):
    return openai.OpenAI(base_url=chat.base_url, api_key=chat.api_key, **options)


def _ask(client, text, **options):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **options)


async def planning(task, chat):
    _ask(client := _client(chat), "plan")
    _ask(client, "answer")


async def planning_in_the_chat(task, chat):
    await chat.generate()
    _ask(_client(chat), "answer")


async def choosing(task, chat):
    _ask(client := _client(chat), "plan")
    first = _ask(client, "answer", n=4).choices[0].message.content
    Path(os.environ["AGENT_CONTROL"], str(task.episode_seed)).write_text(first)


class _LosingTheFirstReply(httpx2.HTTPTransport):
    """The reply is sent, and lost on its way."""

    has_lost = False

    def handle_request(self, request):
        response = super().handle_request(request)
        if not self.has_lost:
            self.has_lost = True
            response.read()
            raise httpx2.ReadTimeout("lost")
        return response


async def retrying(task, chat):
    _ask(_client(chat, http_client=httpx2.Client(transport=_LosingTheFirstReply())), "answer")


async def patient(task, chat):
    _ask(_client(chat), "answer")


async def retrying_by_hand(task, chat):
    with contextlib.suppress(openai.APITimeoutError):
        _ask(_client(chat, max_retries=0), "answer", timeout=0.1)
    _ask(_client(chat), "answer")


async def giving_up(task, chat):
    _ask(client := _client(chat, max_retries=0), "answer")
    with contextlib.suppress(openai.APITimeoutError):
        _ask(client, "unseen", timeout=0.1)
    time.sleep(2)


async def impatient(task, chat):
    _ask(_client(chat, max_retries=0), "answer", timeout=0.1 if task.episode_seed % 3 == 0 else 60)
    return 1


async def instructing(task, chat):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "answer"}]
    _client(chat).chat.completions.create(model="any", messages=messages)


async def demanding(task, chat):
    client, tools = _client(chat), [LOOKUP, {"type": "function", "function": {"name": "count"}}]
    required = _ask(client, "one", tools=tools, tool_choice="required").choices[0]
    named = {"type": "function", "name": "count"}
    flat = [{"type": "function"} | tool["function"] for tool in tools]
    response = client.responses.create(model="any", input="two", tools=flat, tool_choice=named)
    names = [call.function.name for call in required.message.tool_calls or ()]
    names += [item.name for item in response.output if item.type == "function_call"]
    return {"score": task.episode_seed % 9, "names": names}


async def structured(task, chat):
    _ask(_client(chat), "answer", response_format={"type": "json_object"})


async def compacting(task, chat):
    try:
        _ask(client := _client(chat), "word " * 100)
    except openai.BadRequestError as error:
        _ask(client, error.code.replace("_", " "))
