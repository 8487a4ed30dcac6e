"""An episode of several turns: played again if the infrastructure fails, left out if it keeps failing, and scored."""

import asyncio
import logging
from contextlib import closing
from dataclasses import replace
from typing import Any, Protocol

from verl_ext.config.settings import RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.outages import Failure, pause_before
from verl_ext.core.task import Task
from verl_ext.core.text import printable
from verl_ext.data.cells import BadRow
from verl_ext.environments.base import Environment, Policy
from verl_ext.environments.conversation import Conversation, Exchange
from verl_ext.environments.dialect import Dialect
from verl_ext.environments.hosting.requests import Conclusion
from verl_ext.environments.hosting.sessions import Hosts, Session
from verl_ext.environments.judging import reward_request
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.scorer import Scorer
from verl_ext.rewards.scoring import shaped

logger = logging.getLogger(__name__)


class Script(Protocol):
    """Decides what the model is asked next."""

    async def run(self, task: Task, conversation: Conversation, session: Session) -> Conclusion: ...


class Agent:
    def __init__(
        self, dialect: Dialect, script: Script, hosts: Hosts, reward: RewardSettings, scorer: Scorer, other: Environment
    ) -> None:
        """`other` gets the rows that ask for a single turn."""
        self._dialect, self._script, self._hosts, self._other = dialect, script, hosts, other
        self._reward, self._scorer, self._has_warned = reward, scorer, False

    async def play(self, task: Task, policy: Policy) -> None:
        if not task.is_played:
            return await self._other.play(task, policy)
        retries, seconds = 0, 0.0
        for attempt in range(self._dialect.settings.retries + 1):
            await asyncio.sleep(pause_before(attempt) if attempt else 0)
            conversation = Conversation(self._dialect, task, policy)
            with closing(Session(self._hosts, policy.seed)) as session:
                outcome = await self._outcome(task, conversation, session)
                retries, seconds = retries + session.retries.total(), seconds + session.seconds
                if isinstance(outcome, Failure) and outcome.may_pass and attempt < self._dialect.settings.retries:
                    self._warn_once(outcome)
                    continue
                exchanges = conversation.conclude(retries + attempt, seconds)
                if isinstance(outcome, Conclusion) and exchanges:
                    await self._score(task, policy, exchanges[-1], outcome)
                else:
                    _leave_out(task, policy, outcome if isinstance(outcome, Failure) else self._silence(conversation))
                return

    async def _outcome(self, task: Task, conversation: Conversation, session: Session) -> Conclusion | Failure:
        try:
            return await self._script.run(task, conversation, session)
        except Failure as failure:
            return failure
        except BadRow as error:
            return Failure(f"The conversation cannot be rendered: {error}", may_pass=False, by_chance=False)

    def _silence(self, conversation: Conversation) -> Failure:
        too_long = "The first prompt leaves no room for an answer. Raise data.max_prompt_length."
        unasked = "The episode function returned without asking the model. Await chat.generate()."
        return Failure(too_long if conversation.limit else unasked, may_pass=False, by_chance=False)

    def _warn_once(self, failure: Failure) -> None:
        if not self._has_warned:
            self._has_warned, lines = True, failure.message.splitlines()
            text = printable(" ".join(dict.fromkeys([lines[0], lines[-1]])))
            logger.warning("%s The episode is played again; perf/agent_retries counts such cases.", text)

    async def _score(self, task: Task, policy: Policy, last: Exchange, conclusion: Conclusion) -> None:
        own, episode = conclusion.extras, policy.episode
        if own and (self._dialect.settings.function or not self._reward.is_given):
            episode.reward = shaped(own["score"], own, self._reward.overlong, len(episode.sampled))
        else:
            await self._scorer.submit(episode, agent_request(task, policy, self._dialect, last, conclusion))


def agent_request(
    task: Task, policy: Policy, dialect: Dialect, last: Exchange, conclusion: Conclusion
) -> RewardRequest:
    episode, own = policy.episode, conclusion.messages
    turns = episode.activity.turns if episode.activity else 0
    facts: dict[str, Any] = {"tool_rewards": [], "tool_metrics": [], "turn_scores": [], "num_turns": turns}
    task = replace(task, extra_info=task.extra_info | facts | conclusion.facts)
    request = reward_request(task, episode, policy.seed, dialect.tokenizer, last.observed_text)
    messages = own if own and last.number is not None else last.messages
    return replace(request, conversation=messages, environment_extras=conclusion.extras)


def _leave_out(task: Task, policy: Policy, failure: Failure) -> None:
    error = f"On {task.where}: {failure.message}"
    policy.episode.end = "failed"
    policy.episode.reward = Reward(error=error, by_chance=failure.by_chance, left_out=True)
