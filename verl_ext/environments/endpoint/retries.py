"""Recognising a client's retry, so that it gets the turns of its first attempt."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from verl_ext.environments.exchange import Exchange
from verl_ext.environments.hosting.chat import TurnRequest

_RETRY_COUNT = "x-stainless-retry-count"
"""The header in which OpenAI's clients number their attempts."""
Sample = Callable[[TurnRequest, int], Awaitable[list[Exchange | None]]]
"""Samples this many choices for a request."""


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


class Completions:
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
            completion = _Completion(asyncio.ensure_future(self._sample(turn_request, count)), connection)
            identical.append(completion)
        completion.connection = connection
        exchanges = await asyncio.shield(completion.exchanges)
        if _is_open(connection):
            completion.is_delivered = True
            for exchange in filter(None, exchanges):
                exchange.is_delivered = True
        return exchanges


def _is_open(connection: asyncio.BaseTransport | None) -> bool:
    return connection is not None and not connection.is_closing()
