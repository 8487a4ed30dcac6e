"""The three ways in which a user's reward takes its arguments: one answer, TRL's group, and verl's batch."""

import inspect
from collections.abc import Callable
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any

from verl_ext.config.settings import RewardPart
from verl_ext.core.errors import UserError
from verl_ext.rewards.request import RewardRequest
from verl_ext.user_code.tools import accepted, required_arguments

VERL_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "solution_str")
OWN_ARGUMENTS = ("prompt", "messages", "raw_response", "response_ids", "finish_reason", "step")
"""These go only to a function that names them."""
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)
_ON_OFFER = {
    "answer": f"{', '.join(VERL_ARGUMENTS + OWN_ARGUMENTS)}, and its reward_kwargs. Other columns are in extra_info",
    "verl_batch": f"{', '.join(BATCH_ARGUMENTS)}, and its reward_kwargs",
}


class Signature:
    def __init__(self, function: Callable[..., Any], part: RewardPart) -> None:
        self._function, self._part = function, part
        named = inspect.signature(function).parameters.keys() - part.function.reward_kwargs.keys()
        self.takes = part.function.takes if part.function.takes != "auto" else _guess(named)
        self._names = [
            *accepted(function, dict.fromkeys(VERL_ARGUMENTS if self.takes == "answer" else BATCH_ARGUMENTS))
        ]
        self._names += [name for name in OWN_ARGUMENTS if name in named and self.takes == "answer"]
        if self.takes != "trl_group":  # whose arguments depend on the data
            self._require(self._names, _ON_OFFER[self.takes])

    def arguments(self, requests: list[RewardRequest]) -> dict[str, Any]:
        if self.takes == "answer":
            return {name: _argument(requests[0], name) for name in self._names}
        if self.takes == "verl_batch":
            return {name: [_argument(request, name[:-1]) for request in requests] for name in self._names}
        offered = _as_in_trl(requests)
        self._require(list(offered), ", ".join(offered))
        return accepted(self._function, offered)

    def _require(self, names: list[str], on_offer: str) -> None:
        if missing := [
            name
            for name in required_arguments(self._function)
            if name not in (*names, *self._part.function.reward_kwargs)
        ]:
            raise UserError(
                f"The reward {self._part.code} needs the argument '{missing[0]}'. On offer, by name: {on_offer}."
            )


def _guess(named: set[str]) -> str:
    if "solution_str" in named:
        return "answer"
    return "trl_group" if named & {*TRL_ARGUMENTS} else "verl_batch" if "solution_strs" in named else "answer"


def _argument(request: RewardRequest, name: str) -> Any:
    renamed = {"solution_str": request.response, "prompt": request.task.text}
    return renamed[name] if name in renamed else getattr(request.task if name in VERL_ARGUMENTS else request, name)


def _as_in_trl(requests: list[RewardRequest]) -> dict[str, Any]:
    """Each column comes as a list. Prompts and completions are text or messages, as the row's prompt is."""
    task, first = requests[0].task, requests[0]
    is_plain = task.plain_prompt is not None and not task.is_played
    found = {"data_source": task.data_source, "ground_truth": task.ground_truth}
    columns = found | task.row | {name: value for name, value in found.items() if task.row.get(name) is None}
    return {str(name): [value] * len(requests) for name, value in columns.items() if name != "prompt"} | {
        "prompts": [task.plain_prompt if is_plain else task.messages] * len(requests),
        "completions": [request.response if is_plain else _completion(request) for request in requests],
        "completion_ids": [request.response_ids for request in requests],
        "trainer_state": SimpleNamespace(global_step=first.step),
    }


def _completion(request: RewardRequest) -> list[dict[str, Any]]:
    """From the model's first turn on. An agent may have put a context of its own in place of the prompt."""
    conversation, roles = request.conversation or [], [message["role"] for message in request.task.messages]
    has_prompt = [message["role"] for message in conversation[: len(roles)]] == roles
    later = dropwhile(lambda message: message["role"] != "assistant", conversation[len(roles) * has_prompt :])
    return list(later) or [{"role": "assistant", "content": request.response}]
