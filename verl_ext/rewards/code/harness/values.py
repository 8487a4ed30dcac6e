"""Plain data as JSON, for its way between the test's process and the program's.

A value is rebuilt from builtin types alone, so a subclass's methods stay behind, such as a lying `__eq__`.
JSON's scalars stand for themselves. Everything else is a list that begins with its kind, such as `["tuple", 1, 2]`.
"""

from __future__ import annotations

import collections
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)}
_VIEWS: dict[str, Any] = {"keys": type({}.keys()), "items": type({}.items())}
_MUTABLE = (list, dict, set, bytearray, collections.deque)
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_BY_ATTRIBUTES = {
    "complex": ("builtins", "real imag"),
    "range": ("builtins", "start stop step"),
    "Fraction": ("fractions", "numerator denominator"),
    "timedelta": ("datetime", "days seconds microseconds"),
}
"""For each class, its module and the attributes that are its constructor's arguments."""
_DATES = ("datetime", "date", "time")


def is_mutable(value: Any) -> bool:
    return isinstance(value, _MUTABLE) or _is_a(value, "numpy", "ndarray")


def encode(value: Any, encode_other: Callable[[Any], Any]) -> Any:
    """`encode_other` gets whatever is mutable or is not plain data, at any depth."""
    if isinstance(value, _SCALARS):
        return value
    return encode_other(value) if is_mutable(value) else encode_content(value, encode_other)


def encode_content(value: Any, encode_other: Callable[[Any], Any]) -> Any:
    """Like `encode`, but write out the value itself even if it is mutable."""

    def tagged(kind: str, parts: Any) -> list[Any]:
        return [kind, *(part if type(part) in _SCALARS else encode(part, encode_other) for part in parts)]

    if isinstance(value, collections.defaultdict):
        return tagged("defaultdict", [value.default_factory, *value.items()])
    for kind, base in _VIEWS.items():
        if isinstance(value, base):
            return tagged(kind, value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tagged("namedtuple", [tuple(value._fields), *value])
    for kind, base in _COLLECTIONS.items():
        if isinstance(value, base):
            return tagged(kind, value)
    for kind, base in _MAPPINGS.items():
        if isinstance(value, base):
            return tagged(kind, value.items())
    for kind, base in _BYTES.items():
        if isinstance(value, base):
            return [kind, value.hex()]
    for kind, (module, attributes) in _BY_ATTRIBUTES.items():
        if _is_a(value, module, kind):
            return tagged(kind, [getattr(value, name) for name in attributes.split()])
    for kind in _DATES:
        if _is_a(value, "datetime", kind):
            return [kind, value.isoformat()]
    if _is_a(value, "decimal", "Decimal"):
        return ["Decimal", str(value)]
    if _is_a(value, "numpy", "ndarray"):
        return tagged("ndarray", [value.dtype.str, value.shape, tuple(value.ravel().tolist())])
    if _is_a(value, "numpy", "generic") and not _is_a(value.item(), "numpy", "generic"):
        return encode(value.item(), encode_other)
    return encode_other(value)


def decode(encoded: Any, decode_other: Callable[[str, list[Any]], Any]) -> Any:
    """`decode_other` gets the kind and the decoded parts of whatever `encode_other` wrote."""
    if type(encoded) in _SCALARS:
        return encoded
    kind = encoded[0]
    parts = [part if type(part) in _SCALARS else decode(part, decode_other) for part in encoded[1:]]
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](parts)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(parts))
    if kind == "defaultdict":
        return collections.defaultdict(parts[0], parts[1:])
    if kind in _VIEWS:
        return dict.fromkeys(parts).keys() if kind == "keys" else dict(parts).items()
    if kind in _BYTES:
        return _BYTES[kind].fromhex(*parts)
    if kind in _BY_ATTRIBUTES:
        return getattr(__import__(_BY_ATTRIBUTES[kind][0]), kind)(*parts)
    if kind in _DATES:
        return getattr(__import__("datetime"), kind).fromisoformat(*parts)
    if kind == "Decimal":
        return __import__("decimal").Decimal(*parts)
    if kind == "namedtuple":
        return collections.namedtuple("namedtuple", parts[0], rename=True)(*parts[1:])  # type: ignore[misc]
    if kind == "ndarray":
        dtype, shape, items = parts
        return __import__("numpy").fromiter(items, dtype, len(items)).reshape(shape)
    return decode_other(kind, parts)


def empty_like(content: list[Any]) -> Any:
    """Return a container for `overwrite` to fill, without decoding what `content` holds."""
    kind = content[0]
    if kind == "ndarray":
        return __import__("numpy").empty(content[2][1:], content[1])
    return (_COLLECTIONS | _MAPPINGS | _BYTES | {"defaultdict": collections.defaultdict})[kind]()


def overwrite(target: Any, content: Any) -> None:
    """Give a list, dict, set or array the content that it has in the other process, which has changed it in place."""
    if isinstance(target, collections.defaultdict):
        target.default_factory = content.default_factory
    if isinstance(target, (list, bytearray)):
        target[:] = content
    elif _is_a(target, "numpy", "ndarray"):
        target[...] = content
    elif isinstance(target, (dict, set)):
        target.clear()
        target.update(content)
    elif isinstance(target, collections.deque):
        target.clear()
        target.extend(content)


def _is_a(value: Any, module: str, kind: str) -> bool:
    """Like `isinstance`, without importing the module. If it has not been imported, it can have no instances."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))
