"""Calls the parts of a reward on one answer and combines what they return."""

import asyncio
import copy
import importlib
import inspect
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from verl_ext.config.settings import Overlong, RewardPart, RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.core.values import as_extras
from verl_ext.data.chat_template import with_reply
from verl_ext.rewards.answers.thinking import with_tags
from verl_ext.rewards.builtin import forgiving, scorer_for
from verl_ext.user_code import describe
from verl_ext.user_code.tools import accepted, required_arguments

ASYNC_CALLS = 64
"""Calls of an async reward that one process has in flight."""
VERL_ARGUMENTS = ("data_source", "ground_truth", "extra_info", "solution_str")
OWN_ARGUMENTS = ("prompt", "messages", "raw_response", "response_ids", "finish_reason", "step")
"""These go only to a function that names them."""


@dataclass(frozen=True, kw_only=True)
class RewardRequest:
    task: Task
    response: str
    """The last turn, and so never a tool's text."""
    seed: int
    raw_last_turn: str | None = None
    """That turn with its special tokens, which may include `<think>`."""
    before_last_turn: str | None = None
    """The text that the model read just before it, which may have opened its thinking. None for the prompt."""
    raw_response: str = ""
    """All that the policy sampled, with its special tokens."""
    response_ids: list[int] = field(default_factory=list)
    finish_reason: str = "stop"
    step: int = 0
    conversation: list[dict[str, Any]] | None = None
    """None for the task's messages and the response."""
    model_score: float = 0.0
    """What the reward model gave it."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self.conversation or with_reply(self.task.messages, {"role": "assistant", "content": self.response})

    def argument(self, name: str) -> Any:
        renamed = {"solution_str": self.response, "prompt": self.task.text}
        return renamed[name] if name in renamed else getattr(self.task if name in VERL_ARGUMENTS else self, name)


class Scoring:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings, self.capacity = settings, 1
        with Generators(0):  # for what a user's file draws while it loads
            self._functions = [self._load(part) for part in settings.parts]

    def _load(self, part: RewardPart) -> Callable[[RewardRequest], Any]:
        if part.model_path:
            return lambda request: request.model_score
        if not part.code:
            return _builtin
        function = part.code.load()
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            self.capacity = ASYNC_CALLS
        names = [*accepted(function, dict.fromkeys(VERL_ARGUMENTS))]
        names += [name for name in OWN_ARGUMENTS if name in inspect.signature(function).parameters]
        if missing := [name for name in required_arguments(function) if name not in (*names, *part.kwargs)]:
            raise UserError(
                f"The reward {part.code} needs the argument '{missing[0]}'. On offer, by name: "
                f"{', '.join(VERL_ARGUMENTS + OWN_ARGUMENTS)}, and its reward_kwargs. Other columns are in extra_info."
            )

        def call(request: RewardRequest) -> Any:
            arguments = {name: request.argument(name) for name in names}
            return function(**copy.deepcopy(arguments | part.kwargs))  # so that no call can alter a later one

        return call

    def prepare(self, request: RewardRequest) -> None:
        """Do the slow import that this request needs, before its deadline starts to run."""
        with suppress(UserError):  # `begin` reports it
            if self._settings.uses_builtin and scorer_for(request.task.data_source) is forgiving:
                importlib.import_module("verl_ext.rewards.answers.equivalence")

    def begin(self, request: RewardRequest) -> Awaitable[Reward]:
        """Call each part now. One that is async is awaited with the rest of the work."""
        outputs = []
        for part, function in zip(self._settings.parts, self._functions, strict=True):
            seed = derive_seed(request.seed, part.name) if len(self._functions) > 1 else request.seed
            try:
                with Generators(seed):
                    output = function(request)
            except BdbQuit:  # whoever leaves the debugger wants the run to end
                raise
            except (Exception, SystemExit) as error:
                output = error
            outputs.append(Generators(seed).awaiting(output) if inspect.isawaitable(output) else output)
        return self._finish(request, outputs)

    async def _finish(self, request: RewardRequest, outputs: list[Any]) -> Reward:
        values, explicit = {}, []
        for part, output in zip(self._settings.parts, outputs, strict=True):
            try:
                output = await output if inspect.isawaitable(output) else output
                if isinstance(output, BaseException):
                    raise output
                values[part.name] = as_extras(output)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) or ((task := asyncio.current_task()) and task.cancelling()):
                    raise
                who = f"The reward {part.code or part.model_path or '(built in)'}"
                return Reward(error=f"{who} failed on {request.task.where}:\n{describe(error)}")
            if isinstance(output, Mapping):
                explicit.append(part.name)
            elif not part.model_path or len(outputs) == 1:
                values[part.name]["acc"] = values[part.name]["score"]
        total = sum(part.weight * values[part.name]["score"] for part in self._settings.parts)
        if len(values) == 1:
            (extras,) = values.values()
        else:
            extras = {f"{name}/{key}": value for name, own in values.items() for key, value in own.items()}
            extras["score"] = total
            for key in ("acc", "pred"):  # one that a reward states wins over one implied by a bare number
                owners = [name for name in values if key in values[name]]
                if len(owners := [name for name in owners if name in explicit] or owners) == 1:
                    extras[key] = values[owners[0]][key]
        return shaped(total, extras, self._settings.overlong, len(request.response_ids))


def shaped(score: float, extras: dict[str, Any], overlong: Overlong | None, length: int) -> Reward:
    """`length` counts the tokens that the policy sampled."""
    excess = length - (overlong.limit - overlong.buffer) if overlong else 0
    penalty = -overlong.factor * excess / overlong.buffer if overlong and excess > 0 else 0.0
    if overlong and overlong.log:
        extras = extras | {"overlong_reward": penalty, "overlong": penalty < 0}
    return Reward(score + penalty, extras)


def _builtin(request: RewardRequest) -> Any:
    truth = request.task.ground_truth
    if truth is None or isinstance(truth, list | dict):
        raise TypeError(f"Built-in scorers need one text or number as the ground truth, not {truth!r:.80}.")
    text = np.format_float_positional(truth, trim="-") if isinstance(truth, float) else str(truth)
    scorer = scorer_for(request.task.data_source)
    before = request.task.text if request.before_last_turn is None else request.before_last_turn
    response = with_tags(request.response, request.raw_last_turn, before) if scorer is forgiving else request.response
    return scorer(response, text, request.finish_reason != "stop")
