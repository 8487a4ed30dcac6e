"""An OpenAI-compatible chat endpoint, through which an episode function's own client talks to the policy.

The server runs on the rollout worker's event loop. A request waits until all its choices are sampled, even if it asks
for a stream. Sampling goes on if the client hangs up, so that the client's retry can wait for the same turns.
"""

import asyncio
import hashlib
import json
import logging
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from verl_ext.data.cells import BadRow
from verl_ext.environments.conversation import Exchange
from verl_ext.environments.hosting.chat import TurnRequest

logger = logging.getLogger(__name__)
MAX_BYTES = 16 * 2**20
MAX_CHOICES = 128
MODEL = "policy"
_SUPPORTED_FIELDS = {
    "messages",
    "tools",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "n",
    "stream",
    "stream_options",
}
_HARMLESS_FIELDS = {"model", "user", "metadata", "store"}
_RETRY_COUNT = "x-stainless-retry-count"
"""The header in which OpenAI's clients number their attempts."""
Sample = Callable[[TurnRequest], Awaitable[Exchange | None]]


@dataclass
class _Completion:
    """The turns that answer one request, however often the client sends it."""

    exchanges: asyncio.Future[list[Exchange | None]]
    connection: asyncio.BaseTransport | None
    """The connection of the client's latest attempt."""
    is_delivered: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not self.is_delivered and not _is_open(self.connection)


class _Completions:
    """One episode's requests.

    A retry gets the first attempt's turns, so that no turn is trained on that the agent never saw.
    """

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._by_body: defaultdict[bytes, list[_Completion]] = defaultdict(list)

    async def answer(self, request: web.Request, turn_request: TurnRequest, count: int) -> list[Exchange | None]:
        """Sample `count` turns, unless the request repeats one whose client hung up or says that it is a retry."""
        connection = request.transport
        identical = self._by_body[hashlib.sha256(await request.read()).digest()]
        completion = next((earlier for earlier in identical if earlier.is_abandoned), None)
        if not completion and identical and request.headers.get(_RETRY_COUNT, "0") != "0":
            completion = identical[-1]
        if not completion:
            completion = _Completion(asyncio.gather(*(self._sample(turn_request) for _ in range(count))), connection)
            identical.append(completion)
        completion.connection = connection
        exchanges = await asyncio.shield(completion.exchanges)
        if _is_open(connection):
            completion.is_delivered = True
            for exchange in filter(None, exchanges):
                exchange.is_delivered = True
        return exchanges


class Endpoint:
    """The HTTP server, on loopback. Each running episode has its own API key, which routes its requests."""

    def __init__(self) -> None:
        self._episodes: dict[str, _Completions] = {}
        self._ignored: set[str] = set()
        application = web.Application(client_max_size=MAX_BYTES, middlewares=[self._guard])
        application.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", _models)])
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, sample: Sample) -> Iterator[str]:
        """Yield a new API key, whose requests `sample` answers until the block ends."""
        key = secrets.token_urlsafe(32)
        self._episodes[key] = _Completions(sample)
        try:
            yield key
        finally:
            del self._episodes[key]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> web.StreamResponse:
        if _key(request) not in self._episodes:
            return _error(401, "The key belongs to no running episode. Use chat.api_key.")
        try:
            return await handler(request)
        except BadRow as error:
            return _error(400, str(error))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"A request may have at most {MAX_BYTES:,} bytes.")
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            return _error(404, "Only POST /v1/chat/completions and GET /v1/models are served.")

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        completions = self._episodes[_key(request)]
        body = await _body(request)
        stop, count = body.get("stop", []), body.get("n", 1)
        if not (isinstance(count, int) and 1 <= count <= MAX_CHOICES):
            raise BadRow(f"'n' must be from 1 to {MAX_CHOICES}.")
        self._note_ignored(body)
        turn_request = TurnRequest(
            body.get("messages", []),
            tools=body.get("tools", []),
            max_tokens=body.get("max_completion_tokens", body.get("max_tokens")),
            stop=tuple(stop) if isinstance(stop, list) else (stop,),
        )
        exchanges = await completions.answer(request, turn_request, count)
        choices = [_choice(number, exchange) for number, exchange in enumerate(exchanges)]
        turns = [exchange.turn for exchange in exchanges if exchange]
        read = len(turns[0].context()[0]) if turns else 0  # The choices share their prompt.
        written = sum(len(turn.answer.tokens) for turn in turns)
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        # `id` and `created` are reproducible, because an agent may put them into its next prompt.
        head = {"id": f"chatcmpl-{turns[0].seed if turns else 0:x}", "created": 0, "model": body.get("model", MODEL)}
        if not body.get("stream"):
            return web.json_response(head | {"object": "chat.completion", "choices": choices, "usage": usage})
        chunks: list[dict[str, Any]] = [{"choices": [delta]} for choice in choices for delta in _deltas(choice)]
        if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        events = [*(json.dumps(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    def _note_ignored(self, body: dict[str, Any]) -> None:
        """Warn once of each field that has no effect, such as `temperature`."""
        names = body.keys() - _SUPPORTED_FIELDS - _HARMLESS_FIELDS
        if body.get("tool_choice") == "auto":
            names.discard("tool_choice")
        if new := sorted(names - self._ignored):
            self._ignored.update(new)
            logger.warning("The agent's requests set %.200r, without effect: the run decides how to sample.", new)


def _is_open(connection: asyncio.BaseTransport | None) -> bool:
    return connection is not None and not connection.is_closing()


def _key(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        body = await request.json()
    except (ValueError, RecursionError, LookupError):
        body = None
    if not isinstance(body, dict):
        raise BadRow("The request must be a JSON object.")
    return {name: value for name, value in body.items() if value is not None}


async def _models(_: web.Request) -> web.Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "verl-ext"}
    return web.json_response({"object": "list", "data": [model]})


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": "invalid_request_error"}}, status=status)


def _choice(number: int, exchange: Exchange | None) -> dict[str, Any]:
    if not exchange:  # refused at a limit of the episode
        return {"index": number, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
    content, calls = exchange.content, exchange.reply.tool_calls
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if calls else "")}
    if calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in calls
        ]
    return {
        "index": number,
        "message": message,
        "finish_reason": "tool_calls" if calls else exchange.reply.finish_reason,
    }


def _deltas(choice: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a finished choice as the chunks of a stream."""
    message = choice["message"]
    deltas = [{"role": "assistant", "content": message["content"]}]
    deltas += [{"tool_calls": [call | {"index": number}]} for number, call in enumerate(message.get("tool_calls", ()))]
    yield from ({"index": choice["index"], "delta": delta, "finish_reason": None} for delta in deltas)
    yield {"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}
