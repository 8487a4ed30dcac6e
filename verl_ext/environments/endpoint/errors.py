"""The endpoint's errors, in the form that OpenAI's clients read."""

from typing import Any

from aiohttp import web


class InvalidRequest(Exception):
    """Ends a request with HTTP 400. `param` names the field at fault, and `code` is for programs."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, **details: Any) -> None:
        super().__init__(message)
        self.fields = {"param": param, "code": code} | details


def error_response(status: int, message: str, **fields: Any) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None} | fields
    return web.json_response({"error": error}, status=status)
