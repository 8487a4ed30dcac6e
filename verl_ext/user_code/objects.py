"""A user's function that was handed over as an object: a plain function, a lambda, a closure or any callable."""

import functools
import hashlib
import json
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from verl_ext.core.errors import UserError
from verl_ext.core.redaction import without_known_secrets
from verl_ext.user_code.source import INSTALLED

OBJECT = "python://"
"""Begins what stands in the config in place of an object."""


class UserObject:
    """In this process it is the object itself. Other processes get a copy, with all that it refers to."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] | None = function
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        meaning = _meaning(function, [])
        self.digest = _hash(without_known_secrets(meaning))
        """Follows its code and the values that it refers to, and not its comments, its place or a secret."""
        self.digest_with_secrets = self.format_1_digest = _hash(meaning)
        """What formats 1 and 2 recorded."""

    def __str__(self) -> str:
        return self._name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None, "_packed": self._packed}

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            places, pickled = self._packed
            sys.path += [place for place in places if place not in sys.path]
            try:
                self._function = pickle.loads(pickled)
            except Exception as error:
                raise UserError(f"{self} cannot be loaded in a worker: {error}. Install that on every node.") from None
        return self._function

    @functools.cached_property
    def _packed(self) -> tuple[list[str], bytes]:
        """A function of the user's own module goes by value, since other nodes may lack the file."""
        home = sys.modules.get(getattr(self._function, "__module__", ""))
        if home and _is_users(home) and home.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(home)
            try:
                with suppress(TypeError, pickle.PicklingError):  # a worker may still import it, locks and all
                    return sys.path, cloudpickle.dumps(self._function)
            finally:
                cloudpickle.unregister_pickle_by_value(home)
        try:
            return sys.path, cloudpickle.dumps(self._function)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"{self} cannot be sent to another process: {error}. Create such objects inside the function, or keep "
                "it in this process with trainer.runtime=local and reward.num_workers=0 (for a tool or an episode "
                "function, actor_rollout_ref.rollout.agent.in_process=true)."
            ) from None


def _hash(meaning: Any) -> str:
    return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()


def _is_users(owner: Any) -> bool:
    module = owner if isinstance(owner, ModuleType) else sys.modules.get(getattr(owner, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    return module is None or module.__name__ == "__main__" or bool(file and not file.startswith(INSTALLED))


def _meaning(value: Any, within: list[Any], names: frozenset[str] = frozenset()) -> Any:
    """Nested lists of text that are equal wherever and whenever the same definition is run.

    `names` are those that the code which refers to the value uses. Of a module, only they count.
    """
    if any(value is outer for outer in within):
        return "itself"

    def of(*parts: Any, names: frozenset[str] = frozenset()) -> list[Any]:
        return [_meaning(part, [*within, value], names) for part in parts]

    match value:
        case Mapping():
            return sorted((of(*item) for item in value.items()), key=json.dumps)
        case set() | frozenset():
            return sorted(of(*value), key=json.dumps)
        case list() | tuple():
            return of(*value)
        case CodeType():
            return [value.co_code.hex(), *of(value.co_names, value.co_varnames, value.co_consts)]
        case FunctionType() if _is_users(value):
            used = frozenset(_names(value.__code__))
            outer = [cell.cell_contents for cell in value.__closure__ or ()]
            outer += [value.__globals__[name] for name in sorted(used) if name in value.__globals__]
            return of(value.__code__, value.__defaults__, value.__kwdefaults__, *outer, names=used)
        case MethodType():
            return of(value.__func__, value.__self__)
        case functools.partial():
            return of(value.func, value.args, value.keywords)
        case ModuleType() if _is_users(value):
            return of({name: member for name, member in vars(value).items() if name in names})
        case type() if _is_users(value):
            own = {name: member for name, member in vars(value).items() if name[0] != "_" or callable(member)}
            return of(value.__bases__, own)
        case ModuleType() | type() | FunctionType():
            return [value.__name__, *of(getattr(value, "__wrapped__", None))]
        case re.Pattern():
            return of(value.pattern, value.flags)
    if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "fget", None):  # caches and descriptors
        return of(wrapped)
    if hasattr(value, "tolist"):  # arrays abridge what they print
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if _is_users(type(value)) and hasattr(value, "__dict__"):
        return of(type(value), vars(value))
    return repr(value) if isinstance(value, str | bytes) else re.sub(r"0x[0-9a-f]+", "", repr(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
