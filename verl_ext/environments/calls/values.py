"""Reading an argument's value from text: as JSON, as a Python literal, or as its schema demands."""

import ast
import json
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator
from referencing import Registry

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ALL_TYPES = frozenset(_TYPE_NAMES.values())
_PYTHON_WORDS = ("None", "True", "False")


def read_json(text: str) -> Any:
    """Parse JSON, allowing raw line breaks in strings, but not NaN or Infinity. Raises only `ValueError`."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not JSON")
        return value

    try:
        return json.loads(text, strict=False, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def end_of_json(text: str, start: int) -> int | None:
    """Return where the JSON value that begins at `start` ends, or None if there is no valid one."""
    after_spaces = len(text) - len(text[start:].lstrip())
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, after_spaces)[1]
    return None


def write_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def read_python(text: str) -> Any:
    """Parse a Python literal that JSON could hold too, such as `{'a': None}`. Raises only `ValueError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, such as `\d`
            return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError(f"{text:.80} is not a literal") from None


def validator_of(schema: dict[str, Any]) -> Draft202012Validator:
    """Return a validator that, unlike the default one, fetches no `$ref` from the network."""
    return Draft202012Validator(schema, registry=Registry())


def parameter_schemas(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of each parameter, by its name, from the schema of a tool's arguments."""
    parameters: dict[str, Any] = {}
    for part in _parts(schema, schema, seen=()):
        if isinstance(properties := part.get("properties"), dict):
            for name, parameter in properties.items():
                parameters[name] = {"anyOf": [parameters[name], parameter]} if name in parameters else parameter
    return parameters


def typed_value(text: str, name: str, schema: dict[str, Any], writes_python: bool) -> Any:
    """Return the reading of a parameter's text that the tool's `schema` allows.

    Strings stand there without quotes, so `42` may be a number or text. If both are allowed, it is the number.
    `writes_python` says that the same holds for `None`, `True` and `['a']`.

    >>> schema = {"properties": {"zip": {"type": ["string", "null"]}}}
    >>> [typed_value(text, "zip", schema, writes_python=True) for text in ("40213", "None")]
    ['40213', None]
    """
    parameter = parameter_schemas(schema).get(name, schema.get("additionalProperties"))
    types = _allowed_types(parameter, schema, seen=())
    if "string" not in types:
        # A value of the wrong type is converted too, so that the tool's check can say what is wrong with it.
        is_boolean = text.strip().lower() in ("true", "false")
        return next(_literals(text.strip().lower() if is_boolean else text.strip(), with_python=True), text)
    if text != text.strip():
        return text
    for value in _literals(text, writes_python):
        if isinstance(value, str) or _TYPE_NAMES[type(value)] not in types:
            continue
        if value is None or _is_valid(value, parameter, schema) or not _is_valid(text, parameter, schema):
            return value
    return text


def _literals(text: str, with_python: bool) -> Iterator[Any]:
    with suppress(ValueError):
        yield read_json(text)
    if with_python and (text in _PYTHON_WORDS or text.startswith(("[", "{"))):
        with suppress(ValueError):
            yield read_python(text)


def _is_valid(value: Any, parameter: Any, root: dict[str, Any]) -> bool:
    try:
        return validator_of(root).evolve(schema=parameter).is_valid(value)
    except Exception:  # A hand-written schema can be wrong in any way. Its types then decide alone.
        return True


def _allowed_types(schema: Any, root: dict[str, Any], seen: tuple[str, ...]) -> frozenset[str]:
    """Return the JSON types that a schema allows. `seen` has the references that led here, to end a circle."""
    if not isinstance(schema, dict):
        return _ALL_TYPES
    types = _declared_types(schema)
    if isinstance(reference := schema.get("$ref"), str):
        if reference in seen:
            return frozenset()
        types &= _allowed_types(_resolve(reference, root), root, (*seen, reference))
    for part in _list_at(schema, "allOf"):
        types &= _allowed_types(part, root, seen)
    for union in filter(None, (_list_at(schema, "anyOf"), _list_at(schema, "oneOf"))):
        types &= frozenset().union(*(_allowed_types(part, root, seen) for part in union))
    return types | {"null"} if schema.get("nullable") else types  # as transformers writes an optional type


def _declared_types(schema: dict[str, Any]) -> frozenset[str]:
    """Return the types that `type`, `enum` and `const` allow. A name that JSON Schema lacks allows any."""
    names = _list_at(schema, "type") or [schema.get("type")]
    types = frozenset(name for name in _ALL_TYPES if name in names) or _ALL_TYPES
    if "number" in types:
        types |= {"integer"}
    if values := [schema["const"]] if "const" in schema else _list_at(schema, "enum"):
        types &= {_TYPE_NAMES.get(type(value), "string") for value in values}
    return types


def _parts(schema: Any, root: dict[str, Any], seen: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Yield a schema, and those that it refers to or combines."""
    if not isinstance(schema, dict):
        return
    yield schema
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        yield from _parts(_resolve(reference, root), root, (*seen, reference))
    for keyword in ("allOf", "anyOf", "oneOf"):
        for part in _list_at(schema, keyword):
            yield from _parts(part, root, seen)


def _resolve(reference: str, root: dict[str, Any]) -> Any:
    """Return what a reference such as `#/$defs/Address` points to, or None if that is not within `root`."""
    document, *path = reference.split("/")
    target: Any = root if document == "#" else None
    for step in path:
        if isinstance(target, list):
            target = {str(index): entry for index, entry in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _list_at(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
