"""TRL's reward argument `environments`: the environment object of each episode, as the episode left it.

TRL hands over the objects themselves. Here each lives in its episode's process, which has ended by the time that the
group is scored. So the reward gets a copy, of the same class and with all the attributes that can be pickled.
"""

import inspect
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

import cloudpickle

from verl_ext.core.outages import is_transient


@dataclass(frozen=True)
class EnvironmentCopy:
    """An environment's state, pickled in its episode's process. `restore` makes an object of it in another."""

    attributes: dict[str, bytes | None]
    """None for one that cannot be pickled, such as a connection."""
    properties: dict[str, bytes | None]
    """The values of the properties. They are taken only if an attribute is lost, since they may need that one."""
    pickled_class: bytes | None
    """None if the class is the factory itself."""
    name: str | None = None
    """The factory's name, if the run has several."""

    @classmethod
    def of(cls, environment: Any, factory: Callable[[], Any], name: str | None = None) -> "EnvironmentCopy":
        attributes, properties = _pickled_attributes(environment), {}
        if None in attributes.values():
            properties = {key: _pickled(value) for key, value in _property_values(environment).items()}
            attributes = _pickled_attributes(environment)  # A property may have stored its result.
        return cls(attributes, properties, None if type(environment) is factory else _pickled(type(environment)), name)

    def restore(self, factory: Callable[[], Any]) -> Any:
        """Return the copy. `factory` is the user's class or function, whose loading imports what the pickles name."""
        original = pickle.loads(self.pickled_class) if self.pickled_class else factory
        base: Any = original if inspect.isclass(original) else object
        values = _unpickled(self.attributes | self.properties)
        lost = (self.attributes | self.properties).keys() - values.keys()

        def missing(copy: Any, name: str) -> Any:
            if name in lost:
                raise AttributeError(
                    f"The environment's '{name}' cannot be copied to the reward. Read it in get_reward() or in a "
                    "property, which run in the episode's process."
                )
            return getattr(base, "__getattr__", object.__getattribute__)(copy, name)

        members = {name: _constant(values.pop(name)) for name in self.properties if name in values}
        members |= {
            "__getattr__": missing,
            "__del__": lambda copy: None,  # The original has released what there was to release.
            "__deepcopy__": lambda copy, memo: copy,  # Each call of a reward gets a new copy already.
        }
        copy: Any = object.__new__(type(base.__name__, (base,), members))
        for name, value in values.items():
            object.__setattr__(copy, name, value)
        return copy


def _pickled(value: Any) -> bytes | None:
    with suppress(Exception):  # Objects refuse with whatever error they like.
        return cloudpickle.dumps(value)
    return None


def _unpickled(pickles: dict[str, bytes | None]) -> dict[str, Any]:
    """Load those that can be loaded. Some objects pickle, and fail only then."""
    values = {}
    for name, pickled in pickles.items():
        with suppress(Exception):
            values[name] = pickle.loads(pickled or b"")
    return values


def _pickled_attributes(environment: Any) -> dict[str, bytes | None]:
    members = inspect.getmembers(type(environment), lambda member: isinstance(member, MemberDescriptorType))
    slots = {name: getattr(environment, name) for name, _ in members if hasattr(environment, name)}
    return {name: _pickled(value) for name, value in (slots | getattr(environment, "__dict__", {})).items()}


def _property_values(environment: Any) -> dict[str, Any]:
    """Read the public properties. One that raises is left out, since the reward may not need it."""
    values = {}
    for name, _ in inspect.getmembers(type(environment), lambda member: isinstance(member, property | cached_property)):
        try:
            if not name.startswith("_"):
                values[name] = getattr(environment, name)
        except Exception as error:
            if is_transient(error):
                raise
    return values


def _constant(value: Any) -> Any:
    return property(lambda copy: value)
