"""Looking up the private names of other libraries, so that one which a new release has dropped is a clear error."""

import importlib
from importlib.metadata import version
from typing import Any

from verl_ext.core.errors import UserError


def private_attribute(owner: Any, name: str, package: str) -> Any:
    """Return `owner.name`, where `owner` is an object or a module's dotted name, and belongs to `package`.

    >>> private_attribute("numpy", "__name__", "numpy")
    'numpy'
    """
    try:
        return getattr(importlib.import_module(owner) if isinstance(owner, str) else owner, name)
    except (AttributeError, ImportError):
        label = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
        raise UserError(
            f"verl-ext needs {label}.{name}, which {package} {version(package)} does not have. "
            f"Install a version of {package} that verl-ext supports; `pip check` names the range."
        ) from None
