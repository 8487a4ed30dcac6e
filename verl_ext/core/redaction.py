"""Keeping secrets out of text that is logged or stored."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

HIDDEN = "(hidden)"
SHORTEST_SECRET = 6
"""Shorter values are not redacted, because they would also match unrelated text."""
VARIABLE_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")  # ${oc.env:JUDGE_API_KEY}
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)(_|$)", re.IGNORECASE)
"""Names that may hold a secret, such as HF_TOKEN or KEY_FILE. The value decides."""
_SURELY_SECRET_VARIABLE = re.compile(r"(API_?KEY|SECRET(_KEY)?|PASSWORD|PASSWD)$", re.IGNORECASE)
"""Names that hold a secret whatever the value looks like, such as JUDGE_API_KEY."""
_ORDINARY_VALUE = re.compile(r"[a-z_]{1,19}|\d{1,9}|<.*>|[/~].*")
"""Values that are no secret despite their variable's name, as in PROMPT_KEY=question, MAX_TOKEN_LEN=131072,
EOS_TOKEN=<|im_end|> and KEY_FILE=/keys/a.
"""
_SECRET_IN_URL = re.compile(
    r"(?<=://)(?P<login>[^/\s]+)(?=@)|(?P<name>[?&][\w.-]*?(key|token|secret|password|signature|sig|credential)=)"
    r"(?P<value>[^&\s'\"]+)",
    re.IGNORECASE,
)
"""In `https://me:pw@host/?api_key=abc`, the login is `me:pw`, the name `?api_key=` and the value `abc`."""
_known: dict[str, str] = {}


def remember(secrets: Mapping[str, str]) -> None:
    """Register secrets. From now on, this process replaces each with the text that it is mapped to."""
    _known.update({secret: text for secret, text in secrets.items() if len(secret) >= SHORTEST_SECRET})


def known_secrets() -> dict[str, str]:
    """Map each secret to its replacement: those registered, and the values of variables such as `JUDGE_API_KEY`."""
    return {value: variable_reference(name) for name, value in os.environ.items() if _is_secret(name, value)} | _known


def _is_secret(variable: str, value: str) -> bool:
    if len(value) < SHORTEST_SECRET or not _SECRET_VARIABLE.search(variable):
        return False
    return bool(_SURELY_SECRET_VARIABLE.search(variable) or not _ORDINARY_VALUE.fullmatch(value))


def variable_reference(name: str) -> str:
    """Return the OmegaConf interpolation that reads this environment variable."""
    return f"${{oc.env:{name}}}"


def secrets_in_urls(text: str) -> list[str]:
    """Return the logins and secret parameters of the URLs in a text.

    Each password is also returned alone and unescaped, since libraries print it in those forms too.
    """
    found = [match["login"] or match["value"] for match in _urls(text)]
    found += [secret.partition(":")[2] for secret in found]
    return [spelling for secret in found if secret for spelling in (secret, unquote(secret))]


def without_url_secrets(text: str) -> str:
    """Hide the logins and secret parameters of the URLs in a text, unless they are references to variables."""

    def hidden(match: re.Match[str]) -> str:
        secret = re.sub(r"^[^:$]*:", "", match["login"] or match["value"])  # without the `me:` of `me:${oc.env:PW}`
        return match[0] if VARIABLE_REFERENCE.fullmatch(secret) else (match["name"] or "") + HIDDEN

    return _SECRET_IN_URL.sub(hidden, text) if "://" in text else text


def without_known_secrets(value: Any) -> Any:
    """Replace the known secrets in a text, or in a JSON value. URLs are not searched, so it suits a model's text."""
    secrets = sorted(known_secrets().items(), key=lambda item: -len(item[0]))  # longest first: one may hold another

    def cleaned(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: cleaned(item) for name, item in part.items()}
        if isinstance(part, list):
            return list(map(cleaned, part))
        if isinstance(part, str):
            for secret, text in secrets:
                part = part.replace(secret, text)
        return part

    return cleaned(value) if secrets else value


def redacted(message: str) -> str:
    """Return a message without known secrets, and without those in its URLs."""
    return without_known_secrets(without_url_secrets(message))


def _urls(text: str) -> list[re.Match[str]]:
    return list(_SECRET_IN_URL.finditer(text)) if "://" in text else []
