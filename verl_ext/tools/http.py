"""What the clients of servers on the network have in common."""

import ipaddress
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure, is_outage, retry_after
from verl_ext.core.redaction import redacted
from verl_ext.tools.base import deadline

if TYPE_CHECKING:  # It is slow to import, and every run imports this module.
    import aiohttp

CONNECT_S = 20.0


def may_use_proxy(url: str) -> bool:
    """Say whether `HTTP_PROXY` and the like apply. A proxy could not reach a server on this machine."""
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host != "localhost"


def base_url(url: str, key: str) -> str:
    """Check a server's address from the setting `key`, and return it without a slash at the end."""
    if not url.startswith(("http://", "https://")):
        raise UserError(f"{key}={url}: write the server's address in full, as in http://127.0.0.1:8000.")
    return url.rstrip("/")


def client_session(url: str) -> "aiohttp.ClientSession":
    """Return a client that keeps its own cookies. It has no deadline but that for connecting."""
    import aiohttp

    return aiohttp.ClientSession(
        # A server may drop an idle connection just as it is used again, which would pass for an outage.
        connector=aiohttp.TCPConnector(force_close=True),
        cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),  # `unsafe` accepts those of an IP address.
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S),
        trust_env=may_use_proxy(url),
    )


@asynccontextmanager
async def requesting(who: str, timeout_s: float) -> AsyncIterator[None]:
    """Give a block of aiohttp's requests a deadline, and raise their errors as a `Failure` that names `who`."""
    import aiohttp

    async with deadline(who, timeout_s):
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            raise request_failure(who, error) from None


def request_failure(who: str, error: BaseException) -> Failure:
    """Describe a request that raised. It is an outage if the connection failed, or after HTTP 408, 429 or 5xx."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # A reset or a cut-off reply is a failed connection too, under the names that httpx and aiohttp have for it.
    is_cut_off = type(error).__name__ in ("ReadError", "WriteError", "ClientOSError", "ClientPayloadError")
    outage = is_cut_off or is_outage(error)
    reason = str(error).partition("\n")[0] or type(error).__name__
    return Failure(
        redacted(f"{who} {'is down' if outage else 'failed'}: {reason}"),
        retryable=outage,
        outage=outage,
        retry_after_s=retry_after(error),
    )
