"""The plan: each component's settings, in its own words. Only whoever assembles a run holds all of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from verl_ext.config import schema
from verl_ext.config import settings as s
from verl_ext.config.correction import correction_settings
from verl_ext.config.inputs import Inputs
from verl_ext.config.keys import flatten
from verl_ext.config.resolved import resolve_config
from verl_ext.config.secrets import storable
from verl_ext.core.redaction import known_secrets
from verl_ext.core.sampling import Sampling


def make_plan(
    config: schema.Config,
    gpus_per_node: int,
    objects: Mapping[str, Any] | None = None,
    recorded_agent: dict[str, Any] | None = None,
) -> "Plan":
    """`objects` has what the config's `python://` names stand for."""
    return Plan(**vars(resolve_config(config, gpus_per_node)), objects=objects or {}, recorded_agent=recorded_agent)


@dataclass(frozen=True, kw_only=True)
class Plan(Inputs):
    @cached_property
    def engine(self) -> s.EngineSettings:
        rollout, lora, is_vllm = self.config.rollout, self.model.lora, self.engine_name == "vllm"
        vllm = s.VllmSettings(
            gpus=rollout.tensor_model_parallel_size,
            data_ranks=rollout.data_parallel_size,
            splits_experts=rollout.expert_parallel_size > 1,
            quantization=rollout.quantization,
            memory_fraction=rollout.gpu_memory_utilization,
            chunked_prefill=rollout.enable_chunked_prefill,
            eager=rollout.enforce_eager,
            sleeps=self.shares_gpus and rollout.free_cache_engine,
            arguments=rollout.engine_kwargs.vllm,
        )
        return s.EngineSettings(
            model=self.model,
            device=self.device,
            dtype=self.engine_dtype,
            slots=self.engine_slots,
            tokens_per_pass=rollout.max_num_batched_tokens,
            kv_cache_bytes=int(rollout.kv_cache_gib * 2**30),
            prefix_caching=rollout.enable_prefix_caching,
            deterministic=self.deterministic,
            insists_on_determinism=self.config.trainer.deterministic is True,
            awaits_weights=bool(lora.start or (lora.merged and is_vllm)) if lora else is_vllm,
            vllm=vllm if is_vllm else None,
        )

    @cached_property
    def rollout(self) -> s.RolloutSettings:
        rollout = self.config.rollout
        return s.RolloutSettings(
            agent=self.agent,
            records=self.config.trainer.record_episodes,
            replays=bool(self.replayed),
            greedy_baseline=self.config.algorithm.adv_estimator == "remax",
            teacher_key=self.config.distillation.teacher_key if len(self.config.distillation.teachers) > 1 else None,
            engine=self.engine,
            reward=self.reward,
            training=self._group(rollout),
            validation=self._group(rollout.val_kwargs),
            seed=self.seed if rollout.seed is None else rollout.seed,
            setup_seed=self.seed,
            secrets=known_secrets(),
            ignore_eos=rollout.ignore_eos,
            stop=tuple(rollout.stop),
            stop_ids=tuple(rollout.stop_token_ids),
            sleeps_when_paused=rollout.free_cache_engine,
            mixes_versions=self.schedule.free,
        )

    @cached_property
    def algorithm(self) -> s.AlgorithmSettings:
        algorithm, actor = self.config.algorithm, self.config.actor
        rule, control, correction = algorithm.filter_groups, algorithm.kl_ctrl, algorithm.rollout_correction
        own_rule = self._named(rule.function) if rule.function else None
        group_filter = s.FilterSettings(metric=rule.metric, rule=own_rule, after_kl=self.filter_needs_kl)
        target = control.target_kl if control.type == "adaptive" else None
        kl = s.KlTerm(
            estimator=algorithm.kl_penalty, coefficient=control.kl_coef, target=target, horizon=control.horizon
        )
        kl_loss = s.KlTerm(estimator=actor.kl_loss_type, coefficient=actor.kl_loss_coef)
        overlong = self.config.reward.reward_kwargs.overlong_buffer_cfg
        keys, loss = algorithm.gdpo_reward_keys or [], actor.policy_loss
        weights = dict(zip(keys, algorithm.gdpo_reward_weights or [1.0] * len(keys), strict=False))
        return s.AlgorithmSettings(
            distillation=_distillation(self.config.distillation) if self.config.distillation.enabled else None,
            has_own_reference=self.has_own_reference,
            reward_weights=weights if algorithm.adv_estimator == "gdpo" else {},
            overlong_factor=overlong.penalty_factor if overlong.enable else 0.0,
            loss_options=s.LossOptions(
                tau=(actor.tau_pos, actor.tau_neg),
                clip_cov_share=loss.clip_cov_ratio,
                clip_cov_range=(loss.clip_cov_lb, loss.clip_cov_ub),
                kl_cov_share=loss.kl_cov_ratio,
                kl_cov_weight=loss.ppo_kl_coef,
            ),
            filter=group_filter if rule.enable else None,
            estimator=self._name_or_code(algorithm.adv_estimator),
            divides_by_std=algorithm.norm_adv_by_std_in_grpo,
            gamma=algorithm.gamma,
            lam=algorithm.lam,
            loss="reinforce"
            if correction.loss_type == "reinforce"
            else self._name_or_code(actor.policy_loss.loss_mode),
            clip_low=self.clip_range[0],
            clip_high=self.clip_range[1],
            clip_dual=actor.clip_ratio_c,
            value_clip=self.config.critic.cliprange_value,
            aggregation=actor.loss_agg_mode,
            loss_scale=actor.loss_scale_factor or self.config.data.max_response_length,
            masks_truncated=actor.mask_truncated,
            entropy_weight=actor.entropy_coeff,
            kl_in_loss=kl_loss if actor.use_kl_loss else None,
            kl_in_reward=kl if algorithm.use_kl_in_reward else None,
            correction=correction_settings(correction, self.importance_level),
        )

    @cached_property
    def learner(self) -> s.LearnerSettings:
        config, actor = self.config, self.config.actor
        critic_path = self.located(config.critic.model.path or config.model.path or "")
        return s.LearnerSettings(
            model=self.model,
            algorithm=self.algorithm,
            mesh=s.MeshSettings(
                device=self.device,
                dtype=self.compute_dtype,
                master_dtype=actor.fsdp_config.model_dtype,
                ranks=self.num_learners,
                shards=self.learner_shards,
                sequence_ranks=self.sequence_ranks,
                timeout_s=config.trainer.stall_timeout_s,
            ),
            passes=s.PassSettings(
                packs=config.model.use_remove_padding,
                tokens=self.micro_batch_tokens,
                episodes=actor.ppo_micro_batch_size_per_gpu,
                recomputes=self.gradient_checkpointing,
                temperature=config.rollout.temperature,
            ),
            optimizer=_optimizer(actor.optim),
            critic=s.CriticSettings(
                model=replace(self.model, path=critic_path, lora=None),
                optimizer=_optimizer(config.critic.optim),
                first_policy_step=config.trainer.critic_warmup,
            ),
            teachers=tuple(self.other_model(own.model_path or "") for own in config.distillation.teachers),
            reference=s.ReferenceSettings(
                model=self.other_model(config.ref.model.path) if config.ref.model.path else None,
                moves_every=config.ref.update_freq,
                moves_by=config.ref.update_alpha,
                offload=config.ref.fsdp_config.param_offload,
            ),
            mini_batch_groups=self.mini_batch_groups,
            stop_ids=tuple(config.rollout.stop_token_ids),
            epochs=actor.ppo_epochs,
            shuffle=actor.shuffle,
            seed=self.seed,
            deterministic=self.deterministic,
            offload_weights=actor.fsdp_config.param_offload,
            offload_optimizer=actor.fsdp_config.optimizer_offload,
            engine_trusts_tying=self.engine_name == "vllm",
            max_gap=self.max_log_prob_gap,
        )

    @cached_property
    def weights(self) -> s.WeightSettings:
        takes_turns = not self.schedule.staleness and not self.schedule.free
        is_whole = self.device == "cpu" and self.num_learners == 1 and self.engine_dtype == "float32"
        may_share = (
            self.config.trainer.weight_transfer == "auto" and self.config.actor.fsdp_config.model_dtype == "float32"
        )
        return s.WeightSettings(
            dtype="float32" if self.model.lora else self.engine_dtype,
            bucket_bytes=self.config.rollout.weight_bucket_mib * 2**20,
            in_place=may_share and takes_turns and is_whole and len(self.gpus_by_node) == 1,
            transfer=self.weight_transfer,
            takes_turns=takes_turns,
        )

    @cached_property
    def buffer(self) -> s.BufferSettings:
        data, rule = self.config.data, self.config.algorithm.filter_groups
        return s.BufferSettings(
            batch_size=data.train_batch_size,
            filtering=rule.enable,
            judged_after_kl=self.filter_needs_kl,
            draw_cap=self.draw_cap,
            draws_a_round=data.gen_batch_size or data.train_batch_size,
            on_exhausted=rule.on_exhausted,
            max_skips=rule.max_consecutive_skips,
            places=self.num_rollout_workers * self.engine_slots / self.config.rollout.n,
            carries_over=self.schedule.free,
            dumped_groups=self.validation.dumped_groups,
            max_prompt_length=data.max_prompt_length,
        )

    @cached_property
    def schedule(self) -> s.ScheduleSettings:
        trainer = self.config.trainer
        return s.ScheduleSettings(
            staleness=trainer.max_staleness,
            free=trainer.schedule == "free",
            shares_gpus=self.shares_gpus,
            epochs=self.epochs,
            profiled_steps=trainer.profile_steps or [],
        )

    @cached_property
    def validation(self) -> s.ValidationSettings:
        trainer = self.config.trainer
        return s.ValidationSettings(
            every=max(trainer.test_freq, 0),
            first=trainer.val_before_train,
            only=trainer.val_only,
            best_metric=trainer.keep_best_metric,
            best_is_lowest=trainer.keep_best_mode == "min",
            patience=trainer.early_stop_patience,
            dumped_groups=math.inf if trainer.dump_prompts < 0 else trainer.dump_prompts,
            concurrency=4 * self.num_rollout_workers * self.engine_slots,
        )

    @cached_property
    def saving(self) -> s.SaveSettings:
        trainer = self.config.trainer
        return s.SaveSettings(
            run_dir=self.run_dir,
            every=max(trainer.save_freq, 0),
            interval_s=trainer.save_interval_s or math.inf,
            in_background=trainer.async_save,
            keep=trainer.max_actor_ckpt_to_keep,
            exports_each="hf_model" in self.config.actor.checkpoint.save_contents,
            timeout_s=trainer.stall_timeout_s,
            patience_s=trainer.resource_timeout_s,
        )

    @cached_property
    def resume(self) -> s.ResumeSettings:
        trainer, ref = self.config.trainer, self.config.ref
        named = trainer.resume_from_path if trainer.resume_mode == "resume_path" else None
        return s.ResumeSettings(
            run_dir=self.run_dir,
            enabled=trainer.resume_mode != "disable",
            origin=named and str(Path(named).expanduser().resolve()),
            allowed_changes=trainer.allow_changes,
            overwrite=trainer.overwrite,
            lost_reference=ref.on_load_failure if ref.update_freq else None,
        )

    @cached_property
    def cluster(self) -> s.ClusterSettings:
        return s.ClusterSettings(
            device=self.device,
            run_dir=self.run_dir,
            joins=self.joins_cluster,
            gpus_by_node=self.gpus_by_node,
            learner_nodes=self.config.trainer.nnodes,
            reward_nodes=self.reward_nodes,
            learners=self.num_learners,
            replicas=self.num_rollout_workers,
            gpus_a_replica=self.gpus_a_replica,
            storage_units=self.config.transfer_queue.backend.SimpleStorage.num_data_storage_units
            or len(self.gpus_by_node),
            overlaps=self.schedule.staleness > 0,
            deterministic=self.deterministic,
            timeout_s=self.config.trainer.resource_timeout_s,
        )

    @cached_property
    def recovery(self) -> s.RecoverySettings:
        trainer = self.config.trainer
        return s.RecoverySettings(
            max_restarts=0 if self.is_local else trainer.max_restarts,
            stall_timeout_s=trainer.stall_timeout_s,
            start_timeout_s=max(trainer.stall_timeout_s, 600) + trainer.resource_timeout_s,
            shares_gpus=self.shares_gpus,
        )

    @cached_property
    def tracking(self) -> s.TrackingSettings:
        config, sampling = self.config, self._group(self.config.rollout).sampling
        shown = flatten(storable(config.model_dump(mode="json")), lambda key: False)
        spares_flat_groups = config.algorithm.filter_groups.enable or config.distillation.enabled
        private = "ray_kwargs.", ".engine_kwargs.", ".reward_kwargs."  # where people put access tokens
        return s.TrackingSettings(
            run_dir=self.run_dir,
            loggers=list(dict.fromkeys(config.trainer.logger)),
            project=config.trainer.project_name,
            experiment=config.trainer.experiment_name,
            config={
                key: value
                for key, value in shown.items()
                if key.startswith("reward.reward_kwargs.") or not any(part in key for part in private)
            },
            progress_bar=self.reward_workers_each > 0,  # it would draw over a debugger's prompt
            health=s.HealthSettings(
                max_response_length=None if config.rollout.ignore_eos else sampling.max_tokens,
                batch_size=config.data.train_batch_size,
                draw_cap=self.draw_cap,
                unfiltered_group_size=None if spares_flat_groups else config.rollout.n,
                may_be_stale=self.schedule.staleness > 0,
                tolerance=self.tolerance,
                reward_timeout_s=config.reward.timeout_s,
            ),
        )

    def _group(self, own: schema.Rollout | schema.ValSampling) -> s.GroupSettings:
        limit = self.config.data.max_response_length
        sampling = Sampling(
            max_tokens=limit, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k, min_p=own.min_p
        )
        return s.GroupSettings(size=own.n, sampling=sampling)


def _optimizer(optim: schema.Optim) -> s.OptimizerSettings:
    return s.OptimizerSettings(
        lr=optim.lr,
        weight_decay=optim.weight_decay,
        betas=optim.betas,
        clip_norm=optim.clip_grad,
        warmup_steps=max(optim.lr_warmup_steps, 0),
        warmup_fraction=optim.lr_warmup_steps_ratio,
        cosine_cycles=optim.num_cycles if optim.lr_scheduler_type == "cosine" else None,
        floor=optim.min_lr_ratio,
    )


def _distillation(own: schema.Distillation) -> s.DistillationSettings:
    loss = own.distillation_loss
    return s.DistillationSettings(
        teacher_keys=tuple(teacher.key or "" for teacher in own.teachers),
        estimator=loss.loss_mode,
        top_k=(loss.topk or 0) if loss.loss_mode == "forward_kl_topk" else 0,
        as_advantage=loss.use_policy_gradient,
        stands_alone=own.stands_alone,
        weight=1.0 if own.stands_alone else loss.distillation_loss_coef,
        most_loss=loss.loss_max_clamp,
        least_log_prob=loss.log_prob_min_clamp,
        clip_low=loss.clip_ratio_low,
        clip_high=loss.clip_ratio_high,
    )
