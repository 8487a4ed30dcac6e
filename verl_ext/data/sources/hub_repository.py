"""One commit of a hub data set, read through `datasets` or, without the hub, from that library's cache.

Left to itself, `datasets` falls back on the newest cached copy whatever revision was asked for. So the commit is
resolved here, and the cache is read only at that commit.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import datasets
from datasets.naming import camelcase_to_snakecase
from datasets.packaged_modules.cache.cache import Cache
from huggingface_hub import HfApi, errors

from verl_ext.core.errors import UserError

TIMEOUT_S = 10
"""How long the hub may take to answer the first request, before the cache is used instead."""


class HubRepository:
    """A data set on the hub at one commit. `datasets` runs no code of the data set's, and finds the token itself."""

    offline_reason: str | None = None
    """Why the hub is not used, in a `CachedRepository`."""

    def __init__(self, name: str, commit: str) -> None:
        self.name, self.commit = name, commit
        self._path = f"hf://datasets/{name}"  # the bare name would mean a local folder, if there is one

    @cached_property
    def subsets(self) -> list[str]:
        return datasets.get_dataset_config_names(self._path, revision=self.commit)

    @property
    def default_subset(self) -> str | None:
        if len(self.subsets) == 1:
            return self.subsets[0]
        return datasets.get_dataset_default_config_name(self._path, revision=self.commit)

    def builder(self, subset: str) -> Any:
        """Return the `datasets.DatasetBuilder` of a subset, without downloading its rows."""
        builder = datasets.load_dataset_builder(self._path, subset, revision=self.commit)
        if builder.hash != self.commit:  # the library has met an error, and taken another commit from its cache
            raise ConnectionError("the hub stopped answering")
        return builder

    def splits(self, builder: Any) -> list[str]:
        return list(map(str, builder.config.data_files or builder.info.splits))

    def load(self, builder: Any, split: str) -> datasets.Dataset:
        builder.download_and_prepare()
        return builder.as_dataset(split=split)


class CachedRepository(HubRepository):
    """The subsets of one commit that `datasets` has prepared earlier. It makes no request."""

    def __init__(self, name: str, commit: str, offline_reason: str) -> None:
        super().__init__(name, commit)
        self.offline_reason = offline_reason
        self._versions = {folder.parts[-3]: folder.parts[-2] for folder in _cached(name) if folder.name == commit}
        self.subsets = sorted(self._versions)

    @property
    def default_subset(self) -> str | None:
        if len(self.subsets) == 1:
            return self.subsets[0]
        return "default" if "default" in self.subsets else None

    def builder(self, subset: str) -> Any:
        short_name, version = self.name.partition("/")[2], self._versions[subset]
        return Cache(repo_id=self.name, dataset_name=short_name, config_name=subset, version=version, hash=self.commit)


def open_repository(name: str, revision: str | None, pinned: str | None) -> HubRepository:
    """Find the commit to read. `pinned` is the one that this run has read before, if any."""
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or each load is reported to a host that is not the hub
    api = HfApi()
    wanted = pinned or revision
    try:
        # This only tests that the hub answers in time, since `resolve_revision` takes no timeout.
        api.dataset_info(name, revision=wanted, timeout=TIMEOUT_S, expand=["sha"])
        commit = api.resolve_revision(name, repo_type="dataset", revision=wanted).resolved
        if not datasets.config.HF_HUB_OFFLINE:
            return HubRepository(name, commit)
        reason = "offline mode is on"
    except errors.RevisionNotFoundError:
        if not pinned:
            references = api.list_repo_refs(name, repo_type="dataset")
            known = ", ".join(reference.name for reference in [*references.branches, *references.tags])
            raise UserError(
                f"hub://{name} has no revision '{revision}'. End the name with @ and a commit, or one of: {known}. "
                "The subset and the split go before the @."
            ) from None
        reason = "the hub no longer has the commit that this run began with"
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"The hub has no data set '{name}' that you may read. Check the name. For a private or gated one, get "
            "access on its page, and set HF_TOKEN or run `hf auth login`."
        ) from None
    except errors.OfflineModeIsEnabled:
        reason = "offline mode is on"
    except Exception as error:  # the HTTP client, and so the type of its errors, differs between versions
        reason = f"the hub cannot be reached: {_first_line(error)}"
    with suppress(errors.RevisionResolutionError):
        commit = api.resolve_revision(name, repo_type="dataset", revision=wanted, local_files_only=True).resolved
        if (repository := CachedRepository(name, commit, reason)).subsets:
            return repository
    copies = ", ".join(sorted(f"hub://{name}/{folder.parts[-3]}@{folder.name}" for folder in _cached(name)))
    raise UserError(
        f"hub://{name}@{wanted or 'main'} is not in the cache, and {reason}. "
        f"The cache has {copies or 'no copy of it'}. Name a cached commit in full, run once with the hub in reach, "
        "or set HF_HOME to a cache that has it."
    )


@contextmanager
def reading_from_hub(entry: str) -> Iterator[None]:
    """Turn any failure of the libraries into a message that names the entry."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each file format and each layer of the libraries has its own exceptions
        cause = _first_line(error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error)
        advice = "Check that the hub is in reach, and that the data set loads in `datasets`."
        if "scripts are no longer supported" in cause:
            advice = f"Its code is never run. Try the hub's own export: {entry.partition('@')[0]}@refs/convert/parquet."
        elif "gated" in cause:
            advice = "Get access on its page, and set HF_TOKEN or run `hf auth login`."
        raise UserError(f"Cannot read {entry}: {cause}. {advice}") from None


def _cached(name: str) -> list[Path]:
    """Return the folders of a data set's prepared copies. Each ends in `SUBSET/VERSION/COMMIT`."""
    owner, _, short_name = name.partition("/")
    root = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / f"{owner}___{camelcase_to_snakecase(short_name)}"
    return [file.parent for file in sorted(root.glob("*/*/*/dataset_info.json")) if not file.parent.suffix]


def _first_line(error: BaseException | None) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
