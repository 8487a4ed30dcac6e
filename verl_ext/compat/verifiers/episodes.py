"""The episode function that has verifiers play a task, against the policy's endpoint, and returns its reward."""

import importlib
import os
import re
from statistics import fmean
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig

from verl_ext.compat.verifiers import TASK, TASKSET
from verl_ext.compat.verifiers.environments import build_environment
from verl_ext.compat.verifiers.tasksets import loading

_KEY_VARIABLE = "VERL_EXT_POLICY_API_KEY"
"""verifiers takes a key only from a variable. It withholds those with API_KEY in their name from its subprocesses."""
_IMPORTED_ON_FIRST_USE = ("openai.resources", "httpcore", "anyio.streams.tls")
"""Each episode's fork would spend longer on these than on the rest, so they are imported before it is forked."""
_OUTAGE = re.compile(r"[^:]*: (\w*Connect(ion)?\w*Error|RateLimitError|InternalServerError): ")
"""verifiers keeps only the text of an error's cause, as in `task Quiz scoring: APIConnectionError: …`."""


class EpisodePlayer:
    """Plays the rows of some `verifiers://` entries. `config` is the environment's, without its taskset."""

    def __init__(self, entries: list[str], config: dict[str, Any]) -> None:
        for module in _IMPORTED_ON_FIRST_USE:
            importlib.import_module(module)
        self._environments = {}
        for entry in entries:
            with loading(entry):
                self._environments[entry] = build_environment(entry, config)

    async def __call__(self, task: Any, chat: Any) -> dict[str, Any]:
        fields = task.row["extra_info"]
        environment, role = self._environments[fields[TASKSET]]
        task_class = environment.taskset.task_type()
        data = task_class.data_type().model_validate_json(fields[TASK])
        os.environ[_KEY_VARIABLE] = chat.api_key
        client = EvalClientConfig(base_url=chat.base_url, api_key_var=_KEY_VARIABLE)
        async with environment.serving():
            episode = await environment.run_episode(
                task_class(data, environment.config.taskset.task), ModelContext(model="policy", client=client)
            )
        if not episode.ok:
            raise _error_of(episode)
        return _extras(episode.by_agent[role])


def _error_of(episode: Any) -> Exception:
    """Return a failed episode's last error, as a `ConnectionError` if a service was down."""
    errors = [error for trace in episode.traces for error in trace.errors] + episode.errors
    if not errors:
        return RuntimeError("verifiers reports that the episode has failed.")
    error = errors[-1]
    is_outage = error.status_code in (408, 429) or (error.status_code or 0) >= 500 or _OUTAGE.match(error.message)
    return (ConnectionError if is_outage else RuntimeError)(error.traceback or f"{error.type}: {error.message}")


def _extras(traces: list[Any]) -> dict[str, Any]:
    """Return the mean reward of the policy's traces, which are usually one, and the last one's named values."""
    if any(trace.is_timeout or None in trace.rewards.values() for trace in traces):
        raise TimeoutError("The episode exceeded one of verifiers' deadlines.")
    score, last = fmean(trace.reward for trace in traces), traces[-1]
    rewards = {name: reward.score for name, reward in last.rewards.items()}
    return last.metrics | rewards | {"score": score, "acc": score}
