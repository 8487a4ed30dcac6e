"""Lets the test's process and the program's use each other's objects, through a pair of pipes.

Plain data is copied, and a `Mirror` keeps the mutable copies alike. Any other object stays where it is, and the other
side gets a `Remote` that stands for it. Whoever asks waits for the answer, and meanwhile answers the other side's
questions, as when the program calls a test's lambda.
"""

from __future__ import annotations

import builtins
import functools
import json
import operator
import os
import sys
import types

from verl_ext.rewards.code.harness.mirror import Mirror
from verl_ext.rewards.code.harness.values import decode, encode, encode_content, is_mutable

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)}
_BUILTIN_ERRORS = {
    name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)
}
_SHARED_CLASSES: dict[str, Any] = {**_TYPES, **_BUILTIN_ERRORS}
_FORWARDED = {
    **{function.__name__: function for function in (bool, int, float, str, repr, hash, len, iter, next, reversed, abs)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "mul", "truediv")},
    "rmul": lambda value, factor: factor * value,
    "setattr": setattr,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "enter": lambda manager: manager.__enter__(),
}
"""What a `Remote` passes on to its object, by the name of the special method. There is no `contains`: Python then
iterates, and compares on the asking side."""
_BETWEEN_REMOTES = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "add", "sub")}
"""These are passed on only if both operands are remote. A plain operand may be the value that the test expects."""


class Remote:
    """Stands for an object in the other process. It is never equal to plain data."""

    __slots__ = ("_remote_peer",)

    def __init__(self, peer: Peer) -> None:
        object.__setattr__(self, "_remote_peer", peer)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._remote_peer.ask("call", self, list(keywords), *arguments, *keywords.values())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):  # libraries probe for such hooks, and obey
            raise AttributeError(name)
        return self._remote_peer.ask("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Remote):
            return NotImplemented
        return self is other or self._remote_peer.ask("equal", self, other) is True

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._remote_peer.ask("exit", self, kind, None)  # It sees no message, and cannot swallow a failed assert.

    def __deepcopy__(self, memo: Any) -> Any:
        return self._remote_peer.ask("deepcopy", self)


def _special_method(name: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any) -> Any:
        if name in _BETWEEN_REMOTES and not isinstance(arguments[0], Remote):
            return NotImplemented
        return self._remote_peer.ask(name, self, *arguments)

    return method


for _name in (*_FORWARDED, *_BETWEEN_REMOTES):
    setattr(Remote, f"__{_name}__", _special_method(_name))


def _call(function: Any, keyword_names: list[str], *values: Any) -> Any:
    """Call with `values`, the last of which are keyword arguments."""
    positional = len(values) - len(keyword_names)
    return function(*values[:positional], **{name: values[positional + n] for n, name in enumerate(keyword_names)})


def _equal(first: Any, second: Any) -> bool:
    try:
        equals_anything = bool(first == object())
    except Exception:  # its `__eq__` takes the other's class for granted
        equals_anything = False
    return bool(first == second) and not equals_anything


OPERATIONS: dict[str, Any] = {
    **_FORWARDED,
    **_BETWEEN_REMOTES,
    "call": _call,
    "getattr": getattr,
    "equal": _equal,
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
    "deepcopy": lambda value: __import__("copy").deepcopy(value),
}
"""All that a `Remote` may ask."""


class Peer:
    """One end of the pipes. It does `operations` for the other end, and ends its process if that end is gone."""

    def __init__(self, reading: int, writing: int, operations: dict[str, Any]) -> None:
        self._reader, self._writer = os.fdopen(reading, "rb"), os.fdopen(writing, "wb")
        self._operations = operations
        self._ours: list[Any] = []
        """The objects that the other side can name, by their position here."""
        self._theirs: dict[int, Any] = {}
        """What stands for each of the other side's objects."""
        self._references: dict[int, Any] = {}
        """How each object in those two is written, by its `id`."""
        self._mirror = Mirror(lambda value: encode_content(value, self._reference_to), self._decode)

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other side do something, and return or raise what came of it."""
        self._send("ask", self._encode((operation, arguments)))
        kind, outcome = self.answer_questions()
        if kind == "argument":
            return arguments[outcome]
        if kind == "returned":
            return outcome
        error_class, error_arguments = outcome
        if not issubclass(error_class, Exception) or (issubclass(error_class, StopIteration) and operation != "next"):
            raise RuntimeError("a call raised StopIteration")  # which would end a test's `map` early and in silence
        error = error_class.__new__(error_class)
        error.args = error_arguments
        raise error

    def answer_questions(self) -> tuple[str, Any]:
        """Answer the other side until it sends an answer of its own, and return that."""
        while (message := self._receive())[0] == "ask":
            answer = self._attempt(*message[1])
            del message  # so that the mirror can let go of the arguments
            self._send(*answer)
        return message

    def _attempt(self, operation: str, arguments: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            result = self._operations[operation](*arguments)
            for position, argument in enumerate(arguments):
                if result is argument:  # so that `assert same(text) is text` holds
                    return "argument", position
            return "returned", self._encode(result)
        except Exception as error:
            return "raised", self._encode((type(error), error.args))

    def _send(self, kind: str, encoded: Any) -> None:
        message = [kind, encoded, *self._mirror.changes()]
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            os._exit(1)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, encoded, contents, unused = json.loads(self._reader.readline())
            self._mirror.apply(contents)
            value = self._decode(encoded)
            for key in unused:
                self._mirror.forget(key)
        except Exception:  # An exception could be caught by a test that expects one, which would then pass.
            os._exit(1)
        return kind, value

    def _encode(self, value: Any) -> Any:
        return encode(value, self._reference_to)

    def _decode(self, encoded: Any) -> Any:
        return decode(encoded, self._referred_to)

    def _reference_to(self, value: Any) -> Any:
        if is_mutable(value):
            return ["mirrored", self._mirror.key_of(value)]
        if isinstance(value, types.CoroutineType):
            return ["coroutine", self._reference_to(functools.partial(_run_coroutine, value))]
        is_class = isinstance(value, type)
        if is_class and value in _SHARED_CLASSES.values():
            return ["class", value.__name__]
        if id(value) not in self._references:
            self._ours.append(value)
            reference = ["mine", len(self._ours) - 1]
            if is_class and issubclass(value, Exception):  # `except` needs a real class, so the other side makes one
                base = next(base for base in value.__bases__ if issubclass(base, Exception))
                reference += [value.__module__, value.__name__, self._reference_to(base)]
            self._references[id(value)] = reference
        return self._references[id(value)]

    def _referred_to(self, kind: str, parts: list[Any]) -> Any:
        key, *error_class = parts
        if kind == "class":
            return _SHARED_CLASSES[key]
        if kind == "mirrored":
            return self._mirror.containers[key]
        if kind == "coroutine":
            return _as_coroutine(key)
        if kind == "yours":
            return self._ours[key]
        if key not in self._theirs:
            self._theirs[key] = _error_class(*error_class) if error_class else Remote(self)
            self._references[id(self._theirs[key])] = ["yours", key]
        return self._theirs[key]


def _error_class(module: str, name: str, base: type) -> type:
    """Return the standard library's own class, such as `JSONDecodeError`, or else a new one with that name and base."""
    if not issubclass(base, Exception):
        raise TypeError("only an exception's class is copied")
    package = module.partition(".")[0]
    # Not unittest's, of which `SkipTest` would pass a test.
    is_shared = package in getattr(sys, "stdlib_module_names", ()) and package != "unittest"
    known = getattr(sys.modules.get(module), name, None) if is_shared else None
    return known if isinstance(known, type) and issubclass(known, Exception) else type(name, (base,), {})


async def _as_coroutine(run: Remote) -> Any:
    """Stand for the other side's coroutine, which runs to its end when this one is awaited."""
    return run()


@functools.cache
def _event_loop() -> Any:
    return __import__("asyncio").new_event_loop()


def _run_coroutine(coroutine: Any) -> Any:
    return _event_loop().run_until_complete(coroutine)
