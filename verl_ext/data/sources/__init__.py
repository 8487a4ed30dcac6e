"""Where tasks come from. Each entry of `data.train_files` and `data.val_files` opens as one or more `TaskSource`s."""

from collections.abc import Callable, Iterable, Sequence

from verl_ext.data.sources.base import SourceContext, TaskSource
from verl_ext.data.sources.builtin import open_builtin
from verl_ext.data.sources.files import open_files
from verl_ext.data.sources.hub import open_hub
from verl_ext.data.sources.nemo_gym import open_nemo_gym
from verl_ext.data.sources.reasoning_gym import open_reasoning_gym
from verl_ext.data.sources.seeds import open_seeds
from verl_ext.data.sources.verifiers import open_verifiers

SCHEMES: dict[str, Callable[[str, SourceContext], Sequence[TaskSource]]] = {
    "builtin": open_builtin,
    "hub": open_hub,
    "nemo-gym": open_nemo_gym,
    "reasoning-gym": open_reasoning_gym,
    "seeds": open_seeds,
    "verifiers": open_verifiers,
}
"""By what stands before `://`, the function that opens an entry. Any other entry is a path or an fsspec URL."""


def open_sources(entries: Iterable[str | TaskSource], context: SourceContext) -> list[TaskSource]:
    """Open the entries in the order given. Rows that were handed over from Python are a source already."""
    sources: list[TaskSource] = []
    for entry in entries:
        if isinstance(entry, TaskSource):
            sources.append(entry)
        else:
            scheme, is_url, _ = entry.partition("://")
            sources += SCHEMES.get(scheme if is_url else "", open_files)(entry, context)
    return sources
