"""Lets the test's process and the program's use each other's objects, through a pair of pipes.

Plain data is copied. Any other object stays where it is, and the other side gets a `Remote` that stands for it. Whoever
asks waits for the answer, and meanwhile answers the other side's questions, as when the program calls a test's lambda.
"""

from __future__ import annotations

import builtins
import json
import operator
import os

from verl_ext.rewards.code.harness.values import decode, encode, overwrite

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

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the other side do something, and return or raise what came of it."""
        self._send(["ask", operation, [self._encode(argument) for argument in arguments]])
        kind, outcome, changed = self.answer_questions()
        for position, content in changed:
            overwrite(arguments[position], self._decode(content))
        if kind == "argument":
            return arguments[outcome]
        if kind == "returned":
            return self._decode(outcome)
        error_class, error_arguments = self._decode(outcome)
        if not issubclass(error_class, Exception) or (issubclass(error_class, StopIteration) and operation != "next"):
            raise RuntimeError("a call raised StopIteration")  # which would end a test's `map` early and in silence
        error = error_class.__new__(error_class)
        error.args = error_arguments
        raise error

    def answer_questions(self) -> list[Any]:
        """Answer the other side until it sends an answer of its own, and return that."""
        while (message := self._receive())[0] == "ask":
            _, operation, received = message
            arguments = [self._decode(argument) for argument in received]
            kind, outcome = self._attempt(operation, arguments)
            now = [self._encode(argument) for argument in arguments]
            self._send([kind, outcome, [(n, content) for n, content in enumerate(now) if content != received[n]]])
        return message

    def _attempt(self, operation: str, arguments: list[Any]) -> tuple[str, Any]:
        try:
            result = self._operations[operation](*arguments)
            for position, argument in enumerate(arguments):
                if result is argument:  # so that `assert sort(items) is items` holds
                    return "argument", position
            return "returned", self._encode(result)
        except Exception as error:
            return "raised", self._encode((type(error), error.args))

    def _send(self, message: list[Any]) -> None:
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            os._exit(1)

    def _receive(self) -> list[Any]:
        try:
            return json.loads(self._reader.readline())
        except ValueError:  # An exception could be caught by a test that expects one, which would then pass.
            os._exit(1)

    def _encode(self, value: Any) -> Any:
        return encode(value, self._reference_to)

    def _decode(self, encoded: Any) -> Any:
        return decode(encoded, self._referred_to)

    def _reference_to(self, value: Any) -> Any:
        is_class = isinstance(value, type)
        if is_class and value in _SHARED_CLASSES.values():
            return ["class", value.__name__]
        if id(value) not in self._references:
            self._ours.append(value)
            reference = ["mine", len(self._ours) - 1]
            if is_class and issubclass(value, Exception):  # `except` needs a real class, so the other side makes one
                base = next(base for base in value.__bases__ if issubclass(base, Exception))
                reference += [value.__name__, self._reference_to(base)]
            self._references[id(value)] = reference
        return self._references[id(value)]

    def _referred_to(self, kind: str, parts: list[Any]) -> Any:
        key, *error_class = parts
        if kind == "class":
            return _SHARED_CLASSES[key]
        if kind == "yours":
            return self._ours[key]
        if key not in self._theirs:
            if error_class and not issubclass(error_class[1], Exception):
                raise TypeError("only an exception's class is copied")
            self._theirs[key] = type(error_class[0], (error_class[1],), {}) if error_class else Remote(self)
            self._references[id(self._theirs[key])] = ["yours", key]
        return self._theirs[key]
