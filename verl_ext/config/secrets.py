"""Keeping secrets out of the settings that are stored or printed.

While a config loads, `note_variables` and `note_logins` find its secrets. Then settings can take two masked forms:

    the value that the user gave    `storable`, for config.yaml    `comparable`, for a checkpoint
    ${oc.env:MODEL}                 ${oc.env:MODEL}                a digest of the variable's text
    ${oc.env:KEY}, as an argument   ${oc.env:KEY}                  (hidden)
    https://me:pw@host              https://(hidden)@host          https://(hidden)@host

`restored` reads the first form back, and `reconciled` compares the second with the present values.
"""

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

_VARIABLE_NAME = re.compile(r"oc\.env:\s*['\"]?(\w+)")
"""Finds `KEY` in `${oc.env:KEY}`, and in `${oc.env:'KEY',default}`."""
_FREE_FORM_KEY = re.compile(r"^ray_kwargs\.|\.(engine_kwargs|verifiers_config)\.|^reward\..+\.reward_kwargs\.")
"""The keys whose values go as arguments to Ray, vLLM or a reward function. This is where people put API keys."""
_SECRET_NAME = re.compile(
    r"(api|access|secret|private)[_-]?key|secret|passw(or)?d|authorization|credential"
    r"|(\.|hf_|hub_|api_|auth_|access_|bearer_)token$",
    re.IGNORECASE,
)
"""Matches `api_key`, `password`, `hf_token` and `.token`, but not `eos_token` or `max_tokens`."""
_from_environment: defaultdict[str, dict[str, str]] = defaultdict(dict)
"""By key, each value that this process has resolved with `${oc.env:…}`, and that value with the reference put back."""


def note_variables(unresolved: Mapping[str, Any], resolved: Mapping[str, Any]) -> None:
    """Remember which of the settings Hydra has taken from the environment."""
    variables = {name: os.environ[name] for name in _VARIABLE_NAME.findall(repr(unresolved)) if os.environ.get(name)}
    expressions = flatten(unresolved, is_leaf=lambda _: False)

    def note(key: str, value: Any) -> Any:
        # What the user wrote for this key or, if one interpolation gave a whole section, for that section.
        expression = next((str(expressions[name]) for name in expressions if f"{key}.".startswith(f"{name}.")), "")
        if not isinstance(value, str) or "${" not in expression:
            return value
        is_indirect = "oc.env" not in expression  # such as ${other.key}, which may lead to any variable
        name_by_text = {
            text: name for name, text in variables.items() if (name in expression or is_indirect) and text in value
        }
        references = {text: variable_reference(name) for text, name in name_by_text.items()}
        if references:
            pattern = "|".join(map(re.escape, sorted(references, key=len, reverse=True)))
            _from_environment[renamed(key)][value] = re.sub(pattern, lambda match: references[match[0]], value)
        elif "oc.decode" in expression and "oc.env" in expression:
            # The value is one piece of a variable that was parsed as a list or a dict, so no reference can name it.
            _from_environment[renamed(key)][value] = HIDDEN
        may_be_secret = _FREE_FORM_KEY.search(renamed(key)) or "://" in expression
        if may_be_secret:
            redaction.remember(references)
        return value

    if variables:
        _map_leaves(resolved, note)


def note_logins(settings: Mapping[str, Any]) -> None:
    """Remember the secrets that are written out in the settings, so that no message repeats them."""

    def note(key: str, value: Any) -> Any:
        if isinstance(value, str):
            found = redaction.secrets_in_urls(value)
            if _has_secret_name(renamed(key)):
                found.append(value)
            redaction.remember(dict.fromkeys(set(found) - redaction.known_secrets().keys(), HIDDEN))
        return value

    _map_leaves(settings, note)


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested or flat settings without secrets. Text from a variable is replaced by `${oc.env:NAME}`."""
    return _map_leaves(settings, _storable)


def comparable(settings: Flat) -> Flat:
    """Return settings as a checkpoint holds them, for a resume to compare with.

    A secret is replaced by a fixed mark, so that it may change. Other text from a variable is replaced by its digest.
    """

    def value_of(key: str, value: Any) -> Any:
        if (stored := _storable(key, value)) == value:
            return value
        if _FREE_FORM_KEY.search(key) or "://" in str(value):
            return VARIABLE_REFERENCE.sub(HIDDEN, stored)
        return _digest(value)

    return _map_leaves(settings, value_of)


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

    resolved = _map_leaves(settings, value_of)
    note_variables(settings, resolved)
    return resolved


def _storable(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        could_be_secret = value and value is not True  # a number may be a password, but a switch or a null is none
        return HIDDEN if could_be_secret and _has_secret_name(key) else value
    text = value
    for resolved, with_references in _from_environment.get(key, {}).items():
        # A sweep adds `/0` to a job's folder and `-0` to its name, after the variables have been resolved.
        if value == resolved or value.startswith((f"{resolved}/", f"{resolved}-")):
            text = with_references + value.removeprefix(resolved)
    if text == value and _FREE_FORM_KEY.search(key):
        text = redaction.without_known_secrets(value)
    is_unmasked = text == value
    if value and is_unmasked and _has_secret_name(key):
        return HIDDEN
    return redaction.without_url_secrets(text)


def _has_secret_name(key: str) -> bool:
    """Whether this is a free-form key whose own part, such as `.api_key`, suggests a secret."""
    section = _FREE_FORM_KEY.search(key)
    return bool(section and _SECRET_NAME.search(key[section.end() - 1 :]))  # from the section's last dot on


def _stands_for(masked: Any, value: Any) -> bool:
    """Whether `masked` is the digest of `value`, or is `value` with some parts hidden."""
    if not isinstance(masked, str) or value is None:
        return False
    pattern = ".*".join(map(re.escape, masked.split(HIDDEN)))
    return masked == _digest(value) or (HIDDEN in masked and bool(re.fullmatch(pattern, str(value), re.DOTALL)))


def _digest(value: Any) -> str:
    return f"text {hashlib.sha256(str(value).encode(errors='replace')).hexdigest()[:12]} from the environment"


def _map_leaves(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Apply `change(key, value)` to each leaf of nested settings. The entries of a list get that list's key."""
    if isinstance(value, Mapping):
        return {name: _map_leaves(part, change, f"{key}.{name}".lstrip(".")) for name, part in value.items()}
    if isinstance(value, list):
        return [_map_leaves(part, change, key) for part in value]
    return change(key, value)
