"""The generators that come with the package, named `builtin://NAME/SPLIT`."""

from collections.abc import Callable
from functools import partial

from verl_ext.core.errors import UserError
from verl_ext.data.sources.addition import Addition
from verl_ext.data.sources.base import SourceContext, TaskSource
from verl_ext.data.sources.lookup import Lookup
from verl_ext.data.sources.pictures import Pictures

_GENERATORS: dict[str, Callable[[str], TaskSource]] = {
    **{
        f"builtin://{name}/{split}": partial(generator, validation=split == "validation")
        for name, generator in {"addition": Addition, "lookup": Lookup}.items()
        for split in ("train", "validation")
    },
    **{f"builtin://pictures/{split}": partial(Pictures, split=split) for split in Pictures.SPLITS},
}


def open_builtin(entry: str, context: SourceContext) -> list[TaskSource]:
    if entry not in _GENERATORS:
        raise UserError(f"There is no data set '{entry}'. The built-in ones: {', '.join(_GENERATORS)}.")
    return [_GENERATORS[entry](entry)]
