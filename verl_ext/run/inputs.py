"""Everything that is read and checked before a worker starts."""

from dataclasses import dataclass

from verl_ext.algorithms.group_filter import GroupFilter, metric_value
from verl_ext.config.plan import Plan
from verl_ext.core.errors import UserError
from verl_ext.core.task import Prompt
from verl_ext.data.stream import Datasets, open_data
from verl_ext.rewards import RewardResult, RewardSpec, try_reward
from verl_ext.user_code.files import UserCode


@dataclass(frozen=True)
class Inputs:
    data: Datasets
    reward: RewardSpec
    code: dict[str, UserCode]
    """The user's "advantage", "loss" and "filter", where given."""

    @classmethod
    def read(cls, plan: Plan) -> "Inputs":
        algorithm = plan.config.algorithm
        references = {
            "advantage": algorithm.adv_estimator,
            "loss": plan.config.actor.policy_loss.loss_mode,
            "filter": algorithm.filter_groups.function,
        }
        code = {role: UserCode.parse(name) for role, name in references.items() if name and ":" in name}
        for user_code in code.values():
            user_code.load()
        inputs = cls(reward=RewardSpec.from_config(plan.config), data=open_data(plan), code=code)
        inputs._check(plan)
        return inputs

    def first_prompts(self, count: int) -> list[Prompt]:
        prompts = (self.data.train.prompt(draw) for draw in range(len(self.data.train)))
        usable = (prompt for prompt in prompts if prompt.token_ids is not None)
        return [prompt for _, prompt in zip(range(count), usable, strict=False)]

    def try_reward(self, plan: Plan) -> RewardResult:
        result, rule = try_reward(self.reward, self.first_prompts(1)[0]), plan.config.algorithm.filter_groups
        if rule.enable:
            metric_value(rule.metric, result.score, result.extras)
        return result

    def group_filter(self, plan: Plan) -> GroupFilter:
        return GroupFilter(
            plan.config.algorithm.filter_groups, self.code["filter"].load() if "filter" in self.code else None
        )

    def _check(self, plan: Plan) -> None:
        data, trainer, batch = self.data, plan.config.trainer, plan.config.data.train_batch_size
        self.reward.check_sources(
            data.train.data_sources | (data.validation.data_sources if data.validation else set())
        )
        if not data.validation and (trainer.val_only or trainer.keep_best_metric):
            raise UserError("trainer.val_only and trainer.keep_best_metric need validation data. Set data.val_files.")
        if plan.epochs and plan.epochs * len(data.train) < batch and not trainer.val_only:
            raise UserError(
                f"{plan.epochs} epoch(s) of {len(data.train)} rows cannot fill one batch of {batch} prompts. "
                "Lower data.train_batch_size or raise trainer.total_epochs."
            )
