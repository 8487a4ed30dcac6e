"""Opens a data set on the Hugging Face hub, named `hub://OWNER/NAME[/SUBSET][/SPLIT][@REVISION]`.

The revision is first resolved to a commit, and only that commit is read, from the hub or from the cache.
"""

import re
from typing import TYPE_CHECKING, Any

import fsspec

from verl_ext.core.errors import UserError
from verl_ext.data.image_cells import Folder
from verl_ext.data.sources.base import SourceContext, TaskSource
from verl_ext.data.sources.objects import read_object

if TYPE_CHECKING:
    from verl_ext.data.sources.hub_repository import HubRepository

_ENTRY = re.compile(r"hub://(?P<repository>\w[\w.-]*/\w[\w.-]*)(?P<path>(?:/[^/@]+){0,2})/?(?:@(?P<revision>\S+))?")
_SLICE = re.compile(r"\[(?:-?\d+%?)?:(?:-?\d+%?)?\]$")
"""The slice at the end of a split, such as `[:100]` or `[10%:20%]`."""
_GUESSED_TYPES = {"json": r"timestamp\[|extension<arrow\.json>", "csv": "int|double|bool"}
"""By file format, the Arrow types that `datasets` chooses by guessing what a text means."""
_FORM = "hub://OWNER/NAME[/SUBSET][/SPLIT][@REVISION], as in hub://openai/gsm8k/main/train"


def open_hub(entry: str, context: SourceContext) -> list[TaskSource]:
    if not (parts := _ENTRY.fullmatch(entry)):
        raise UserError(f"Cannot read the name '{entry}'. Write {_FORM}.")
    from verl_ext.data.sources.hub_repository import open_repository, reading_from_hub  # imports `datasets`: slow

    name, revision = parts["repository"], parts["revision"]
    key = f"hub://{name}@{revision or 'main'}"
    pin = f"@{revision}" if revision else ""  # a suggested name must keep it, or it would read other rows
    with reading_from_hub(entry):
        repository = open_repository(name, revision, context.revisions.get(key))
        subset, split = _subset_and_split(repository, parts["path"].split("/")[1:], pin)
        builder = repository.builder(subset)
        split = _checked_split(f"hub://{name}/{subset}", split, repository.splits(builder), pin)
        dataset = repository.load(builder, split)
    context.revisions[key] = repository.commit
    full_name = f"hub://{name}/{subset}/{split}"
    origin = f", from the cache ({repository.offline_reason})" if repository.offline_reason else ""
    context.notes.append(
        f"{entry} has {len(dataset)} rows{origin}. "
        f"To repeat this run after an upload, name {full_name}@{repository.commit}."
    )
    context.notes.extend(f"{full_name}: {note}" for note in _type_notes(dataset))
    # `datasets` stores a column of mixed types as JSON text, which only its Python form decodes.
    has_json = "extension<arrow.json>" in str(dataset.data.schema.types)
    source = read_object(full_name, dataset.to_list() if has_json else dataset)
    source.folder = Folder(f"datasets/{name}@{repository.commit}", fsspec.filesystem("hf"))
    return [source]


def _subset_and_split(repository: "HubRepository", path: list[str], pin: str) -> tuple[str, str | None]:
    """A single word after the data set's name is a subset if there is one of that name, and otherwise a split."""
    subsets = repository.subsets
    subset: str | None
    if len(path) == 2 or (path and path[0] in subsets):
        subset = path[0]
        split = path[1] if len(path) == 2 else None
    else:
        subset = repository.default_subset
        split = path[0] if path else None
    if subset is None or subset not in subsets:
        problem = f"has no subset '{subset}'" if subset else "has several subsets"
        if repository.offline_reason:
            raise UserError(
                f"hub://{repository.name} {problem} in the cache, and {repository.offline_reason}. "
                f"The cache has: {', '.join(subsets)}. For another subset, run once with the hub in reach."
            )
        raise UserError(
            f"hub://{repository.name} {problem}. Choose one of: {', '.join(subsets)}. "
            f"Write it as in hub://{repository.name}/{subsets[0]}/{split or 'train'}{pin}."
        )
    return subset, split


def _checked_split(prefix: str, split: str | None, splits: list[str], pin: str) -> str:
    """Return the split to read. It may be sliced or joined as in `datasets`: `train[:100]`, `train+test`."""
    if split is None and len(splits) == 1:
        return splits[0]
    unknown = [part for part in split.split("+") if _SLICE.sub("", part) not in splits] if split else []
    if split is None or unknown:
        problem = f"has no split '{unknown[0]}'" if unknown else "has several splits"
        raise UserError(
            f"{prefix} {problem}. Choose one of: {', '.join(splits)}. Write it as {prefix}/SPLIT{pin}, or as "
            f"\"'{prefix}/SPLIT[:100]{pin}'\" for its first rows."
        )
    return split


def _type_notes(dataset: Any) -> list[str]:
    """Point out the columns whose values are not what the data set's page or its files show."""
    notes = []
    for column, feature in dataset.features.items():
        if names := getattr(feature, "names", None):
            meanings = ", ".join(f"{number} is '{name}'" for number, name in enumerate(names[:5]))
            notes.append(
                f"'{column}' holds the numbers of class labels ({meanings}{', …' if names[5:] else ''}), and the run "
                "gets the numbers. A data.transform can put the names in their place."
            )
    guessed = _GUESSED_TYPES.get(dataset.info.builder_name)
    if converted := [field.name for field in dataset.data.schema if guessed and re.search(guessed, str(field.type))]:
        notes.append(
            f"the datasets library may have made numbers or dates of text in {', '.join(map(repr, converted))}. "
            "To keep values such as 007 or 2024-01-31 as typed, name the files, as in hf://datasets/OWNER/NAME/FILE."
        )
    return notes
