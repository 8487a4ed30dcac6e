"""Choosing the checkpoint that a run starts from, checking that it belongs to this run, and preparing the folder."""

import json
import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from verl_ext.checkpoint import names
from verl_ext.checkpoint.manifest import Checkpoint, Damaged, Identity, verify
from verl_ext.checkpoint.ownership import dumps_after, require_inputs_to_stay, require_no_foreign_files
from verl_ext.checkpoint.run_folder import read_run_file, rewind
from verl_ext.config.settings import TrainerSettings
from verl_ext.core.errors import UserError
from verl_ext.core.progress import Progress
from verl_ext.system.durable import write_atomically

MODEL_KEY, KL_KEY = "actor_rollout_ref.model.path", "algorithm.kl_ctrl.kl_coef"
_MAX_BYTES_VERIFIED_ON_DRIVER = 8 << 30
_MOVE_OR_OVERWRITE_ADVICE = "choose another trainer.default_local_dir, or set trainer.overwrite=true to delete it"
_ALSO_ALLOWED = {MODEL_KEY: "model.*", "reward.code": "reward.files", "agent.code": "agent.files"}
"""A key in `trainer.allow_changes` also allows changes to the keys that match its pattern here."""
_RESUME_ADVICE = "To go on with it, set trainer.resume_mode=auto"


class Resume:
    """Decides where a run starts, and where it restarts after a failure. A `start` of None means the base model.

    Only `claim`, `after_worker_failure` and `after_damage` change anything on disk.
    """

    def __init__(self, settings: TrainerSettings, warn: Callable[[str, str], None]) -> None:
        self._settings, self._run_dir, self._warn = settings, settings.run_dir, warn
        self._damage: dict[Path, str] = {}  # what the learner ranks found wrong, by checkpoint folder

    def find_start(self) -> Checkpoint | None:
        """Return the checkpoint that `trainer.resume_mode` chooses, once it has been verified."""
        require_no_foreign_files(self._run_dir)
        if self._settings.resume_mode == "disable":
            return None
        if self._settings.resume_from_path and not self.is_requeued:
            return self.named_start()
        return self._newest_usable()

    @property
    def is_requeued(self) -> bool:
        """True if the folder's run began at the same `trainer.resume_from_path`, and has saved since.

        That happens when a scheduler submits a job again. It must then go on from its own newest checkpoint.
        """
        origin = self._settings.resume_from_path
        return bool(origin and origin == read_run_file(self._run_dir)["origin"] and names.checkpoints(self._run_dir))

    def named_start(self) -> Checkpoint:
        """Return the checkpoint in `trainer.resume_from_path`."""
        folder = Path(self._settings.resume_from_path or "")
        if not folder.is_dir():
            raise UserError(f"trainer.resume_from_path: there is no folder {folder}. Name a global_step_<N> folder.")
        try:
            return self._verified(folder)
        except Damaged as damage:
            raise UserError(
                f"{folder} is damaged or no checkpoint: {damage}. Name another global_step_<N> folder."
            ) from None

    def earlier(self, start: Checkpoint | None) -> Identity | None:
        """Return the identity of the run that this one continues, even if that run never saved a checkpoint."""
        recorded = read_run_file(self._run_dir)
        if start:
            return start.identity
        if self._settings.resume_mode == "disable" or "settings" not in recorded:
            return None
        return Identity(
            recorded["settings"], recorded["seed"], format=recorded["format"], revisions=recorded["revisions"]
        )

    def require_same_run(self, start: Checkpoint | None, changed: dict[str, str] | None) -> None:
        """Refuse to continue a run with other settings, or to delete one, unless the user has allowed it.

        `changed` describes each setting that differs from the earlier run's. It is None if there is no earlier run.
        """
        settings = self._settings
        found = names.checkpoints(self._run_dir)
        if start:
            self._require_allowed(changed or {})
        if start and self._is_in_run_dir(start):
            would_delete_later_steps = (
                settings.resume_from_path and not self.is_requeued and max(found) > start.progress.step
            )
            if would_delete_later_steps and not settings.overwrite:
                advice = f"{_RESUME_ADVICE}, {_MOVE_OR_OVERWRITE_ADVICE}"
                raise UserError(f"{self._run_dir} goes on to global_step_{max(found)}. {advice}.")
        elif found or self._has_trained():
            same_run = not found and changed == {}
            if not same_run and not settings.overwrite:
                advice = f"{_RESUME_ADVICE}; to keep it" if found else "To keep it"
                raise UserError(f"{self._run_dir} holds another run. {advice}, {_MOVE_OR_OVERWRITE_ADVICE}.")
            if same_run and not start:
                message = f"The run in {self._run_dir} ended before its first checkpoint, so it starts again."
                self._warn("no_checkpoint", message)

    def require_inputs_to_stay(self, start: Checkpoint | None, inputs: Iterable[str]) -> None:
        """Refuse the run if `claim` would delete one of these input files."""
        last_kept_step = start.progress.step if start and self._is_in_run_dir(start) else None
        require_inputs_to_stay(self._run_dir, last_kept_step, inputs)

    def claim(self, start: Checkpoint | None, identity: Identity, config: dict[str, Any]) -> None:
        """Take over the folder: remove what lies past `start`, and write this run's identity and config."""
        run_dir, origin = self._run_dir, self._settings.resume_from_path
        continues = start is not None and self._is_in_run_dir(start)
        if start and continues:
            # Later checkpoints are deleted if the user chose this one. Otherwise they were skipped as damaged.
            rewind(run_dir, start.progress.step, keep_aside=str(start.folder) != origin)
            origin = origin or read_run_file(self._run_dir)["origin"]
        else:
            rewind(run_dir, None, keep_aside=False)
            for path in [run_dir / names.METRICS, run_dir / names.DIGESTS, *dumps_after(run_dir, None)]:
                path.unlink(missing_ok=True)
        record = {"format": identity.format, "seed": identity.seed, "origin": origin, "settings": identity.settings}
        write_atomically(run_dir / names.IDENTITY, json.dumps(record | {"revisions": identity.revisions}, indent=1))
        write_atomically(run_dir / names.CONFIG, yaml.safe_dump(config, sort_keys=False))
        if start and not continues:
            _copy_history(start, run_dir)

    def after_worker_failure(self, start: Checkpoint | None) -> Checkpoint | None:
        """Return the checkpoint to restart from after workers were lost: the newest usable one, or else `start`."""
        start = self._newest_usable() or start
        rewind(self._run_dir, start.progress.step if start else None, keep_aside=True)
        return start

    def after_damage(self, start: Checkpoint, problems: Iterable[str]) -> Checkpoint:
        """Return the checkpoint to fall back to, after the learner ranks have found `start` damaged."""
        self._damage[start.folder] = "; ".join(problems)
        earlier = self.after_worker_failure(None)
        self._damage.clear()  # the folder has been renamed, and a new checkpoint will take its name
        assert earlier, "_newest_usable raises if every checkpoint is damaged."
        return earlier

    def first_progress(self, start: Checkpoint | None, identity: Identity, needs_base: bool) -> Progress:
        """Return the progress that the loop starts with. By now, `identity` must have the base model's fingerprint.

        `needs_base` says that a reference or adapters depend on the base weights, which then must not have changed.
        """
        kl_coefficient = identity.settings[KL_KEY]
        if not start:
            return Progress(kl_coefficient)
        other_base = start.identity.base_fingerprint != identity.base_fingerprint
        if needs_base and other_base and MODEL_KEY not in self._settings.allow_changes:
            raise UserError(
                "The base model's weights are not those that the run began with, and the reference or the adapters "
                f"depend on them. Restore them, or accept that with 'trainer.allow_changes=[{MODEL_KEY}]'."
            )
        progress = start.progress
        if self._settings.on_reference_load_failure and start.reference_problem:
            progress = replace(progress, inexact=f"the moving reference of step {progress.step} was lost")
            self._warn(
                f"reference_lost_{progress.step}",
                f"The moving reference in {start.folder} is unusable: {start.reference_problem}. The run goes "
                "on with the base model in its place, and is no longer exact (ref.on_load_failure=base).",
            )
        is_changed = start.identity.settings.get(KL_KEY) != kl_coefficient  # by trainer.allow_changes
        return replace(progress, kl_coefficient=kl_coefficient) if is_changed else progress

    def _require_allowed(self, changed: dict[str, str]) -> None:
        allowed = self._settings.allow_changes
        implied = [key for key in changed if any(fnmatchcase(key, _ALSO_ALLOWED.get(cause, "")) for cause in allowed)]
        if refused := [key for key in changed if key not in [*allowed, *implied]]:
            raise UserError(
                "These settings affect results and differ from the checkpoint's:\n"
                + "".join(f"  {changed[key]}\n" for key in refused)
                + f"Change them back, apply them with 'trainer.allow_changes=[{','.join([*allowed, *refused])}]', "
                "or start a new run in another trainer.default_local_dir."
            )
        for change in changed.values():
            self._warn(change, f"Changed on resume, as trainer.allow_changes permits: {change}")

    def _newest_usable(self) -> Checkpoint | None:
        """Return the newest undamaged checkpoint, or None if the run never saved. Raise if all are damaged."""
        found = names.checkpoints(self._run_dir)
        problems = []
        latest = self._run_dir / names.LATEST
        latest_step = latest.read_text(errors="replace").strip() if latest.exists() else ""
        if latest_step.isdecimal() and int(latest_step) > max(found, default=-1):
            problems.append(f"global_step_{latest_step} is missing")
        for folder in found.values():
            try:
                checkpoint = self._verified(folder, _MAX_BYTES_VERIFIED_ON_DRIVER)
            except Damaged as damage:
                problems.append(f"{folder.name} is damaged: {damage}")
                continue
            if problems:
                self._warn(f"fallback_{problems[0]}", f"{'. '.join(problems)}. Falling back to {folder.name}.")
            return checkpoint
        if problems:
            raise UserError(
                f"No checkpoint in {self._run_dir} is usable. {'. '.join(problems)}. Restore one, or start again with "
                "trainer.resume_mode=disable trainer.overwrite=true."
            )
        return None

    def _verified(self, folder: Path, max_bytes: float = math.inf) -> Checkpoint:
        if folder in self._damage:
            raise Damaged(self._damage[folder])
        checkpoint = verify(folder, max_bytes)
        on_load_failure = self._settings.on_reference_load_failure
        if checkpoint.reference_problem and on_load_failure == "previous_checkpoint":
            raise Damaged(checkpoint.reference_problem)
        if checkpoint.reference_problem and on_load_failure == "error":
            raise UserError(
                f"The moving reference in {folder} is unusable: {checkpoint.reference_problem}. Restore it, or set "
                "actor_rollout_ref.ref.on_load_failure to previous_checkpoint or base."
            )
        return checkpoint

    def _is_in_run_dir(self, start: Checkpoint) -> bool:
        return start.folder.parent.resolve() == self._run_dir.resolve()

    def _has_trained(self) -> bool:
        digests = self._run_dir / names.DIGESTS
        return digests.exists() and digests.stat().st_size > 0


def _copy_history(start: Checkpoint, run_dir: Path) -> None:
    """Copy the metrics, the digests and the dumps up to `start` from the run that wrote that checkpoint."""
    source = start.folder.parent
    dumps = set(dumps_after(source, None)) - set(dumps_after(source, start.progress.step))
    for path in [source / names.METRICS, source / names.DIGESTS, *dumps]:
        if path.exists():
            copy = run_dir / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
