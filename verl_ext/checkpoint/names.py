"""The names of all files in a run folder and in a checkpoint.

A sharded part, such as `POLICY`, is stored as `<part>_rank_<r>.safetensors`.
"""

import os
import re
from pathlib import Path

FORMAT_VERSION = 3

# In a run folder.
IDENTITY = "run.json"
CONFIG = "config.yaml"
LOCK = ".lock"
REPORT = "report.html"
DOCTOR = "doctor.md"
METRICS = "metrics.jsonl"
DIGESTS = "digests.jsonl"
WARNINGS = "warnings.jsonl"
LATEST = "latest_checkpointed_iteration.txt"
ROLLOUTS = "rollouts"
VALIDATION = "validation"
DUMP_FOLDERS = ROLLOUTS, VALIDATION
RECORDED_ROLLOUTS = "episodes/rollouts"
RECORDED_VALIDATION = "episodes/validation"
RECORD_FOLDERS = RECORDED_ROLLOUTS, RECORDED_VALIDATION
RECORDED_IMAGES = "episodes/images"
THUMBNAILS = "thumbnails"
RECORDED_AGENT = "episodes/agent.json"
PARTIAL = ".partial-"  # begins the name of a folder that is being written or deleted

# In a checkpoint.
MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.json.sha256"
STATE = "state.json"
VALIDATED = "validated.json"  # the result of a validation that ran after the save
POLICY = "actor/model"
POLICY_OPTIMIZER = "actor/optimizer"
CRITIC = "critic/model"
CRITIC_OPTIMIZER = "critic/optimizer"
REFERENCE = "ref/model"
DESCRIPTION = "actor/description"
STORED_DTYPES = "actor/stored_tensors.json"  # the dtype of each tensor in the base model's files
UNTRAINED = "actor/untrained.safetensors"
EXPORT = "actor/huggingface"
EXPORT_CHECKSUMS = "checksums.json"  # inside the export
TIMED = "saved_by_timer"  # an empty file, which marks a checkpoint that only `trainer.save_interval_s` asked for


def dump(folder: str, step: int) -> Path:
    return Path(folder, f"{step}.jsonl")


def recorded_image(digest: str) -> Path:
    return Path(RECORDED_IMAGES, digest)


def thumbnail(digest: str) -> Path:
    return Path(THUMBNAILS, f"{digest}.jpg")


def timeline(step: int) -> Path:
    return Path("profile", f"step_{step}.json")


def partial(folder: Path) -> Path:
    """Return the temporary name under which a folder is written."""
    return folder.with_name(f"{PARTIAL}{os.getpid()}-{folder.name}")


def version(number: int) -> str:
    """Return the name of the sharded part that holds an earlier version of the policy."""
    return f"versions/{number}"


def open_draw(draw: int) -> str:
    """Return the name of the file with an open draw's answers so far."""
    return f"open_draws/{draw}.safetensors"


def random_state(rank: int) -> str:
    return f"actor/random_rank_{rank}.json"


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / f"global_step_{step}"


def checkpoints(run_dir: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, newest first."""
    matches = (re.fullmatch(r"global_step_(\d+)", path.name) for path in run_dir.glob("global_step_*"))
    return dict(sorted(((int(match[1]), run_dir / match[0]) for match in matches if match), reverse=True))
