"""Run folders that earlier releases wrote. `record.py` makes the archives."""

import json
import tarfile
from pathlib import Path

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def unpack(archive, folder):
    """Return the command line of each run, which holds within that folder."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    runs = {name: json.loads((folder / f"{name}.json").read_text()) for name in ("full", "lora", "critic")}
    return {name: [*arguments, "actor_rollout_ref.model.path=model"] for name, arguments in runs.items()}
