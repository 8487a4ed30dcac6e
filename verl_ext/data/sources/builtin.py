"""The generators that come with the package, named `builtin://NAME/SPLIT`."""

from verl_ext.core.errors import UserError
from verl_ext.data.sources.addition import Addition
from verl_ext.data.sources.base import SourceContext, TaskSource
from verl_ext.data.sources.lookup import Lookup

_GENERATORS = {"addition": Addition, "lookup": Lookup}


def open_builtin(entry: str, context: SourceContext) -> list[TaskSource]:
    known = {f"builtin://{name}/{split}": name for name in _GENERATORS for split in ("train", "validation")}
    if entry not in known:
        raise UserError(f"There is no data set '{entry}'. The built-in ones: {', '.join(known)}.")
    return [_GENERATORS[known[entry]](entry, validation=entry.endswith("/validation"))]
