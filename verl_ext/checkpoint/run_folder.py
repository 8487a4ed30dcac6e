"""Owning a run folder, and deciding from what is in it where the run starts."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from verl_ext.checkpoint import manifest, names
from verl_ext.checkpoint.manifest import Checkpoint, Damaged, verify
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.system.durable import write_atomically

IDENTITY = "run.json"
_HISTORY = ("metrics.jsonl", "digests.jsonl", "rollouts", "validation")
_NEW_FOLDER = "choose another trainer.default_local_dir, or set trainer.overwrite=true to delete it"
_RESUME = "To go on with it, set trainer.resume_mode=auto"
Warn = Callable[[str, str], None]


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """The kernel drops the lock when this process ends, however it ends."""
    if "runtime_resources" in run_dir.parts:
        raise UserError(
            f"The run folder {run_dir} lies in the job's temporary working directory, which Ray deletes. "
            "Set trainer.default_local_dir to an absolute path that every node shares."
        )
    with writing_to(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".lock").open("ab", buffering=0)
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = (run_dir / ".lock").read_text()
            raise UserError(
                f"{holder} is still running in {run_dir}. Stop it, or choose another trainer.default_local_dir."
            ) from None
        with writing_to(run_dir):
            lock.truncate(0)
            lock.write(f"Process {os.getpid()} on {os.uname().nodename}".encode())
        yield


@contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    """For writes before training, when there is no work to lose."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {run_dir}: {error.strerror or error}. Free some space there, or choose another "
            "trainer.default_local_dir."
        ) from None


def recorded(run_dir: Path) -> dict[str, Any]:
    """The seed and settings of the run that last started here."""
    try:
        return dict(json.loads((run_dir / IDENTITY).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def origin(plan: Plan) -> str | None:
    """The checkpoint that `resume_mode=resume_path` names."""
    trainer = plan.config.trainer
    return _resolved(trainer.resume_from_path) if trainer.resume_mode == "resume_path" else None


def _resolved(path: str | None) -> str | None:
    return str(Path(path).expanduser().resolve()) if path else None


def _recorded_origin(run_dir: Path) -> str | None:
    if "origin" in (identity := recorded(run_dir)):
        return identity["origin"]
    try:  # format 1 has it in the config alone
        return _resolved(yaml.safe_load((run_dir / "config.yaml").read_text())["trainer"]["resume_from_path"])
    except (OSError, KeyError, TypeError, yaml.YAMLError):
        return None


def is_requeued(plan: Plan) -> bool:
    """Whether the run folder has checkpoints of a run that began at the checkpoint that this one names."""
    return bool(origin(plan) and origin(plan) == _recorded_origin(plan.run_dir) and names.checkpoints(plan.run_dir))


def find_start(plan: Plan, warn: Warn) -> Checkpoint | None:
    """Return the verified checkpoint to go on from, if any. It changes nothing on disk."""
    if plan.config.trainer.resume_mode == "disable":
        return None
    return newest_usable(plan, warn) if not origin(plan) or is_requeued(plan) else named_start(plan)


def named_start(plan: Plan) -> Checkpoint:
    folder = Path(origin(plan) or "")
    if not folder.is_dir():
        raise UserError(f"trainer.resume_from_path: there is no folder {folder}. Name a global_step_<N> folder.")
    try:
        return _usable(folder, plan)
    except Damaged as damage:
        raise UserError(
            f"{folder} is damaged or no checkpoint: {damage}. Name another global_step_<N> folder."
        ) from None


def newest_usable(plan: Plan, warn: Warn) -> Checkpoint | None:
    found, problems = names.checkpoints(plan.run_dir), []
    latest = plan.run_dir / names.LATEST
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


def differences(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    return {key: f"{key}: {before[key]} -> {now[key]}" for key in now if key in before and before[key] != now[key]}


def refused_changes(plan: Plan, changed: dict[str, str]) -> list[str]:
    allowed = plan.config.trainer.allow_changes
    other_model = "actor_rollout_ref.model.path" in allowed  # whose files are then other files
    return [key for key in changed if key not in allowed and not (other_model and key.startswith("model."))]


def require_allowed(plan: Plan, changed: dict[str, str]) -> None:
    if refused := refused_changes(plan, changed):
        keys = ",".join([*plan.config.trainer.allow_changes, *refused])
        raise UserError(
            "These settings affect results and differ from the checkpoint's:\n"
            + "".join(f"  {changed[key]}\n" for key in refused)
            + f"Change them back, apply them with 'trainer.allow_changes=[{keys}]', "
            "or start a new run in another trainer.default_local_dir."
        )


def require_claim(plan: Plan, start: Checkpoint | None, same_settings: bool, warn: Warn) -> None:
    """Another run's work goes only if the user says so."""
    run_dir, trainer = plan.run_dir, plan.config.trainer
    found = names.checkpoints(run_dir)
    if _is_own(start, run_dir):
        assert start is not None
        if max(found) > start.state.step and origin(plan) and not is_requeued(plan) and not trainer.overwrite:
            raise UserError(f"{run_dir} goes on to global_step_{max(found)}. {_RESUME}, {_NEW_FOLDER}.")
    elif found or _has_trained(run_dir):
        same_run = not found and trainer.resume_mode != "disable" and same_settings
        if not same_run and not trainer.overwrite:
            advice = f"{_RESUME}; to keep it" if found else "To keep it"
            raise UserError(f"{run_dir} holds another run. {advice}, {_NEW_FOLDER}.")
        if same_run and not start:
            warn("no_checkpoint", f"The run in {run_dir} ended before its first checkpoint, so it starts again.")


def claim(plan: Plan, start: Checkpoint | None, settings: dict[str, Any]) -> None:
    """Make the folder this run's, at its starting point."""
    run_dir, began_at = plan.run_dir, origin(plan)
    if _is_own(start, run_dir):
        assert start is not None
        rewind(run_dir, start, keep_aside=str(start.folder) != began_at)
        began_at = began_at or _recorded_origin(run_dir)
    else:
        rewind(run_dir, None, keep_aside=False)
        for name in _HISTORY:
            _replace(run_dir / name, start.folder.parent / name if start else None)
    identity = {"format": names.FORMAT_VERSION, "seed": plan.seed, "origin": began_at, "settings": settings}
    write_atomically(run_dir / IDENTITY, json.dumps(identity, indent=1))
    resolved = plan.config.model_dump(mode="json")
    resolved["trainer"]["seed"] = plan.seed
    write_atomically(run_dir / "config.yaml", yaml.safe_dump(resolved, sort_keys=False))


def _is_own(start: Checkpoint | None, run_dir: Path) -> bool:
    return start is not None and start.folder.parent.resolve() == run_dir.resolve()


def rewind(run_dir: Path, start: Checkpoint | None, keep_aside: bool) -> None:
    """Clear the names that the run is about to write again, and what interrupted saves left."""
    for partial in [*run_dir.glob(f"{names.PARTIAL}*"), *run_dir.glob(f"global_step_*/actor/{names.PARTIAL}*")]:
        shutil.rmtree(partial, ignore_errors=True)
    for step, folder in names.checkpoints(run_dir).items():
        if start and step <= start.state.step:
            break
        if keep_aside:
            aside = folder.with_name(f"{folder.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            folder.rename(aside)
        else:
            manifest.remove(folder)
    (run_dir / names.LATEST).unlink(missing_ok=True)
    if remaining := names.checkpoints(run_dir):
        with suppress(OSError):  # on a full disk; a resume finds the checkpoints without it
            write_atomically(run_dir / names.LATEST, str(max(remaining)))


def _has_trained(run_dir: Path) -> bool:
    digests = run_dir / "digests.jsonl"
    return digests.exists() and digests.stat().st_size > 0


def _replace(path: Path, source: Path | None) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    if source and source.exists():
        shutil.copytree(source, path) if source.is_dir() else shutil.copy(source, path)
