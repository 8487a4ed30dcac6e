"""Digests of users' code, which checkpoints store. A change to what is computed here needs a migration.

Neither pickle nor source text can identify a Python object. A pickle holds line numbers and names a module's function
without its code, and a function that was typed at a prompt has no source. So `definition_of` walks the object.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from verl_ext.user_code.source import is_user_defined


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def definition_of(value: Any, parents: tuple[Any, ...] = (), used_names: frozenset[str] = frozenset()) -> Any:
    """Describe an object as nested lists of text, which are equal in every process that defines it in the same way.

    A user's function counts by its bytecode and the values that it refers to, and a library's by its name.
    `parents` are the objects that lead to this one, which guards against cycles. `used_names` are the names in the
    function that refers to it: of a user's module, only those attributes count.
    """
    if any(value is parent for parent in parents):
        return "itself"

    def definitions(*parts: Any, used_names: frozenset[str] = frozenset()) -> list[Any]:
        return [definition_of(part, (*parents, value), used_names) for part in parts]

    match value:
        case Mapping():
            return sorted((definitions(*item) for item in value.items()), key=json.dumps)
        case set() | frozenset():
            return sorted(definitions(*value), key=json.dumps)
        case list() | tuple():
            return definitions(*value)
        case CodeType():
            return [value.co_code.hex(), *definitions(value.co_names, value.co_varnames, value.co_consts)]
        case FunctionType() if is_user_defined(value):
            names = frozenset(_names_in(value.__code__))
            referred = [cell.cell_contents for cell in value.__closure__ or ()]
            referred += [value.__globals__[name] for name in sorted(names) if name in value.__globals__]
            return definitions(value.__code__, value.__defaults__, value.__kwdefaults__, *referred, used_names=names)
        case MethodType():
            return definitions(value.__func__, value.__self__)
        case functools.partial():
            return definitions(value.func, value.args, value.keywords)
        case ModuleType() if is_user_defined(value):
            return definitions({name: member for name, member in vars(value).items() if name in used_names})
        case type() if is_user_defined(value):
            members = {name: member for name, member in vars(value).items() if name[0] != "_" or callable(member)}
            return definitions(value.__bases__, members)
        case ModuleType() | type() | FunctionType():
            return [value.__name__, *definitions(getattr(value, "__wrapped__", None))]
        case re.Pattern():
            return definitions(value.pattern, value.flags)
    if wrapped := getattr(value, "__wrapped__", None) or getattr(value, "fget", None):  # a cached function, a property
        return definitions(wrapped)
    if hasattr(value, "tolist"):  # an array's repr leaves values out
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if is_user_defined(type(value)) and hasattr(value, "__dict__"):
        return definitions(type(value), vars(value))
    if isinstance(value, str | bytes):
        return repr(value)
    return re.sub(r"0x[0-9a-f]+", "", repr(value))  # without memory addresses, which differ between processes


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that the code uses, including those of functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
