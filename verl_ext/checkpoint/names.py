"""The names of all files in a run folder and in a checkpoint.

A sharded part, such as `POLICY`, is stored as `<part>_rank_<r>.safetensors`.
"""

import os
import re
from pathlib import Path

FORMAT_VERSION = 3
IDENTITY, CONFIG, LOCK, REPORT = "run.json", "config.yaml", ".lock", "report.html"
METRICS, DIGESTS, WARNINGS = "metrics.jsonl", "digests.jsonl", "warnings.jsonl"
ROLLOUTS, VALIDATION = DUMP_FOLDERS = "rollouts", "validation"
RECORDED_ROLLOUTS, RECORDED_VALIDATION = RECORD_FOLDERS = "episodes/rollouts", "episodes/validation"
RECORDED_AGENT = "episodes/agent.json"
LATEST = "latest_checkpointed_iteration.txt"
MANIFEST = "manifest.json"
STATE = "state.json"
VALIDATED = "validated.json"
POLICY, POLICY_OPTIMIZER = "actor/model", "actor/optimizer"
CRITIC, CRITIC_OPTIMIZER = "critic/model", "critic/optimizer"
REFERENCE = "ref/model"
DESCRIPTION = "actor/description"
STORED, UNTRAINED = "actor/stored_tensors.json", "actor/untrained.safetensors"
EXPORT = "actor/huggingface"
EXPORT_CHECKSUMS = "checksums.json"
TIMED = "saved_by_timer"
PARTIAL = ".partial-"
TIMED_KEPT = 2
DOCTOR = "doctor.md"


def dump(folder: str, step: int) -> Path:
    return Path(folder, f"{step}.jsonl")


def timeline(step: int) -> Path:
    return Path("profile", f"step_{step}.json")


def partial(folder: Path) -> Path:
    """Return the temporary name under which a folder is written."""
    return folder.with_name(f"{PARTIAL}{os.getpid()}-{folder.name}")


def version(number: int) -> str:
    return f"versions/{number}"


def random_state(rank: int) -> str:
    return f"actor/random_rank_{rank}.json"


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / f"global_step_{step}"


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, newest first."""
    matches = (re.fullmatch(r"global_step_(\d+)", path.name) for path in run_dir.glob("global_step_*"))
    return dict(sorted(((int(match[1]), run_dir / match[0]) for match in matches if match), reverse=True))
