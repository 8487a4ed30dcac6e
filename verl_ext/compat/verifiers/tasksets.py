"""Loading the taskset that an entry such as `verifiers://gsm8k?split=test` names, and making rows of its tasks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl

from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.utils.loaders import load_taskset, taskset_config_type

from verl_ext.compat.verifiers import SCHEME, TASK, TASKSET
from verl_ext.core.errors import RunError, UserError


def taskset_settings(entry: str) -> dict[str, Any]:
    """Return the taskset's config. `verifiers://a?task.b=1` gives `{"id": "a", "task": {"b": "1"}}`."""
    name, _, query = entry.removeprefix(f"{SCHEME}://").partition("?")
    settings: dict[str, Any] = {"id": name}
    for key, text in parse_qsl(query, keep_blank_values=True):
        *parents, last = key.split(".")
        section = settings
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = json.loads(text) if text.startswith(("[", "{")) else text
    return settings


@contextmanager
def loading(entry: str) -> Iterator[None]:
    """Turn any error of verifiers, or of the taskset's own code, into a message that names the entry."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        raise UserError(f"Loading {entry} failed. {type(error).__name__}: {error}") from None


def open_taskset(entry: str) -> Any:
    settings = taskset_settings(entry)
    return load_taskset(taskset_config_type(settings["id"]).model_validate(settings))


def row_of(task: Any, entry: str) -> dict[str, Any]:
    """Return a task as a row. Its prompt only stands for the task: the harness writes the one that the model reads."""
    data = task.data
    messages = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, list):
        messages += map(message_to_wire, data.prompt)
    else:  # Without a prompt, the environment opens the conversation.
        messages.append({"role": "user", "content": data.prompt or f"Task {task.key}"})
    extra_info = {TASK: data.model_dump_json(), TASKSET: entry}
    return {"prompt": messages, "data_source": taskset_settings(entry)["id"], "extra_info": extra_info}
