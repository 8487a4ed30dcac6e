"""Reaching a library's private name, with a clear error if a release has dropped it."""

from importlib.metadata import packages_distributions, version
from operator import attrgetter
from typing import Any

from verl_ext.core.errors import RunError


def private(owner: object, name: str, library: str) -> Any:
    """Return an attribute, which may be dotted. A missing one raises `RunError`, which no probe takes for a misfit."""
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        package = packages_distributions()[library][0]
        raise RunError(
            f"verl-ext needs `{name}` of {library}, and {package} {version(package)} does not have it. "
            "Install the version that constraints.txt names."
        ) from None
