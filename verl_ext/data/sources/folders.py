"""Lists the data files of a folder, if it is certain that they are the shards of one data set."""

import json
import posixpath
import re
from collections.abc import Callable
from typing import Any

from verl_ext.core.errors import UserError
from verl_ext.data.readers.formats import SUFFIX_HINT, format_of

MAX_FOLDER_DEPTH = 3
NOT_DATA = re.compile(r"(^|/)([._]|~\$|(dataset_infos?|dataset_dict|state)\.json$)")
"""Hidden files, markers such as `_SUCCESS`, Office's `~$` lock files, and the metadata of the datasets library."""
SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|test|val(?:id|idation)?|dev|eval)(?![a-z])")
"""A split's name as a word of a file name, as in `train-00001.parquet`."""


def shards(system: Any, folder: str, name: str) -> list[str]:
    """Return the paths of the shards, in order. Refuse a folder that mixes splits, formats or subfolders."""
    folder, name = folder.rstrip("/"), name.rstrip("/")

    def listed(file: str, key: str) -> Any:
        path = f"{folder}/{file}"
        return json.loads(system.cat_file(path)).get(key) if system.isfile(path) else None

    # The datasets library lists what `save_to_disk` wrote. Its caches lie beside the shards.
    if splits := listed("dataset_dict.json", "splits"):
        if len(splits) > 1:
            raise UserError(
                f"{name} holds several splits: {', '.join(splits)}. Name one, as in "
                f"{name}/{'train' if 'train' in splits else splits[0]}, and give another in data.val_files."
            )
        return shards(system, f"{folder}/{splits[0]}", f"{name}/{splits[0]}")
    if saved := listed("state.json", "_data_files"):
        return [f"{folder}/{entry['filename']}" for entry in saved]
    found = (posixpath.relpath(path, folder) for path in system.find(folder, maxdepth=MAX_FOLDER_DEPTH))
    files = sorted(file for file in found if format_of(file)[0] and not NOT_DATA.search(file))
    if not files:
        raise UserError(f"The folder {name} has no {SUFFIX_HINT} file. Check the path.")
    traits: dict[str, Callable[[str], object]] = {
        "subfolders": posixpath.dirname,
        "formats": _extension,
        "splits": _split,
    }
    for trait, trait_of in traits.items():
        if other := next((file for file in files if trait_of(file) != trait_of(files[0])), None):
            example = next((file for file in files if _split(file) == ["train"]), files[0])
            pattern = re.sub(r"\d[^/.]*(?=\.[^/]*$)", "*", example, count=1)  # train-001.csv gives train-*.csv
            raise UserError(
                f"The folder {name} has data in several {trait}, such as {files[0]} and {other}. "
                f"Name the files to use, or give a glob, as in {name}/{pattern}."
            )
    return [f"{folder}/{file}" for file in files]


def _extension(file: str) -> str:
    """Return the extension without that of the compression: `.jsonl` for `a.jsonl.gz`."""
    return posixpath.splitext(posixpath.splitext(file)[0] if format_of(file)[1] else file)[1].lower()


def _split(file: str) -> list[str]:
    return SPLIT.findall(posixpath.basename(file).lower())
