"""A user's function that was passed from Python: a plain function, a lambda, a closure or any other callable."""

import functools
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import cloudpickle

from verl_ext.core.errors import UserError
from verl_ext.core.redaction import without_known_secrets
from verl_ext.user_code.digests import definition_of, json_digest
from verl_ext.user_code.source import is_user_defined

OBJECT_SCHEME = "python://"
"""The prefix of the name that stands for an object in the config, which can hold only text."""


class UserObject:
    """Wraps a callable, or a dict of them, so that plain pickle can send it to other processes, by way of cloudpickle.

    `load` returns the callable itself in the process that wrapped it, and a copy in any other.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] | None = function
        self._name = getattr(function, "__qualname__", type(function).__qualname__)
        self._import_path = sys.path  # a worker needs it to find the modules that the callable refers to
        definition = definition_of(function)  # taken now, since a call may change the values that it refers to
        self.digest = json_digest(without_known_secrets(definition))
        """Changes with the code and the values that it refers to, but not with comments, location or a secret."""
        self.digest_with_secrets = json_digest(definition)
        """Also changes with a secret. It is never stored; `checkpoint.migrations` compares it."""

    def __str__(self) -> str:
        return self._name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None, "_pickled": self._pickled}

    def load(self) -> Callable[..., Any]:
        if self._function is None:
            sys.path += [folder for folder in self._import_path if folder not in sys.path]
            try:
                self._function = pickle.loads(self._pickled)
            except Exception as error:
                raise UserError(f"{self} cannot be loaded in a worker: {error}. Install that on every node.") from None
        return self._function

    @functools.cached_property
    def _pickled(self) -> bytes:
        """The pickled callable. Its own module goes in by value if possible, since other nodes may lack the file."""
        callables = self._function.values() if isinstance(self._function, Mapping) else [self._function]
        # This fails if a module holds a lock, say. It is then pickled by name, for a worker to import.
        with ExitStack() as registered, suppress(TypeError, pickle.PicklingError):
            for module in (sys.modules.get(getattr(each, "__module__", "")) for each in callables):
                by_value = cloudpickle.list_registry_pickle_by_value()
                if module and is_user_defined(module) and module.__name__ not in by_value:
                    cloudpickle.register_pickle_by_value(module)
                    registered.callback(cloudpickle.unregister_pickle_by_value, module)
            return cloudpickle.dumps(self._function)
        try:
            return cloudpickle.dumps(self._function)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"{self} cannot be sent to another process: {error}. Create such objects inside the function, or keep "
                "it in this process with trainer.runtime=local and reward.num_workers=0 (for a tool or an episode "
                "function, actor_rollout_ref.rollout.agent.in_process=true)."
            ) from None
