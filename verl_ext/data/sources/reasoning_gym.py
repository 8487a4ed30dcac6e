"""The tasks of reasoning-gym's generators, named `reasoning-gym://NAME/SPLIT`."""

import importlib.util
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from verl_ext.compat.reasoning_gym import SCHEME, generation
from verl_ext.config.schema.data import Generator
from verl_ext.core.errors import UserError
from verl_ext.data.sources.base import SourceContext, TaskSource
from verl_ext.data.sources.objects import read_object
from verl_ext.processes.group import ProcessGroup
from verl_ext.processes.reaper import python_environment

logger = logging.getLogger(__name__)
_ENTRY = re.compile(rf"{SCHEME}://(?P<name>\w+)/(?P<split>train|validation)")
_REPORT_INTERVAL_S = 10
_STALL_TIMEOUT_S = 300


def open_reasoning_gym(entry: str, context: SourceContext) -> list[TaskSource]:
    """Generate the rows of one split. All are made now, so that the run can check them and hash them."""
    if not (parts := _ENTRY.fullmatch(entry)):
        raise UserError(f"Cannot read the name '{entry}'. Write {SCHEME}://NAME/train or {SCHEME}://NAME/validation.")
    if not importlib.util.find_spec("reasoning_gym"):
        raise UserError(f"{entry} needs the package reasoning-gym. Install it: pip install 'verl-ext[reasoning-gym]'")
    name, split = parts["name"], parts["split"]
    generator = context.generators.get(name, Generator())
    sizes = {"train": generator.size, "validation": generator.validation_size}
    request = generation.Request(name, generator.settings, generator.seed, sizes)
    generated = _generate(name, json.dumps(asdict(request), sort_keys=True))
    entries = [each for each in generated if generation.split_of(each["question"]) == split]
    if not entries:
        raise UserError(f"{entry} has no questions. Widen the settings in data.reasoning_gym.{name}.")
    if len(entries) < sizes[split]:
        context.notes.append(f"{entry} has only {len(entries)} distinct questions under these settings.")
    return [read_object(entry, [_row(request, each) for each in entries])]


def _row(request: generation.Request, entry: dict[str, Any]) -> dict[str, Any]:
    truth = {
        "generator": request.name,
        "settings": request.settings,
        "answer": entry["answer"],
        "entry": entry["entry"],
    }
    return {
        "prompt": [{"role": "user", "content": entry["question"]}],
        "data_source": f"{SCHEME}/{request.name}",
        "reward_model": {"ground_truth": json.dumps(truth)},
    }


@cache  # one run of the program gives both splits
def _generate(name: str, request: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "entries.jsonl")
        output.touch()
        command = [sys.executable, "-P", "-m", generation.__name__, request, str(output)]
        variables = python_environment() | {"PYTHONHASHSEED": "0"}
        program = ProcessGroup(command, folder, env=variables, stdout=subprocess.DEVNULL)
        try:
            status = _wait_for(program, name, output)
        finally:
            program.kill()
        if status:
            raise UserError(f"{SCHEME}://{name}: the generator died with exit status {status}. See its output.")
        entries = [json.loads(line) for line in output.read_text().splitlines()]
    if entries and "error" in entries[-1]:
        raise UserError(f"{SCHEME}://{name}, with data.reasoning_gym.{name}: {entries[-1]['error']}")
    return entries


def _wait_for(program: ProcessGroup, name: str, output: Path) -> int:
    """Return the program's exit status. Meanwhile report its progress, and give up if it makes none."""
    written, last_progress = 0, time.monotonic()
    while True:
        try:
            return program.leader.wait(_REPORT_INTERVAL_S)
        except subprocess.TimeoutExpired:
            lines = output.read_bytes().count(b"\n")
        if lines > written:
            written, last_progress = lines, time.monotonic()
        elif time.monotonic() - last_progress > _STALL_TIMEOUT_S:
            raise UserError(
                f"{SCHEME}://{name} made no item in {_STALL_TIMEOUT_S} s. Choose easier settings in "
                f"data.reasoning_gym.{name}."
            )
        logger.info("%s://%s has made %d items. data.reasoning_gym.%s.size says how many.", SCHEME, name, lines, name)
