"""Calls the parts of a reward on one answer and combines what they return."""

import asyncio
import copy
import importlib
import inspect
import math
import numbers
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from verl_ext.config.settings import Overlong, RewardPart, RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.task import Task
from verl_ext.rewards.answers.thinking import with_tags
from verl_ext.rewards.builtin import forgiving, scorer_for
from verl_ext.user_code import describe

ASYNC_CALLS = 64
"""Calls of an async reward that one process has in flight."""


@dataclass(frozen=True)
class RewardRequest:
    task: Task
    response: str
    response_length: int
    """Tokens that the policy sampled."""
    truncated: bool
    seed: int
    raw_response: str | None = None
    """The response with its special tokens, which may include `<think>`."""
    model_score: float = 0.0
    """What the reward model gave it."""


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
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def call(request: RewardRequest) -> Any:
            offered = {key: getattr(request.task, key) for key in ("data_source", "ground_truth", "extra_info")}
            offered["solution_str"] = request.response
            arguments = {key: value for key, value in offered.items() if takes_all or key in parameters}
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
                values[part.name] = _as_extras(output)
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
        overlong = self._settings.overlong
        penalty = overlong_penalty(overlong, request.response_length) if overlong else 0.0
        if overlong and overlong.log:
            extras |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return Reward(total + penalty, extras)


def overlong_penalty(overlong: Overlong, length: int) -> float:
    excess = length - (overlong.limit - overlong.buffer)
    return -overlong.factor * excess / overlong.buffer if excess > 0 else 0.0


def _builtin(request: RewardRequest) -> Any:
    truth = request.task.ground_truth
    if truth is None or isinstance(truth, list | dict):
        raise TypeError(f"Built-in scorers need one text or number as the ground truth, not {truth!r:.80}.")
    text = np.format_float_positional(truth, trim="-") if isinstance(truth, float) else str(truth)
    scorer, response = scorer_for(request.task.data_source), request.response
    if scorer is forgiving:
        response = with_tags(response, request.raw_response, request.task.text)
    return scorer(response, text, request.truncated)


def _as_extras(output: Any) -> dict[str, Any]:
    extras = _plain(output if isinstance(output, Mapping) else {"score": output})
    if not isinstance(extras.get("score"), int | float) or not isinstance(extras.get("acc", 0), int | float):
        raise ValueError(
            f"It returned {output!r:.200}. Return a finite number, or a dict whose 'score' (and 'acc', if any) is one."
        )
    return extras | {"score": float(extras["score"])}


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy and torch
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in (sorted(value, key=str) if isinstance(value, set) else value)]
    return str(value)
