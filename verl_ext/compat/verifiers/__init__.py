"""verifiers' environments. The package is an optional dependency, which only the modules in this folder import."""

import importlib.util

from verl_ext.core.errors import UserError

SCHEME = "verifiers"
"""What stands before `://ID` in a list of files. It is also the name of the episode function that plays such rows."""
TASK = "verifiers_task"
"""The field of a row's `extra_info` that holds the task's data, as JSON text."""
TASKSET = "verifiers_taskset"
"""The field that holds the entry from which the row came."""


def require_package() -> None:
    package = importlib.util.find_spec("verifiers")
    if not (package and package.submodule_search_locations and importlib.util.find_spec("verifiers.v1")):
        raise UserError("verifiers' environments need that package, 0.4. Run: pip install 'verifiers>=0.4,<0.5'")
