"""The endpoint's HTTP server.

It runs on the rollout worker's event loop. A request waits until all its choices are sampled, even if it asks for a
stream. Sampling goes on if the client hangs up, so that the client's retry can wait for the same turns.
"""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from aiohttp import web

from verl_ext.data.cells import BadRow
from verl_ext.environments.conversation import ContextTooLong
from verl_ext.environments.endpoint import chat_completions, response_events, responses
from verl_ext.environments.endpoint.errors import InvalidRequest, error_response
from verl_ext.environments.endpoint.retries import Completions, Sample
from verl_ext.environments.exchange import Exchange

logger = logging.getLogger(__name__)
MAX_BYTES = 16 * 2**20
MAX_BYTES_WITH_IMAGES = 128 * 2**20
"""An agent sends all its images with each request."""
MODEL = "policy"
_HARMLESS_FIELDS = {"model", "user", "metadata", "store", "include", "prompt_cache_key", "safety_identifier"}


class _Episode(NamedTuple):
    """What the server remembers of one running episode."""

    completions: Completions
    responses: responses.Responses


class Endpoint:
    """The HTTP server, on loopback. Each running episode has its own API key, which routes its requests."""

    def __init__(self, takes_images: bool = False) -> None:
        self._max_bytes = MAX_BYTES_WITH_IMAGES if takes_images else MAX_BYTES
        self._episodes: dict[str, _Episode] = {}
        self._ignored: set[str] = set()
        application = web.Application(client_max_size=self._max_bytes, middlewares=[self._guard])
        application.router.add_post("/v1/chat/completions", self._complete)
        application.router.add_post("/v1/responses", self._respond)
        application.router.add_get("/v1/models", _models)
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
        self._episodes[key] = _Episode(Completions(sample), responses.Responses())
        try:
            yield key
        finally:
            del self._episodes[key]

    @web.middleware
    async def _guard(self, request: web.Request, handler: Any) -> web.StreamResponse:
        if _key(request) not in self._episodes:
            message = "The key belongs to no running episode. Use chat.api_key."
            return error_response(401, message, code="invalid_api_key")
        try:
            return await handler(request)
        except InvalidRequest as error:
            return error_response(400, str(error), **error.fields)
        except ContextTooLong as error:
            param = "input" if request.path.endswith("responses") else "messages"
            return error_response(400, str(error), param=param, code="context_length_exceeded")
        except BadRow as error:
            return error_response(400, str(error))
        except web.HTTPRequestEntityTooLarge:
            message = f"A request may have at most {self._max_bytes:,} bytes."
            return error_response(413, message, code="context_length_exceeded")
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            message = "Only POST /v1/chat/completions, POST /v1/responses and GET /v1/models are served."
            return error_response(404, message)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        episode = self._episodes[_key(request)]
        body = await _body(request)
        turn_request, count = chat_completions.turn_request(body), chat_completions.choice_count(body)
        self._note_ignored(body.keys() - chat_completions.FIELDS)
        exchanges = await episode.completions.answer(request, turn_request, count)
        _require_json(exchanges, "response_format")
        response = chat_completions.completion(exchanges, body.get("model", MODEL))
        if body.get("stream"):
            return _event_stream(chat_completions.stream(response, body.get("stream_options")))
        return web.json_response(response)

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        episode = self._episodes[_key(request)]
        body = await _body(request)
        turn_request = episode.responses.turn_request(body)
        self._note_ignored(body.keys() - responses.FIELDS)
        exchanges = await episode.completions.answer(request, turn_request, count=1)
        _require_json(exchanges, "text.format")
        response = episode.responses.response(body, exchanges[0], body.get("model", MODEL))
        return _event_stream(response_events.stream(response)) if body.get("stream") else web.json_response(response)

    def _note_ignored(self, fields: set[str]) -> None:
        """Warn once of each field that has no effect, such as `temperature`."""
        if new := sorted(fields - _HARMLESS_FIELDS - self._ignored):
            self._ignored.update(new)
            logger.warning("The agent's requests set %.200r, without effect: the run decides how to sample.", new)


def _require_json(exchanges: list[Exchange | None], param: str) -> None:
    """Refuse to pass on a reply that lacks the format which was asked for. It is trained all the same."""
    for exchange in exchanges:
        if exchange and exchange.json_problem:
            message = f"The model's reply does not fit '{param}': {exchange.json_problem}"
            raise InvalidRequest(message, param, "json_validate_failed", failed_generation=exchange.content)


def _key(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


async def _body(request: web.Request) -> dict[str, Any]:
    try:
        body = await request.json()
    except (ValueError, RecursionError, LookupError):
        body = None
    if not isinstance(body, dict):
        raise InvalidRequest("The request must be a JSON object.")
    return {name: value for name, value in body.items() if value is not None}


async def _models(_: web.Request) -> web.Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "verl-ext"}
    return web.json_response({"object": "list", "data": [model]})


def _event_stream(events: str) -> web.Response:
    return web.Response(text=events, content_type="text/event-stream")
