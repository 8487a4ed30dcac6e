"""Settings as they may be stored or shown. What came from the environment, or looks like a login, is left out."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from verl_ext.config.keys import Flat, flatten
from verl_ext.config.translation import renamed
from verl_ext.core import redaction
from verl_ext.core.errors import UserError
from verl_ext.core.redaction import HIDDEN, VARIABLE_REFERENCE, variable_reference

_VARIABLE = re.compile(r"oc\.env:\s*['\"]?(\w+)")
_PASSED_ON = re.compile(r"^ray_kwargs\.|\.engine_kwargs\.|^reward\..+\.reward_kwargs\.")
"""Settings that go to other code as they are. This is where people put keys."""
_SECRET_NAME = re.compile(
    r"(api|access|secret|private)[_-]?key|secret|passw(or)?d|authorization|credential"
    r"|(\.|hf_|hub_|api_|auth_|access_|bearer_)token$",
    re.IGNORECASE,
)
_from_environment: defaultdict[str, dict[str, str]] = defaultdict(dict)
"""By key, each value that this process has resolved with `${oc.env:…}`, and how it was written."""


def note_variables(unresolved: Mapping[str, Any], resolved: Mapping[str, Any]) -> None:
    """Remember which of the settings Hydra has taken from the environment."""
    variables = {name: os.environ[name] for name in _VARIABLE.findall(repr(unresolved)) if os.environ.get(name)}
    written = flatten(unresolved, lambda _: False)

    def note(key: str, value: Any) -> Any:
        source = next((str(written[name]) for name in written if f"{key}.".startswith(f"{name}.")), "")
        if not isinstance(value, str) or "${" not in source:
            return value
        used = {text: name for name, text in variables.items() if name in source or "oc.env" not in source}
        if used := {text: name for text, name in used.items() if text in value}:
            pattern = "|".join(map(re.escape, sorted(used, key=len, reverse=True)))
            _from_environment[renamed(key)][value] = re.sub(pattern, lambda at: variable_reference(used[at[0]]), value)
        elif "oc.decode" in source and "oc.env" in source:  # only a part of a variable has no reference
            _from_environment[renamed(key)][value] = HIDDEN
        may_be_secret = _PASSED_ON.search(renamed(key)) or "://" in source
        redaction.remember({text: variable_reference(name) for text, name in used.items() if may_be_secret})
        return value

    _each_value(resolved if variables else {}, note)


def note_logins(settings: Mapping[str, Any]) -> None:
    """Remember the secrets that stand in the settings themselves, so that no message repeats them."""

    def note(key: str, value: Any) -> Any:
        if isinstance(value, str):
            found = redaction.secrets_in_urls(value) + [value] * _has_secret_name(renamed(key))
            redaction.remember(dict.fromkeys(set(found) - redaction.known_secrets().keys(), HIDDEN))
        return value

    _each_value(settings, note)


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested or flat settings without secrets. Text from a variable is replaced by `${oc.env:NAME}`."""
    return _each_value(settings, _storable)


def comparable(settings: Flat) -> Flat:
    """Return settings as a checkpoint holds them, for a resume to compare with.

    A secret is replaced by a fixed mark, so that it may change. Other text from a variable is replaced by its digest.
    """

    def value_of(key: str, value: Any) -> Any:
        if (stored := _storable(key, value)) == value:
            return value
        if _PASSED_ON.search(key) or "://" in str(value):
            return VARIABLE_REFERENCE.sub(HIDDEN, stored)
        return _digest(value)

    return _each_value(settings, value_of)


def reconciled(before: Any, now: Any) -> Any:
    """Return the stored value `before`, with each part replaced by `now`'s where the two differ only by masking."""
    if isinstance(before, dict) and isinstance(now, dict):
        return {name: reconciled(value, now.get(name)) for name, value in before.items()}
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return list(map(reconciled, before, now))
    return now if _stands_for(now, before) or _stands_for(before, now) else before


def restored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings with each `${oc.env:NAME}` read from the environment again."""

    def value_of(key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if missing := [name for name in VARIABLE_REFERENCE.findall(value) if name not in os.environ]:
            raise UserError(f"{key} came from the variable {missing[0]}, which is not set. Set it, or give {key}=…")
        if HIDDEN in value:
            raise UserError(f"{key} holds a secret, which the run folder does not keep. Give it again as {key}=…")
        return VARIABLE_REFERENCE.sub(lambda reference: os.environ[reference[1]], value)

    resolved = _each_value(settings, value_of)
    note_variables(settings, resolved)
    return resolved


def _storable(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return HIDDEN if value and value is not True and _has_secret_name(key) else value
    text = value
    for resolved, written in _from_environment.get(key, {}).items():
        if value == resolved or value.startswith((f"{resolved}/", f"{resolved}-")):  # as for the jobs of a sweep
            text = written + value.removeprefix(resolved)
    if text == value and _PASSED_ON.search(key):
        text = redaction.without_known_secrets(value)
    return HIDDEN if text == value != "" and _has_secret_name(key) else redaction.without_url_secrets(text)


def _has_secret_name(key: str) -> bool:
    passed_on = _PASSED_ON.search(key)
    return bool(passed_on and _SECRET_NAME.search(key[passed_on.end() - 1 :]))


def _stands_for(hidden: Any, value: Any) -> bool:
    """Whether `hidden` is a masked form, or the digest, of `value`."""
    if not isinstance(hidden, str) or value is None:
        return False
    pattern = ".*".join(map(re.escape, hidden.split(HIDDEN)))
    return hidden == _digest(value) or (HIDDEN in hidden and bool(re.fullmatch(pattern, str(value), re.DOTALL)))


def _digest(value: Any) -> str:
    return f"text {hashlib.sha256(str(value).encode(errors='replace')).hexdigest()[:12]} from the environment"


def _each_value(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Apply `change(key, value)` to each leaf of nested settings. The entries of a list get that list's key."""
    if isinstance(value, Mapping):
        return {name: _each_value(part, change, f"{key}.{name}".lstrip(".")) for name, part in value.items()}
    if isinstance(value, list):
        return [_each_value(part, change, key) for part in value]
    return change(key, value)
