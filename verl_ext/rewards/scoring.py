"""Calls the parts of a reward on one answer, or on a group's, and combines what they return."""

import asyncio
import copy
import importlib
import inspect
import math
from bdb import BdbQuit
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from verl_ext.compat.verl.reward_score import reward_score_stand_ins
from verl_ext.config.settings import RewardPart, RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.errors import UserError
from verl_ext.core.outages import is_outage, is_transient, retry_after
from verl_ext.core.redaction import without_known_secrets
from verl_ext.core.seeding import Generators, derive_seed
from verl_ext.core.values import as_extras
from verl_ext.rewards.answers.thinking import with_tags
from verl_ext.rewards.builtin import forgiving, scorer_for
from verl_ext.rewards.overlong import shaped
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.signatures import Signature
from verl_ext.user_code import Reads, UserFile, describe, reads_by
from verl_ext.user_code.reads import recording_reads

ASYNC_CALLS = 64
"""Calls of an async reward that one process has in flight."""
_NOT_APPLICABLE = object()


@dataclass(frozen=True)
class _Function:
    part: RewardPart
    call: Callable[[list[RewardRequest]], Any]
    takes_group: bool = False


@dataclass(frozen=True)
class RewardTraits:
    """What only the process that has loaded a reward knows of it."""

    takes_groups: bool
    reads: Reads
    """Empty until it has scored a trial answer."""


class Scoring:
    def __init__(self, settings: RewardSettings) -> None:
        self._settings, self.capacity, self._has_tried = settings, 1, False
        self._trial = f"trial of {[part.code and part.code.digest for part in settings.parts]}"
        with Generators(0):  # for what a user's file draws while it loads
            self._functions = [self._load(part) for part in settings.parts]

    def _load(self, part: RewardPart) -> _Function:
        if part.model_path:
            return _Function(part, lambda requests: requests[0].model_score)
        if not part.code:
            return _Function(part, lambda requests: _builtin(requests[0], self._settings.needs_truth))
        with_verl: Callable[[], AbstractContextManager[None]] = nullcontext
        if isinstance(part.code, UserFile) and any(name.startswith("verl.") for name in part.code.imported_names()):
            with_verl = partial(reward_score_stand_ins, scorer_for)
        with with_verl():
            function = part.code.load()
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            self.capacity = ASYNC_CALLS
        signature = Signature(function, part)

        def call(requests: list[RewardRequest]) -> Any:
            arguments = copy.deepcopy(
                signature.arguments(requests) | part.function.reward_kwargs
            )  # so that no call alters a later one
            with with_verl():
                return function(**arguments)

        return _Function(part, call, takes_group=signature.takes != "answer")

    def prepare(self, requests: list[RewardRequest] | Literal["traits"]) -> None:
        """Do the slow import that these need, before their deadline starts to run."""
        with suppress(UserError):  # `begin` reports it
            if (
                requests != "traits"
                and self._settings.uses_builtin
                and scorer_for(requests[0].task.data_source) is forgiving
            ):
                importlib.import_module("verl_ext.rewards.answers.equivalence")

    def begin(self, requests: list[RewardRequest] | Literal["traits"]) -> Awaitable[Any]:
        """Call each part now on answers to one prompt. One that is async is awaited with the rest of the work.

        The result is a reward for each. For "traits", it is the `RewardTraits`.
        """
        if requests == "traits":
            takes_groups = any(function.takes_group for function in self._functions)
            return asyncio.sleep(0, RewardTraits(takes_groups, self._reads() if self._has_tried else Reads()))
        recording = ExitStack()
        if requests[0].is_trial:
            self._has_tried = True
            recording.enter_context(recording_reads(self._trial))
        started = {
            function.part.name: [
                self._start(function, together)
                for together in ([requests] if function.takes_group else [[request] for request in requests])
            ]
            for function in self._functions
            if function.part.scores(requests[0].task.data_source)
        }
        return self._finish(requests, started, recording)

    def _reads(self) -> Reads:
        return reads_by((part.code for part in self._settings.parts), self._trial)

    def _start(self, function: _Function, requests: list[RewardRequest]) -> Any:
        seed = derive_seed(requests[0].seed, function.part.name) if len(self._functions) > 1 else requests[0].seed
        try:
            with Generators(seed):
                output = function.call(requests)
        except BdbQuit:  # whoever leaves the debugger wants the run to end
            raise
        except (Exception, SystemExit) as error:
            output = error
        return Generators(seed).awaiting(output) if inspect.isawaitable(output) else output

    async def _finish(
        self, requests: list[RewardRequest], started: dict[str, list[Any]], recording: ExitStack
    ) -> list[Reward]:
        with recording:
            results = iter(await asyncio.gather(*(_result(output) for own in started.values() for output in own)))
        outputs = {}
        for function in (function for function in self._functions if function.part.name in started):
            own = [next(results) for _ in started[function.part.name]]
            outputs[function.part.name] = _of_each(own[0], len(requests)) if function.takes_group else own
        return [
            self._combined(request, {name: own[number] for name, own in outputs.items()})
            for number, request in enumerate(requests)
        ]

    def _combined(self, request: RewardRequest, outputs: dict[str, Any]) -> Reward:
        parts, values, explicit = self._settings.parts, {}, []
        if not outputs:
            return Reward(error=f"No reward lists the source of {request.task.where} in its data_sources.")
        for part in (part for part in parts if outputs.get(part.name, _NOT_APPLICABLE) is not _NOT_APPLICABLE):
            try:
                if isinstance(output := outputs[part.name], BaseException):
                    raise output
                values[part.name] = as_extras(output)
            except BaseException as error:
                who = f"The reward {part.code or part.model_path or '(built in)'}"
                cause = str(error) if isinstance(error, UserError) else describe(error)
                return Reward(
                    error=f"{who} failed on {request.task.where}:\n{cause}",
                    by_chance=is_transient(error),
                    outage=is_outage(error),
                    retry_after_s=retry_after(error),
                )
            if isinstance(output, Mapping):
                explicit.append(part.name)
            elif not part.model_path or len(parts) == 1:
                values[part.name]["acc"] = values[part.name]["score"]
        total = sum(part.function.weight * values[part.name]["score"] for part in parts if part.name in values)
        extras = _merged(values, explicit, total) if len(parts) > 1 or not values else values[parts[0].name]
        if own := request.environment_extras:
            total, extras = total + own["score"], extras | {"score": extras["score"] + own["score"]}
            extras |= {f"environment/{name}": value for name, value in own.items()}
        extras = without_known_secrets(extras)  # only this process knows a key that the reward loaded from `.env`
        return shaped(total, extras, self._settings.reward_kwargs, len(request.response_ids))


async def _result(output: Any) -> Any:
    """Or the error that it ends in."""
    try:
        return await output if inspect.isawaitable(output) else output
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or ((task := asyncio.current_task()) and task.cancelling()):
            raise
        return error


def _of_each(output: Any, count: int) -> list[Any]:
    """A group's output, answer by answer. As in TRL, None or NaN means that the reward does not apply."""
    output = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(output, BaseException) and not (isinstance(output, list | tuple) and len(output) == count):
        output = UserError(f"It returned {output!r:.200}. Return a list with an entry for each of the {count} answers.")
    if isinstance(output, BaseException):
        return [output] * count
    return [_NOT_APPLICABLE if own is None or (isinstance(own, float) and math.isnan(own)) else own for own in output]


def _merged(values: dict[str, dict[str, Any]], explicit: list[str], total: float) -> dict[str, Any]:
    extras = {f"{name}/{key}": value for name, own in values.items() for key, value in own.items()}
    extras |= {"score": float(total)} | ({} if values else {"acc": 0.0})
    for key in ("acc", "pred", "pred_key"):  # one that a reward states wins over one implied by a bare number
        owners = [name for name in values if key in values[name]]
        if len(owners := [name for name in owners if name in explicit] or owners) == 1:
            extras[key] = values[owners[0]][key]
    return extras


def _builtin(request: RewardRequest, needs_truth: bool) -> Any:
    truth = request.task.ground_truth
    if truth is None and not needs_truth:
        return 0.0
    if truth is None or isinstance(truth, list | dict):
        raise TypeError(f"Built-in scorers need one text or number as the ground truth, not {truth!r:.80}.")
    text = np.format_float_positional(truth, trim="-") if isinstance(truth, float) else str(truth)
    scorer = scorer_for(request.task.data_source)
    before = request.task.text if request.before_last_turn is None else request.before_last_turn
    response = with_tags(request.response, request.raw_last_turn, before) if scorer is forgiving else request.response
    return scorer(response, text, request.finish_reason != "stop")
