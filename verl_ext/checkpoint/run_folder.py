"""Owning a run folder, and deciding from what is in it where the run starts."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import layout, manifest
from verl_ext.checkpoint.manifest import Checkpoint, Damaged, verify
from verl_ext.config.plan import Plan
from verl_ext.durable import write_atomically
from verl_ext.errors import UserError

IDENTITY = "run.json"
_HISTORY = ("metrics.jsonl", "digests.jsonl", "rollouts", "validation")
_NEW_FOLDER = "choose another trainer.default_local_dir, or set trainer.overwrite=true to delete it"
Warn = Callable[[str, str], None]


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """The kernel drops the lock when this process ends, however it ends."""
    if "runtime_resources" in run_dir.parts:
        raise UserError(
            f"The run folder {run_dir} lies in the job's temporary working directory, which Ray deletes. "
            "Set trainer.default_local_dir to an absolute path that every node shares."
        )
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".lock").open("a+")
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error.strerror}. Choose another trainer.default_local_dir."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = (run_dir / ".lock").read_text()
            raise UserError(
                f"{holder} is still running in {run_dir}. Stop it, or choose another trainer.default_local_dir."
            ) from None
        lock.truncate(0)
        lock.write(f"Process {os.getpid()} on {os.uname().nodename}")
        lock.flush()
        yield


def recorded(run_dir: Path) -> dict[str, Any]:
    """The seed and settings of the run that last started here."""
    try:
        return dict(json.loads((run_dir / IDENTITY).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def find_start(plan: Plan, warn: Warn) -> Checkpoint | None:
    """Return the verified checkpoint to go on from, if any. It changes nothing on disk."""
    trainer = plan.config.trainer
    if trainer.resume_mode == "disable":
        return None
    if trainer.resume_mode == "auto":
        return newest_usable(plan, warn)
    folder = Path(trainer.resume_from_path or "").expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"trainer.resume_from_path: there is no folder {folder}. Name a global_step_<N> folder.")
    try:
        return _usable(folder, plan)
    except Damaged as damage:
        raise UserError(
            f"{folder} is damaged or no checkpoint: {damage}. Name another global_step_<N> folder."
        ) from None


def newest_usable(plan: Plan, warn: Warn) -> Checkpoint | None:
    found, problems = layout.checkpoints(plan.run_dir), []
    latest = plan.run_dir / layout.LATEST
    named = latest.read_text(errors="replace").strip() if latest.exists() else ""
    if named.isdecimal() and int(named) > max(found, default=-1):
        problems.append(f"global_step_{named} is missing")
    for folder in found.values():
        try:
            checkpoint = _usable(folder, plan)
        except Damaged as damage:
            problems.append(f"{folder.name} is damaged: {damage}")
            continue
        if problems:
            warn(f"fallback_{problems[0]}", f"{'. '.join(problems)}. Falling back to {folder.name}.")
        return checkpoint
    if problems:
        raise UserError(
            f"No checkpoint in {plan.run_dir} is usable. {'. '.join(problems)}. Restore one, or start again with "
            "trainer.resume_mode=disable trainer.overwrite=true."
        )
    return None


def _usable(folder: Path, plan: Plan) -> Checkpoint:
    checkpoint, ref = verify(folder), plan.config.ref
    if ref.update_freq and checkpoint.reference_problem:
        if ref.on_load_failure == "previous_checkpoint":
            raise Damaged(checkpoint.reference_problem)
        if ref.on_load_failure == "error":
            raise UserError(
                f"The moving reference in {folder} is unusable: {checkpoint.reference_problem}. Restore it, or set "
                "actor_rollout_ref.ref.on_load_failure to previous_checkpoint or base."
            )
    return checkpoint


def changed_settings(plan: Plan, before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe each change that the user has allowed, and refuse any other."""
    changed = {key: f"{key}: {before[key]} -> {now[key]}" for key in now if key in before and before[key] != now[key]}
    allowed = plan.config.trainer.allow_changes
    if refused := [key for key in changed if key not in allowed]:
        raise UserError(
            "These settings affect results and differ from the checkpoint's:\n"
            + "".join(f"  {changed[key]}\n" for key in refused)
            + f"Change them back, apply them with 'trainer.allow_changes=[{','.join([*allowed, *refused])}]', "
            "or start a new run in another trainer.default_local_dir."
        )
    return list(changed.values())


def claim(plan: Plan, start: Checkpoint | None, settings: dict[str, Any], warn: Warn) -> None:
    """Make the folder this run's, at its starting point. Another run's work goes only if the user says so."""
    run_dir, trainer = plan.run_dir, plan.config.trainer
    found = layout.checkpoints(run_dir)
    if start and start.folder.parent.resolve() == run_dir.resolve():
        later = [folder for step, folder in found.items() if step > start.state.step]
        if later and trainer.resume_mode == "resume_path" and not trainer.overwrite:
            raise UserError(f"{run_dir} goes on to {later[0].name}. Use trainer.resume_mode=auto, {_NEW_FOLDER}.")
        rewind(run_dir, start, keep_aside=trainer.resume_mode == "auto")
    else:
        if found or _has_trained(run_dir):
            same_run = not found and trainer.resume_mode != "disable" and recorded(run_dir).get("settings") == settings
            if not same_run and not trainer.overwrite:
                raise UserError(f"{run_dir} holds another run. To keep it, {_NEW_FOLDER}.")
            if same_run and not start:
                warn("no_checkpoint", f"The run in {run_dir} ended before its first checkpoint, so it starts again.")
        rewind(run_dir, None, keep_aside=False)
        for name in _HISTORY:
            _replace(run_dir / name, start.folder.parent / name if start else None)
    write_atomically(run_dir / IDENTITY, json.dumps({"seed": plan.seed, "settings": settings}, indent=1))


def rewind(run_dir: Path, start: Checkpoint | None, keep_aside: bool) -> None:
    """Clear the names that the run is about to write again, and what interrupted saves left."""
    for partial in [*run_dir.glob(f"{layout.PARTIAL}*"), *run_dir.glob(f"global_step_*/actor/{layout.PARTIAL}*")]:
        shutil.rmtree(partial, ignore_errors=True)
    for step, folder in layout.checkpoints(run_dir).items():
        if start and step <= start.state.step:
            break
        if keep_aside:
            aside = folder.with_name(f"{folder.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
        else:
            manifest.remove(folder)
    if remaining := layout.checkpoints(run_dir):
        write_atomically(run_dir / layout.LATEST, str(max(remaining)))
    else:
        (run_dir / layout.LATEST).unlink(missing_ok=True)


def _has_trained(run_dir: Path) -> bool:
    digests = run_dir / "digests.jsonl"
    return digests.exists() and digests.stat().st_size > 0


def _replace(path: Path, source: Path | None) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    if source and source.exists():
        shutil.copytree(source, path) if source.is_dir() else shutil.copy(source, path)
