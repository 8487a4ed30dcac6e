"""One learner rank. Every method is a collective: all ranks call it, each with its own share."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from verl_ext.algorithms import estimation
from verl_ext.algorithms.kl import next_kl_coefficient
from verl_ext.algorithms.losses import Aggregation
from verl_ext.algorithms.objective import PolicyObjective, critic_objective
from verl_ext.algorithms.sample import Sample, fill
from verl_ext.algorithms.stats import Stats
from verl_ext.config.plan import Plan
from verl_ext.core.records import Tag, Update
from verl_ext.core.seeding import derive_seed, seed_globals
from verl_ext.data.tokenizer import load_tokenizer
from verl_ext.learner import building
from verl_ext.learner.learning_rate import learning_rate
from verl_ext.learner.metrics import observe_gap, step_metrics
from verl_ext.learner.packing import rank_of_each
from verl_ext.learner.ranks import Ranks
from verl_ext.learner.sharded_model import ShardedModel, local
from verl_ext.models.loading import release_freed_memory
from verl_ext.system.timeline import span
from verl_ext.user_code.files import UserCode


def configure_torch(plan: Plan, threads: int) -> None:
    torch.set_num_threads(threads)
    if plan.deterministic and plan.device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(plan.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


class Learner:
    def __init__(self, plan: Plan, ranks: Ranks, code: dict[str, UserCode], total_steps: int | None) -> None:
        """`code` may hold the user's "advantage" and "loss"."""
        self.plan, self.ranks, self._total_steps, config = plan, ranks, total_steps, plan.config
        self.policy = ShardedModel(building.build_policy(plan, ranks), plan, ranks, config.actor.optim)
        self.tokenizer: Any = load_tokenizer(plan) if ranks.rank == 0 else None
        """For checkpoints, which must hold the one that the run began with."""
        self.reference = self.critic = None
        if plan.uses_reference and not config.model.lora_rank:
            self.reference = ShardedModel(building.build_reference(plan, ranks), plan, ranks)
        if plan.uses_critic:
            self.critic = ShardedModel(building.build_critic(plan, ranks), plan, ranks, config.critic.optim)
        self.base_fingerprint = self.policy.fingerprint(frozen_too=True)
        self.advantages: dict[str, float] = {}
        """Of the last batch, by key, each averaged over its tokens."""
        seed_globals(derive_seed(plan.seed, "learner", ranks.rank))
        if plan.device == "cuda":
            torch.cuda.manual_seed(derive_seed(plan.seed, "learner device", ranks.rank))
        functions = {role: user_code.load() for role, user_code in code.items()}
        self._estimator, self._correction = functions.get("advantage"), estimation.Correction(plan)
        self._objective = PolicyObjective(plan, self._correction, functions.get("loss"))
        self.offload(True)

    @property
    def passes(self) -> int:
        return sum(model.passes for model in (self.policy, self.reference, self.critic) if model)

    def share(self, tags: list[Tag]) -> list[Tag]:
        """This rank's part of each mini-batch, balanced by tokens."""
        own = []
        for draws in self._mini_batches(tags):
            members = [tag for tag in tags if tag.draw in draws]
            owners = rank_of_each([tag.prompt_length + tag.response_length for tag in members], self.ranks.count)
            own += [tag for tag, owner in zip(members, owners, strict=True) if owner == self.ranks.rank]
        return own

    def final_rewards(self, samples: list[Sample], kl_coefficient: float) -> dict[str, float]:
        """Each answer's reward after KL, for the filter. The samples keep their log-probs."""
        with self.on_device():
            self._score_old(samples, {})
            self._score_reference(samples, {})
        for sample in samples:
            estimation.add_rewards(sample, self.plan, kl_coefficient, Stats())
        return {sample.tag.key: sample["rewards"].sum().item() for sample in samples}

    def update(self, step: int, tags: list[Tag], samples: list[Sample], kl_coefficient: float) -> Update:
        config, stats, metrics = self.plan.config, Stats(), dict[str, float]()
        schedule = [
            draws for epoch in range(config.actor.ppo_epochs) for draws in self._mini_batches(tags, (step, epoch))
        ]
        trains_policy = step >= config.trainer.critic_warmup
        with self.on_device():
            self._prepare(tags, samples, schedule[0] if trains_policy else set(), kl_coefficient, stats, metrics)
            batches = [[sample for sample in samples if sample.tag.draw in draws] for draws in schedule]
            if self.critic:
                with span("update_critic", metrics):
                    metrics |= self._train_critic(self.critic, step, batches, stats)
            if trains_policy:
                with span("update_actor", metrics):
                    metrics |= self._train_policy(step, samples, batches, stats)
            else:
                observe_gap(samples, stats)
            if self.reference and config.ref.update_freq and step % config.ref.update_freq == 0:
                for name, parameter in self.reference.parameters.items():
                    local(parameter).lerp_(local(self.policy.parameters[name]), config.ref.update_alpha)
            fingerprint = self.policy.fingerprint()
        release_freed_memory()  # gradients and activations make way for the engine's weights
        metrics |= step_metrics(samples, stats, len(schedule), self.ranks)
        own = {sample.tag.key: sample["advantages"].mean().item() for sample in samples}
        self.advantages = {key: value for share in self.ranks.gather(own) for key, value in share.items()}
        if config.algorithm.use_kl_in_reward:
            metrics["actor/reward_kl_penalty_coeff"] = kl_coefficient
            mean_kl = metrics["actor/reward_kl_penalty"]
            kl_coefficient = next_kl_coefficient(kl_coefficient, config.algorithm.kl_ctrl, mean_kl, len(tags))
        if config.actor.use_kl_loss:
            metrics["actor/kl_coef"] = config.actor.kl_loss_coef
        return Update(metrics, kl_coefficient, fingerprint)

    def log_prob_gap(self, samples: list[Sample]) -> tuple[float, float]:
        """The largest and the mean difference between the engine's log-probs and ours."""
        with self.on_device():
            self._score_old(samples, {})
        observe_gap(samples, stats := Stats())
        gap = stats.pooled(self.ranks)["gap"]
        return gap.max, gap.mean

    def perturb(self) -> None:
        """Change every trained tensor, so that a check of weight transfer notices any that goes stale."""
        generator = torch.Generator().manual_seed(self.ranks.rank % self.ranks.shard_count)
        for values in map(local, self.policy.parameters.values()):
            if values.numel():
                size = 0.1 * values.abs().mean().item() or 0.02
                values.add_(torch.randn(values.shape, generator=generator).to(values.device), alpha=size)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        self.offload(False)
        yield
        self.offload(True)

    def offload(self, to_host: bool) -> None:
        if self.plan.device != "cuda":
            return
        device, fsdp = torch.device("cpu") if to_host else self.ranks.device, self.plan.config.actor.fsdp_config
        for model in filter(None, (self.policy, self.critic)):
            model.move(device, fsdp.param_offload, fsdp.optimizer_offload)
        if self.reference:
            self.reference.move(device, self.plan.config.ref.fsdp_config.param_offload)
        torch.cuda.empty_cache()  # a colocated engine is about to want the memory

    def _mini_batches(self, tags: list[Tag], pass_identity: tuple[int, int] | None = None) -> list[set[int]]:
        draws, size = [draw for draw, _ in groupby(tag.draw for tag in tags)], self.plan.mini_batch_groups
        if pass_identity and self.plan.config.actor.shuffle:
            random.Random(derive_seed(self.plan.seed, "mini-batches", *pass_identity)).shuffle(draws)
        return [set(draws[start : start + size]) for start in range(0, len(draws), size)]

    def _prepare(
        self,
        tags: list[Tag],
        samples: list[Sample],
        first: set[int],
        kl_coefficient: float,
        stats: Stats,
        metrics: dict[str, float],
    ) -> None:
        """Add what the losses need. The first update's own pass is the old policy's, so its draws need no other."""
        plan, correction = self.plan, self._correction
        bypass = correction.settings.bypass_mode
        if not plan.filter_needs_kl:  # else both passes ran before the filter
            needed_first = plan.config.algorithm.use_kl_in_reward or correction.normalises
            if needed_first or not first or (correction.rejects and not bypass):
                self._score_old(samples, metrics)
            elif not bypass and any(tag.draw not in first for tag in tags):
                self._score_old([sample for sample in samples if sample.tag.draw not in first], metrics)
            if plan.uses_reference:
                self._score_reference(samples, metrics)
        if self.critic:
            with span("values", metrics):
                self.critic.run(samples, lambda batch, values: fill(batch, "values", values))
        with span("adv", metrics):
            for sample in samples:
                estimation.add_mask(sample, plan, correction, stats)
                estimation.add_rewards(sample, plan, kl_coefficient, stats)
            estimation.add_advantages(samples, tags, plan, self.ranks, self._estimator)

    def _score_old(self, samples: list[Sample], metrics: dict[str, float]) -> None:
        def keep(batch: list[Sample], log_probs: Tensor, entropy: Tensor) -> None:
            fill(batch, "old_log_probs", log_probs)
            fill(batch, "entropy", entropy)

        with span("old_log_prob", metrics):
            self.policy.run(samples, keep)

    def _score_reference(self, samples: list[Sample], metrics: dict[str, float]) -> None:
        with span("ref", metrics), nullcontext() if self.reference else self.policy.without_adapters():
            (self.reference or self.policy).run(samples, lambda batch, own, _: fill(batch, "ref_log_probs", own))

    def _aggregation(self, batch: list[Sample]) -> Aggregation:
        counts = [count for own in self.ranks.gather([int(s["mask"].sum()) for s in batch]) for count in own if count]
        actor = self.plan.config.actor
        scale = actor.loss_scale_factor or self.plan.config.data.max_response_length
        return Aggregation(actor.loss_agg_mode, sum(counts), len(counts), scale)

    def _train_policy(
        self, step: int, samples: list[Sample], batches: list[list[Sample]], stats: Stats
    ) -> dict[str, float]:
        lr, norms = learning_rate(self.plan.config.actor.optim, step, self._total_steps), list[float]()
        mean_weight = self._correction.mean_weight(samples, self.ranks) if self._correction.normalises else 1.0
        for batch in batches:
            loss = partial(self._objective, aggregation=self._aggregation(batch), mean_weight=mean_weight, stats=stats)
            learning = list(filter(self._objective.has_gradient, batch))
            anything_to_learn = any(self.ranks.gather(bool(learning)))  # if not, the pass is for the metrics alone
            self.policy.run(learning if anything_to_learn else batch, loss, backward=anything_to_learn)
            if not norms:
                observe_gap(samples, stats)
            with span("optimizer"):
                norms.append(self.policy.step(lr))
        return {"actor/lr": lr, "actor/grad_norm": sum(norms) / len(norms)}

    def _train_critic(
        self, critic: ShardedModel, step: int, batches: list[list[Sample]], stats: Stats
    ) -> dict[str, float]:
        settings, norms = self.plan.config.critic, []
        lr = learning_rate(settings.optim, step, self._total_steps)
        for batch in batches:
            loss = partial(
                critic_objective, clip=settings.cliprange_value, aggregation=self._aggregation(batch), stats=stats
            )
            critic.run(batch, loss, backward=True)
            norms.append(critic.step(lr))
        return {"critic/lr": lr, "critic/grad_norm": sum(norms) / len(norms)}
