"""Calls the parts of a reward on one answer and combines what they return. Runs in a scoring process."""

import copy
import importlib
import inspect
import math
import numbers
import random
import sys
import types
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from verl_ext.core.errors import UserError
from verl_ext.core.seeding import derive_seed, seed_globals
from verl_ext.rewards.answers.thinking import with_tags
from verl_ext.rewards.scorers import forgiving, scorer_for
from verl_ext.rewards.spec import Part, RewardRequest, RewardResult, RewardSpec
from verl_ext.user_code.files import describe


class Scoring:
    def __init__(self, spec: RewardSpec) -> None:
        self._spec, self.is_async = spec, False
        seed_globals(0)  # for what a user's file draws while it loads
        self._functions = [self._load(part) for part in spec.parts]

    def _load(self, part: Part) -> Callable[[RewardRequest], Any]:
        if part.model_path:
            from verl_ext.rewards.model import RewardModel

            model = RewardModel(part.model_path, self._spec.trust_remote_code, self._spec.template_date)
            return lambda request: model(request.prompt, request.response)
        if not part.code:
            return _builtin
        function = part.code.load()
        self.is_async |= inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def call(request: RewardRequest) -> Any:
            offered = {key: getattr(request.prompt, key) for key in ("data_source", "ground_truth", "extra_info")}
            offered["solution_str"] = request.response
            arguments = {key: value for key, value in offered.items() if takes_all or key in parameters}
            return function(**copy.deepcopy(arguments | part.kwargs))  # so that no call can alter a later one

        return call

    def prepare(self, request: RewardRequest) -> None:
        """Do the slow import that this request needs, before its deadline starts to run."""
        with suppress(UserError):  # `begin` reports it
            if self._spec.uses_builtin and scorer_for(request.prompt.data_source) is forgiving:
                importlib.import_module("verl_ext.rewards.answers.equivalence")

    def begin(self, request: RewardRequest) -> list[Any]:
        """Call each part, outside the event loop. One that is async gives an awaitable; one that raises, its error."""
        outputs = []
        for part, function in zip(self._spec.parts, self._functions, strict=True):
            seed_globals(seed := derive_seed(request.seed, part.name) if len(self._functions) > 1 else request.seed)
            try:
                output = function(request)
            except (Exception, SystemExit) as error:
                output = error
            outputs.append(_with_own_generators(output, seed) if inspect.isawaitable(output) else output)
        return outputs

    async def finish(self, request: RewardRequest, outputs: list[Any]) -> RewardResult:
        values, explicit = {}, []
        for part, output in zip(self._spec.parts, outputs, strict=True):
            try:
                output = await output if inspect.isawaitable(output) else output
                if isinstance(output, BaseException):
                    raise output
                values[part.name] = _as_extras(output)
            except BaseException as error:
                who = f"The reward {part.code or part.model_path or '(built in)'}"
                return RewardResult(0.0, {"score": 0.0}, f"{who} failed on {request.where}:\n{describe(error)}")
            if isinstance(output, Mapping):
                explicit.append(part.name)
            elif not part.model_path or len(outputs) == 1:
                values[part.name]["acc"] = values[part.name]["score"]
        total = sum(part.weight * values[part.name]["score"] for part in self._spec.parts)
        if len(values) == 1:
            (extras,) = values.values()
        else:
            extras = {f"{name}/{key}": value for name, own in values.items() for key, value in own.items()}
            extras["score"] = total
            for key in ("acc", "pred"):  # one that a reward states wins over one implied by a bare number
                owners = [name for name in values if key in values[name]]
                if len(owners := [name for name in owners if name in explicit] or owners) == 1:
                    extras[key] = values[owners[0]][key]
        overlong = self._spec.overlong
        penalty = overlong.penalty(request.response_length) if overlong else 0.0
        if overlong and overlong.log:
            extras |= {"overlong_reward": penalty, "overlong": penalty < 0}
        return RewardResult(total + penalty, extras)


def _builtin(request: RewardRequest) -> Any:
    truth = request.prompt.ground_truth
    if truth is None or isinstance(truth, list | dict):
        raise TypeError(f"Built-in scorers need one text or number as the ground truth, not {truth!r:.80}.")
    text = np.format_float_positional(truth, trim="-") if isinstance(truth, float) else str(truth)
    scorer, response = scorer_for(request.prompt.data_source), request.response
    if scorer is forgiving:
        response = with_tags(response, request.raw_response, request.prompt.text)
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


@types.coroutine
def _with_own_generators(awaitable: Awaitable[Any], seed: int) -> Generator[Any, Any, Any]:
    """Await with global generators that the calls running in between cannot disturb."""
    steps, torch = awaitable.__await__(), sys.modules.get("torch")
    resume: Callable[[Any], Any] = steps.send
    received = None
    seed_globals(seed)
    while True:
        try:
            waiting_for = resume(received)
        except StopIteration as stop:
            return stop.value
        python_state, numpy_state, torch_state = (
            random.getstate(),
            np.random.get_state(),
            torch and torch.get_rng_state(),
        )
        try:
            resume, received = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, received = steps.throw, error
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
