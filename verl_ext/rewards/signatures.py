"""The three ways in which a user's reward takes its arguments: one answer, TRL's group, and verl's batch."""

import inspect
from collections.abc import Callable
from typing import Any

from verl_ext.compat.trl.rewards import TRL_ARGUMENTS, trl_arguments
from verl_ext.config.settings import RewardPart, RewardSettings
from verl_ext.core.content import in_blocks, trl_block, without_marks
from verl_ext.core.errors import UserError
from verl_ext.rewards.request import RewardRequest
from verl_ext.user_code.tool_schemas import without_partial
from verl_ext.user_code.tools import accepted_arguments, environment_factories, required_arguments

VERL_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "solution_str")
EXTRA_ARGUMENTS = ("prompt", "messages", "raw_response", "response_ids", "finish_reason", "step", "images")
"""verl has none of these, so they go only to a function that names them, and never into `**kwargs`."""
BATCH_ARGUMENTS = tuple(f"{name}s" for name in VERL_ARGUMENTS)
_AVAILABLE = {
    "answer": f"{', '.join(VERL_ARGUMENTS + EXTRA_ARGUMENTS)}, and its reward_kwargs. Other columns are in extra_info",
    "verl_batch": f"{', '.join(BATCH_ARGUMENTS)}, and its reward_kwargs",
}


class Signature:
    """Works out which of the three conventions a reward function follows, and builds its keyword arguments."""

    def __init__(self, function: Callable[..., Any], part: RewardPart, settings: RewardSettings) -> None:
        self._function, self._part, self._settings = function, part, settings
        named = inspect.signature(function).parameters.keys() - part.function.reward_kwargs.keys()
        self.takes = part.function.takes if part.function.takes != "auto" else _guess_convention(named)
        factories = environment_factories(settings.environment if self.takes == "trl_group" else None)
        self._factories = {name: without_partial(factory) for name, factory in factories.items()}
        verl_names = VERL_ARGUMENTS if self.takes == "answer" else BATCH_ARGUMENTS
        self._names = list(accepted_arguments(function, dict.fromkeys(verl_names)))
        if self.takes == "answer":
            self._names += [name for name in EXTRA_ARGUMENTS if name in named]
        if self.takes != "trl_group":  # TRL's arguments include the row's columns, so they are checked at each call
            self._require(self._names, _AVAILABLE[self.takes])

    def arguments(self, requests: list[RewardRequest]) -> dict[str, Any]:
        """Return the arguments for one answer or, if the function takes a group, for all the answers to a prompt."""
        if self.takes == "answer":
            return {name: _argument(requests[0], name) for name in self._names}
        if self.takes == "verl_batch":
            return {name: [_argument(request, name.removesuffix("s")) for request in requests] for name in self._names}
        state = self._settings.run_length.state_at(requests[0].step, self._settings.train_rows)
        offered = trl_arguments(requests[0].task, requests, state)
        if self._factories:
            copies = [request.environment for request in requests]
            offered["environments"] = [copy and copy.restore(self._factories[copy.name]) for copy in copies]
        self._require(list(offered), ", ".join(offered))
        return accepted_arguments(self._function, offered)

    def _require(self, names: list[str], available: str) -> None:
        given = (*names, *self._part.function.reward_kwargs)
        if missing := [name for name in required_arguments(self._function) if name not in given]:
            raise UserError(
                f"The reward {self._part.code} needs the argument '{missing[0]}'. On offer, by name: {available}."
            )


def _guess_convention(named: set[str]) -> str:
    if "solution_str" in named:
        return "answer"
    if named.intersection(TRL_ARGUMENTS):
        return "trl_group"
    return "verl_batch" if "solution_strs" in named else "answer"


def _argument(request: RewardRequest, name: str) -> Any:
    if name == "solution_str":
        return request.response
    if name == "prompt":
        return without_marks(request.task.text, request.images, "<image>")
    if name == "messages":
        return in_blocks(request.messages, request.images, trl_block)
    if name == "images":
        return request.images_in_order
    return getattr(request.task if name in VERL_ARGUMENTS else request, name)
