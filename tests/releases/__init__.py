"""Run folders that earlier releases wrote. `record.py` makes the archives."""

import json
import tarfile
from pathlib import Path

ARCHIVES = {1: Path(__file__).with_name("46d9c7e.tar.xz"), 2: Path(__file__).with_name("00842d6.tar.xz")}
"""By format."""


def unpack(archive, folder):
    """Return the command line of each run, which holds within that folder."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    names = [path.parent.name for path in folder.glob("*/run.json")]
    runs = {name: json.loads((folder / f"{name}.json").read_text()) for name in names}
    return {name: [argument.replace("/proc/self/cwd/", "") for argument in runs[name]] for name in names}
