"""What the clients of servers on the network have in common."""

import ipaddress
from urllib.parse import urlsplit

from verl_ext.core.outages import Failure, is_outage, retry_after
from verl_ext.core.redaction import redacted


def may_use_proxy(url: str) -> bool:
    """Say whether `HTTP_PROXY` and the like apply. A proxy could not reach a server on this machine."""
    host = urlsplit(url).hostname or ""
    try:
        return not ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host != "localhost"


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
