"""Reading the episodes that a run recorded, so that another run can replay them."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from verl_ext.checkpoint import names
from verl_ext.checkpoint.image_files import recorded_images
from verl_ext.checkpoint.run_folder import read_run_file
from verl_ext.core.errors import UserError
from verl_ext.core.task import Task

_DRAW = re.compile(rb'\{"draw":(\d+),')
"""The beginning of a line, such as `{"draw":17,`. Matching it saves parsing the whole line."""
Index = dict[int, tuple[Path, int]]
"""The file and byte offset of each draw's line."""


class Record:
    """The `episodes/` folder of a run with `trainer.record_episodes`. It gives any task its line of JSON."""

    def __init__(self, run_dir: Path, replaying_dir: Path) -> None:
        self._run_dir = run_dir
        self._validations: dict[int, Index] = {}
        if run_dir.resolve() == replaying_dir.resolve():
            raise UserError("A replay would write over its own record. Choose another trainer.default_local_dir.")
        try:
            self.agent: dict[str, Any] = json.loads((run_dir / names.RECORDED_AGENT).read_text())
            """The tools' schemas and the digest of the agent's code, so that a replay need not load that code."""
        except (OSError, ValueError):
            raise UserError(
                f"trainer.replay_episodes: {run_dir} has no record. Name the folder of a run that had "
                "trainer.record_episodes=true."
            ) from None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the recorded run, or an empty dict if its `run.json` was not kept with the record."""
        return dict(read_run_file(self._run_dir).get("settings", {}))

    def for_training(self, task: Task) -> Task:
        return self._with_line(task, self._training)

    def has_validation(self, step: int) -> bool:
        return (self._run_dir / names.dump(names.RECORDED_VALIDATION, step)).exists()

    def for_validation(self, step: int, task: Task) -> Task:
        if step not in self._validations:
            # Only one validation runs at a time, so the index of the previous one is dropped.
            self._validations = {step: _index([self._run_dir / names.dump(names.RECORDED_VALIDATION, step)])}
        return self._with_line(task, self._validations[step])

    def _with_line(self, task: Task, index: Index) -> Task:
        """Add the draw's line and its images, which travel with the task since a worker may not see this folder."""
        line = _line(index, task.draw)
        return replace(task, record=line, recorded_images=recorded_images(self._run_dir, line or ""))

    @cached_property
    def _training(self) -> Index:
        return _index(sorted((self._run_dir / names.RECORDED_ROLLOUTS).glob("*.jsonl")))


def _index(files: list[Path]) -> Index:
    index = {}
    for path in files:
        with path.open("rb") as file:
            offset = 0
            for line in file:
                if (found := _DRAW.match(line)) and line.endswith(b"\n"):  # a crash may cut the last line short
                    index[int(found[1])] = path, offset
                offset += len(line)
    return index


def _line(index: Index, draw: int) -> str | None:
    if draw not in index:
        return None
    path, offset = index[draw]
    with path.open("rb") as file:
        file.seek(offset)
        return file.readline().decode()
