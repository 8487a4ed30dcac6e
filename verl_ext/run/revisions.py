"""Pinning each hub model to one commit, so that an upload cannot give two workers, or a resume, different models."""

from typing import Any

from verl_ext.checkpoint.manifest import Identity
from verl_ext.config.changes import MODEL_PATHS, TEACHERS
from verl_ext.config.secrets import reconciled
from verl_ext.core.hub import current_revision


def model_names(settings: dict[str, Any]) -> dict[str, str]:
    """Return the name of each model in the settings, by its config key."""
    teachers = {f"{TEACHERS}.{key}": name for key, name in settings.get(TEACHERS, {}).items()}
    return {key: settings[key] for key in MODEL_PATHS if settings.get(key)} | teachers


def pinned_revisions(names: dict[str, str], earlier: Identity | None) -> dict[str, str]:
    """Return each hub model's commit, by name. On a resume, a model keeps the commit that it had before."""
    revisions = {}
    if earlier:
        before = model_names(earlier.settings)
        for key, name in names.items():
            # A stored name has its secrets hidden, so it must be reconciled before it is compared.
            if key in earlier.revisions and reconciled(before[key], name) == name:
                revisions[name] = earlier.revisions[key]
    found = {name: current_revision(name) for name in set(names.values()) - revisions.keys()}
    return revisions | {name: revision for name, revision in found.items() if revision}
