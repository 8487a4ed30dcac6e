"""Conversions between nested settings and flat ones, whose keys are dotted."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from verl_ext.config.schema import Config, Section

Flat = dict[str, Any]


def _fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(_fields(Config))
"""Every key of the schema, with its declaration."""


def flatten(
    tree: Mapping[str, Any],
    is_leaf: Callable[[str], bool] = FIELDS.__contains__,
    keep_empty: bool = False,
    prefix: str = "",
) -> Flat:
    """Turn nested sections into dotted keys.

    A dict stays whole if `is_leaf` accepts its key. By default those are the schema's keys, such as `override_config`.
    Any other empty dict is dropped, unless `keep_empty` is set.
    """
    flat: Flat = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and not is_leaf(key) and (value or not keep_empty)
        flat |= flatten(value, is_leaf, keep_empty, f"{key}.") if is_section else {key: value}
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return tree


def settings_of(config: Config) -> Flat:
    return flatten(config.model_dump(mode="json"))
