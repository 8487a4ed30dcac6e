"""Partial rollouts on a rollout worker: episodes that sample only as many tokens as the driver has allowed.

An episode that wants more is *suspended*: it waits inside `sample`, with its tools' sessions open, while the weights
may change. `OpenGroup.advance` allows a further round, and waits until it is known whether the group ends in it.

Each answer is kept under a digest of its request. So an episode can be run again from its start, on any worker, and
gets the answers that it had. That is how it goes on after a checkpoint, a lost worker, or the loss of its sessions.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from verl_ext.core.episode import Turn
from verl_ext.core.summaries import Attempt
from verl_ext.core.task import Task
from verl_ext.environments.base import Environment
from verl_ext.rollout.policy import RecordingPolicy, Sampler
from verl_ext.rollout.saved_answers import Answers, SavedAnswer, decode_answers, encode_answers, turn_digest
from verl_ext.system.activity import bounded_waits, session_waits

logger = logging.getLogger(__name__)
_POLL_S = 0.1
_OVERLAP_PATIENCE_S = 10


class OpenGroup:
    """One attempt at a draw, from its first round to its last."""

    playing: asyncio.Task[None]

    def __init__(self, task: Task, attempt: Attempt, round_tokens: int, saved: bytes | None) -> None:
        self.task, self.attempt, self.round_tokens = task, attempt, round_tokens
        self._saved = decode_answers(saved) if saved else {}
        self.policies: list[SuspendablePolicy] = []
        self.allowed_tokens = 0
        """How many tokens each episode may have sampled, over all its turns."""
        self._changed = asyncio.Event()

    def new_policy(self, sampler: Sampler, key: str, seed: int) -> RecordingPolicy:
        self.policies.append(SuspendablePolicy(sampler, key, seed, self, self._saved.get(seed, {})))
        return self.policies[-1]

    def start(self, playing: Coroutine[Any, Any, None]) -> None:
        self.playing = asyncio.create_task(playing)
        self.playing.add_done_callback(lambda _: self.notify())

    @property
    def is_idle(self) -> bool:
        """Whether nothing more will happen until another round is allowed."""
        suspended = [policy.is_suspended for policy in self.policies if not policy.has_ended]
        return self.playing.done() or (bool(suspended) and all(suspended))

    @property
    def unused_tokens(self) -> int:
        return sum(policy.unused_tokens for policy in self.policies)

    async def advance(self, rounds: int) -> bool:
        """Allow so many rounds in all. Return whether the group ends in them, or raise the error of an episode."""
        self._allow(rounds)
        await self.until(lambda: self.playing.done() or self._goes_on)
        if self.playing.done() and not self.playing.cancelled():
            self.playing.result()
        return not self._goes_on

    async def finish_rounds(self, rounds: int) -> None:
        """Allow so many rounds in all, and wait until every episode has ended or is suspended."""
        self._allow(rounds)
        await self.until(lambda: self.is_idle)

    def encoded_answers(self) -> bytes:
        return encode_answers({policy.seed: policy.answers for policy in self.policies})

    def notify(self) -> None:
        """Have all who wait in `until` test their condition again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    @property
    def _goes_on(self) -> bool:
        return any(policy.is_suspended or policy.tokens_sampled > self.allowed_tokens for policy in self.policies)

    def _allow(self, rounds: int) -> None:
        self.allowed_tokens = rounds * self.round_tokens
        self.notify()


class SuspendablePolicy(RecordingPolicy):
    """The policy of one episode in an `OpenGroup`. It sends one request for each round of an answer."""

    def __init__(self, sampler: Sampler, key: str, seed: int, group: OpenGroup, answers: Answers) -> None:
        super().__init__(sampler, key, seed)
        self._group = group
        self.answers = answers
        self.has_ended = False
        self._asked: set[str] = set()
        """The digests of the turns that the episode has asked for, since it was last run from its start."""
        self._waits = 0
        self._playing: asyncio.Task[None] | None = None

    @property
    def tokens_sampled(self) -> int:
        return sum(len(answer.segment.tokens) for answer in self.answers.values())

    @property
    def unused_tokens(self) -> int:
        return sum(len(answer.segment.tokens) for digest, answer in self.answers.items() if digest not in self._asked)

    @property
    def is_suspended(self) -> bool:
        return self._waits > 0 and not self._has_tokens_left()

    async def play(self, environment: Environment, task: Task) -> None:
        while True:
            self._asked.clear()
            playing = self._playing = asyncio.create_task(environment.play(task, self))
            try:
                await playing
                break
            except asyncio.CancelledError:
                if self._playing or asyncio.current_task().cancelling():  # type: ignore[union-attr]
                    raise
            await self._wait_for_tokens()
        self.has_ended = True
        self._group.notify()

    def give_up_sessions(self) -> bool:
        """End a suspended episode, which is run again once it may go on. Return False if that has already happened."""
        playing, self._playing = self._playing, None
        return bool(playing and playing.cancel())

    async def sample(self, turn: Turn, may_continue: bool = False) -> None:
        engine, group = self._sampler.engine, self._group
        request = self._request(turn, may_continue)
        self._asked.add(digest := turn_digest(request))
        answer = self.answers.setdefault(digest, SavedAnswer())
        turn.answer = answer.segment
        if answer.turns_asked:
            await self._wait_for_overlapping_turns(answer.turns_asked)
        while answer.finish_reason is None:
            length = whole_length = request.sampling.max_tokens
            # With overlapping turns, timing would decide which of them gets a round's last tokens. So they are not cut.
            if not self.episode.turns_may_overlap:
                await self._wait_for_tokens()
                left_in_round = group.round_tokens - self.tokens_sampled % group.round_tokens
                length = min(whole_length, len(turn.answer.tokens) + left_in_round)
            part = replace(
                request,
                sampling=replace(request.sampling, max_tokens=length),
                sampled=turn.sampled_by(engine.version),  # Older tokens are computed afresh, as a prompt is.
                may_continue=may_continue or length < whole_length,
            )
            reason = await engine.sample(turn.answer, part)
            if reason == "stop" or length == whole_length:
                answer.finish_reason = reason
                answer.turns_asked = len(self._asked) if self.episode.turns_may_overlap else 0
        turn.finish_reason = answer.finish_reason
        group.notify()

    def _has_tokens_left(self) -> bool:
        return self.tokens_sampled < self._group.allowed_tokens

    async def _wait_for_overlapping_turns(self, count: int) -> None:
        """Hold a saved answer back for the turns that were asked while it was sampled, so that they overlap again."""
        self._group.notify()
        with suppress(TimeoutError), bounded_waits:  # the episode may have gone another way
            await asyncio.wait_for(self._group.until(lambda: len(self._asked) >= count), _OVERLAP_PATIENCE_S)

    async def _wait_for_tokens(self) -> None:
        if self._has_tokens_left():
            return
        self._waits += 1
        self._group.notify()
        try:
            await self._group.until(self._has_tokens_left)
        finally:
            self._waits -= 1


async def free_sessions_on_demand(groups: Collection[OpenGroup]) -> None:
    """Take the sessions from suspended episodes while others wait for one, or those might wait for ever."""
    suspended: set[SuspendablePolicy] = set()
    has_warned = False
    while True:
        await asyncio.sleep(_POLL_S)
        policies = [policy for group in groups for policy in group.policies] if session_waits.count else []
        earlier, suspended = suspended, {policy for policy in policies if policy.is_suspended}
        if sum(policy.give_up_sessions() for policy in earlier & suspended) and not has_warned:
            has_warned = True
            logger.warning(
                "Open episodes give up their sessions for others, and repeat their calls when they go on. That "
                "happens if they outnumber actor_rollout_ref.rollout.agent.max_processes or a server's sessions, or "
                "if several workers share an OpenEnv server. A lower rollout.partial_groups opens fewer."
            )
