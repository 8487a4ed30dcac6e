"""Trying the user's code before any worker starts: the reward on a made-up answer, and the agent's import."""

from dataclasses import dataclass, field
from typing import Any

from verl_ext.algorithms.advantages import reward_part
from verl_ext.algorithms.group_filter import metric_value
from verl_ext.config.settings import AgentSettings, AlgorithmSettings, RewardSettings
from verl_ext.core.episode import Reward
from verl_ext.core.task import Task
from verl_ext.rewards.scorer import score_once, try_reward
from verl_ext.user_code import Reads


@dataclass
class Trial:
    """Calls the user's reward and loads their agent once on the driver, and keeps the results."""

    reward_settings: RewardSettings
    algorithm: AlgorithmSettings
    group_size: int
    reward: Reward | None = None
    """What the reward gave a made-up answer, if it could be tried."""
    episode_preview: str | None = None
    """The text of a made-up episode, with its trained tokens marked."""
    reads: dict[str, Reads] = field(default_factory=dict)
    """The files and packages that the code used, under the keys `reward` and `agent`."""
    warnings: dict[str, str] = field(default_factory=dict)

    async def try_answer(self, task: Task) -> None:
        """Score a made-up answer to the task. A failure is a `UserError`."""
        self.reward, self.reads["reward"] = await try_reward(self.reward_settings, task, self.group_size)
        self._require_extras(self.reward)

    async def try_agent(self, agent: AgentSettings, tokenizer: Any, task: Task) -> None:
        """Load the agent's code, and score a made-up episode.

        A reward may need what only a real episode has, so its failure here is only a warning.
        """
        from verl_ext.environments.hosting.sessions import EpisodeProcessPool
        from verl_ext.environments.preview import preview

        if agent.episode_function or agent.toolbox.codes:
            processes = EpisodeProcessPool(agent)
            try:
                self.reads["agent"] = await processes.start()
            finally:
                await processes.close()
        self.episode_preview, request, warning = await preview(agent, tokenizer, task)
        if warning:
            self.warnings["call_format"] = warning
        agent_may_give_reward = bool(agent.episode_function or agent.environment_keys)
        if agent_may_give_reward and not self.reward_settings.is_given:
            return
        reward, self.reads["reward"] = await score_once(self.reward_settings, request, self.group_size)
        if reward.error:
            # A made-up episode gives the reward None in place of an environment.
            if not (agent.copies_environment and "NoneType" in reward.error):
                self.warnings["trial_reward"] = f"On a made-up episode: {reward.error}"
            return
        self.reward = reward
        if not agent_may_give_reward:
            self._require_extras(reward)

    def _require_extras(self, reward: Reward) -> None:
        """Refuse a reward that lacks an extra which the filter or GDPO reads. Each look-up raises if it is missing."""
        if self.algorithm.filter:
            metric_value(self.algorithm.filter.metric, reward)
        for name in self.algorithm.gdpo_weights:
            reward_part(name, reward)
