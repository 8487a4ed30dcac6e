"""Refuse combinations that cannot work, and point out settings that would do nothing."""

import importlib.util
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from verl_ext.config.correction import correction_settings
from verl_ext.config.keys import settings_of
from verl_ext.config.resolved import Resolved
from verl_ext.config.schema import Config
from verl_ext.config.verl_keys import ARR, CORRECTION, OVERLONG, expand
from verl_ext.core.errors import UserError

ESTIMATORS = ("grpo", "rloo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "gae")
LOSSES = ("vanilla", "gspo", "cispo")


def check_config(config: Config) -> list[str]:
    """Everything that needs no hardware. Raises one `UserError` with all the problems, or returns notes."""
    _refuse([*_inputs(config), *_objective(config), *_sampling(config), *_rewards(config), *_running(config)])
    correction_settings(config.algorithm.rollout_correction, None)
    return list(_config_notes(config))


def check_plan(plan: Resolved) -> list[str]:
    """Everything that depends on the kind and number of devices. Whether they exist is not checked here."""
    _refuse([*_placement(plan), *_determinism(plan), *_vllm_limits(plan)])
    notes: list[str] = []
    if plan.device == "cpu":
        offload = f"{ARR}.{{actor,ref}}.fsdp_config.*_offload"
        notes += _idle(plan.config, "on CPU", offload, f"{ARR}.rollout.{{n_gpus_per_node,gpu_memory_utilization}}")
    if plan.sequence_ranks < (asked := plan.config.actor.ulysses_sequence_parallel_size):
        cause = f"{plan.num_learners} learner(s)" if plan.config.model.use_remove_padding else "use_remove_padding=false"
        notes.append(f"ulysses_sequence_parallel_size={asked} runs as {plan.sequence_ranks}, the most with {cause}.")
    if plan.engine_name == "torch":
        notes += _idle(plan.config, "with the torch engine, which always merges", f"{ARR}.model.lora.merge")
        notes += _idle(plan.config, "with the torch engine", f"{ARR}.rollout.{{enforce_eager,engine_kwargs.vllm}}")
    return notes


def unmet_need(plan: Resolved, gpus_here: int) -> str | None:
    """Say what this machine lacks for a run on it alone. A rollout pool may be its other GPUs."""
    needed = plan.gpus_by_node
    nodes = len(needed) - (plan.device == "cuda" and plan.rollout_nodes == 1)
    if nodes > 1 or sum(needed) > gpus_here:
        return (
            f"The run needs {nodes} node(s) and {sum(needed)} GPU(s); available: this machine, with {gpus_here} "
            "GPU(s). Lower trainer.nnodes and trainer.n_gpus_per_node, set trainer.device=cpu, or give a cluster in "
            "RAY_ADDRESS."
        )
    if plan.engine_name == "vllm" and not importlib.util.find_spec("vllm"):
        return "vLLM is not installed. Install the `vllm` extra, or set actor_rollout_ref.rollout.name=torch."
    return None


def guarantee(plan: Resolved) -> str:
    """One sentence on how far this run can be reproduced."""
    if plan.config.trainer.schedule == "free":
        return "Not reproducible: under the free schedule, timing decides which weights write each token."
    if plan.device == "cpu" and plan.engine_name == "vllm":
        return "Seeded, but not bit for bit: the last bits of vLLM's results on CPU depend on how requests are batched."
    if plan.device == "cuda" and plan.engine_name == "torch":
        return "Seeded, but not bit for bit: the torch engine is not batch-invariant on GPUs."
    gpu_kernels = "vLLM's batch-invariant mode and CUDA's deterministic flags"
    if not plan.deterministic:
        kernels = gpu_kernels if plan.device == "cuda" else "batch-invariant kernels"
        return f"Seeded, but not bit for bit: trainer.deterministic=true turns on {kernels}."
    if plan.device == "cuda":
        return f"Meant to be bit for bit, through {gpu_kernels}, but this has never been run on a GPU."
    return "Bit for bit on the same machine and learner count, whatever the timing, rollout workers or resumes."


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))


def _inputs(config: Config) -> Iterator[str]:
    data, trainer = config.data, config.trainer
    if not config.model.path:
        yield f"No model: set {ARR}.model.path, or try experiment=quickstart."
    if not data.train_files:
        yield "No data: set data.train_files, or try experiment=quickstart."
    if data.train_max_samples == 0:
        yield "data.train_max_samples=0 leaves nothing to train on; -1 uses all rows."
    if data.apply_chat_template is False and (data.apply_chat_template_kwargs or config.model.custom_chat_template):
        yield "data.apply_chat_template=false does not go with apply_chat_template_kwargs or custom_chat_template."
    if not (data.val_files or data.val_split) or data.val_max_samples == 0:
        for key in ("val_only", "keep_best_metric"):
            if getattr(trainer, key):
                yield f"trainer.{key} needs validation rows: set data.val_files."


def _objective(config: Config) -> Iterator[str]:
    algorithm, correction = config.algorithm, config.algorithm.rollout_correction
    loss = config.actor.policy_loss.loss_mode
    for key, value, known in (
        ("algorithm.adv_estimator", algorithm.adv_estimator, ESTIMATORS),
        (f"{ARR}.actor.policy_loss.loss_mode", loss, LOSSES),
    ):
        if value not in known and ":" not in value:
            yield f"{key}={value}: it should be one of {', '.join(known)}, or your own as file.py:function."
    if algorithm.adv_estimator == "grpo" and config.rollout.n == 1 and not config.trainer.val_only:
        yield f"grpo compares the answers to a prompt: raise {ARR}.rollout.n, or use reinforce_plus_plus or gae."
    if config.trainer.critic_warmup > 1 and algorithm.adv_estimator != "gae":
        yield "trainer.critic_warmup would hold the policy still, with no critic to train: only gae has one."
    if config.ref.update_freq and not (algorithm.use_kl_in_reward or config.actor.use_kl_loss):
        yield f"{ARR}.ref.update_freq moves a reference that nothing uses: set use_kl_loss or use_kl_in_reward."
    if config.ref.update_freq and config.model.lora_rank:
        yield f"{ARR}.ref.update_freq does not go with LoRA, whose reference is the frozen base model."
    if correction.loss_type == "reinforce" and not (correction.bypass_mode and loss == "vanilla"):
        yield f"{CORRECTION}.loss_type=reinforce needs bypass_mode=true, and no other policy_loss.loss_mode."
    if _truncates_sampling(config) and _uses_engine_log_probs(config):
        yield (
            f"{ARR}.rollout.top_p and top_k renormalise the engine's log-probs but not the learner's, so their ratio "
            f"means nothing. Sample with top_p=1 and top_k=-1, or set {CORRECTION}.rollout_is=null "
            "and use no rejection or bypass_mode."
        )


def _sampling(config: Config) -> Iterator[str]:
    rule, data, trainer = config.algorithm.filter_groups, config.data, config.trainer
    if not rule.enable:
        return
    if 0 < (cap := rule.max_num_gen_batches * (data.gen_batch_size or data.train_batch_size)) < data.train_batch_size:
        yield (
            f"algorithm.filter_groups.max_num_gen_batches x data.gen_batch_size allows {cap} prompts a step, "
            f"which cannot fill data.train_batch_size={data.train_batch_size}. Raise either."
        )
    if rule.function and ":" not in rule.function:
        yield f"algorithm.filter_groups.function={rule.function}: write it as file.py:function."
    optimizers = {f"{ARR}.actor.optim": config.actor.optim}
    if config.algorithm.adv_estimator == "gae":
        optimizers["critic.optim"] = config.critic.optim
    for key, optim in optimizers.items():
        by_ratio = optim.lr_warmup_steps <= 0 and optim.lr_warmup_steps_ratio > 0
        if (by_ratio or optim.lr_scheduler_type == "cosine") and not trainer.total_training_steps:
            yield (
                f"{key}.{'lr_warmup_steps_ratio' if by_ratio else 'lr_scheduler_type=cosine'} needs the number of "
                "steps, which the group filter makes unknown: set trainer.total_training_steps."
            )
    if rule.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward and trainer.max_staleness:
        yield (
            "algorithm.filter_groups.metric=seq_final_reward with KL in the reward needs the learner while sampling: "
            "set trainer.max_staleness=0, or filter on seq_reward."
        )


def _rewards(config: Config) -> Iterator[str]:
    reward = config.reward
    overlong = reward.reward_kwargs.overlong_buffer_cfg
    limit = reward.reward_kwargs.max_resp_len or config.data.max_response_length
    if overlong.enable and not 0 < overlong.len <= limit:
        yield f"{OVERLONG}.len={overlong.len}: it should be from 1 to the response limit of {limit} tokens."
    if reward.reward_model.enable and not reward.reward_model.model_path:
        yield "reward.reward_model.enable needs reward.reward_model.model_path."
    functions = {f"functions.{name}": function for name, function in reward.functions.items()}
    for key, own in (functions | {"custom_reward_function": reward.custom_reward_function}).items():
        if not own.path and (own.name != "compute_score" or own.reward_kwargs):
            yield f"reward.{key}.name and reward_kwargs need reward.{key}.path."
    for name, used in {
        "custom": reward.custom_reward_function.path,
        "reward_model": reward.reward_model.enable,
    }.items():
        if used and name in reward.functions:
            yield f"The name '{name}' is taken. Rename that entry of reward.functions."


def _running(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if trainer.schedule == "free" and not trainer.max_staleness:
        yield "trainer.schedule=free needs trainer.max_staleness of 1 or more."
    if trainer.schedule == "free" and trainer.deterministic is True:
        yield "trainer.deterministic=true cannot hold under trainer.schedule=free, where timing matters: use fixed_lag."
    if trainer.val_only and not trainer.val_before_train:
        yield "trainer.val_only needs trainer.val_before_train=true."
    named = trainer.resume_mode == "resume_path"
    if named and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    elif named and not re.fullmatch(r"global_step_\d+", Path(trainer.resume_from_path or "").name):
        yield f"trainer.resume_from_path={trainer.resume_from_path}: it should end in global_step_<N>."
    if not {"model", "optimizer", "extra"} <= set(config.actor.checkpoint.save_contents):
        yield f"{ARR}.actor.checkpoint.save_contents must keep model, optimizer and extra, which a resume needs."
    sizes = {
        "trainer.nnodes": trainer.nnodes,
        "trainer.n_gpus_per_node": trainer.n_gpus_per_node,
        "trainer.num_learners": trainer.num_learners,
        f"{ARR}.rollout.num_workers": config.rollout.num_workers,
        f"{ARR}.rollout.nnodes": config.rollout.nnodes + 1,
    }
    if trainer.runtime == "local" and (several := [key for key, size in sizes.items() if (size or 1) > 1]):
        yield f"trainer.runtime=local has one learner and one engine. Unset {', '.join(several)}, or use ray."
    if trainer.device == "cuda" and trainer.n_gpus_per_node == 0:
        yield "trainer.device=cuda does not go with trainer.n_gpus_per_node=0."


def _truncates_sampling(config: Config) -> bool:
    return config.rollout.top_p < 1 or config.rollout.top_k > 0


def _uses_engine_log_probs(config: Config) -> bool:
    correction = config.algorithm.rollout_correction
    weighted = config.trainer.max_staleness if correction.rollout_is == "auto" else correction.rollout_is
    return bool(weighted or correction.rollout_rs or correction.rollout_token_veto_threshold or correction.bypass_mode)


def _config_notes(config: Config) -> Iterator[str]:
    algorithm, actor = config.algorithm, config.actor
    if _truncates_sampling(config):
        yield "With top_p or top_k, the engine's log-probs cover fewer tokens than the learner's: expect a gap."
    overlong = config.reward.reward_kwargs.overlong_buffer_cfg
    if overlong.enable and not overlong.penalty_factor:
        yield f"Overlong shaping is on, but {OVERLONG}.penalty_factor is 0."
    unless = (
        (
            algorithm.filter_groups.enable,
            "without the filter",
            "{data.gen_batch_size,algorithm.filter_groups.function}",
        ),
        (actor.use_kl_loss, "without use_kl_loss", f"{ARR}.actor.kl_loss_*"),
        (algorithm.use_kl_in_reward, "without use_kl_in_reward", "algorithm.kl_{penalty,ctrl.*}"),
        (config.ref.update_freq, "with a frozen reference", f"{ARR}.ref.{{update_alpha,on_load_failure}}"),
        (algorithm.adv_estimator == "gae", "without a critic", "{critic.*,algorithm.lam}"),
        (config.model.lora_rank, "without lora_rank", f"{ARR}.model.{{lora_alpha,target_*,exclude_modules,lora.*}}"),
        (actor.optim.lr_warmup_steps <= 0, "while lr_warmup_steps is positive", f"{ARR}.actor.optim.*_steps_ratio"),
        (
            actor.optim.lr_scheduler_type == "cosine",
            "at a constant LR",
            f"{ARR}.actor.optim.{{min_lr_ratio,num_cycles}}",
        ),
        (actor.loss_agg_mode.endswith("-norm"), f"under {actor.loss_agg_mode}", f"{ARR}.actor.loss_scale_factor"),
        (None in (actor.clip_ratio_low, actor.clip_ratio_high), "while both sides are set", f"{ARR}.actor.clip_ratio"),
        (algorithm.rollout_correction.rollout_rs, "without rollout_rs", f"{CORRECTION}.rollout_rs_threshold"),
        (_uses_engine_log_probs(config), "without rollout_is", f"{CORRECTION}.rollout_is_*"),
        (config.reward.reward_model.enable, "while it is off", "reward.reward_model.*"),
        (config.reward.num_workers != 0, "while rewards run in the calling process", "reward.timeout_s"),
        (
            config.trainer.runtime == "ray",
            "in the local runtime",
            "{ray_kwargs.*,transfer_queue.*,trainer.{max_restarts,weight_transfer}}",
        ),
        (config.trainer.resume_mode == "resume_path", "without resume_mode=resume_path", "trainer.resume_from_path"),
    )
    for active, why, pattern in unless:
        if not active:
            yield from _idle(config, why, pattern)


def _idle(config: Config, why: str, *patterns: str) -> Iterator[str]:
    """A note on the keys that were changed in vain. A zero is not one: it says "off" a second time."""
    defaults, globs = settings_of(Config()), expand(*patterns)
    changed = [key for key, value in settings_of(config).items() if value and value != defaults[key]]
    if keys := [key for key in changed if any(fnmatchcase(key, glob) for glob in globs)]:
        yield f"Without effect {why}: {', '.join(keys)}."


def _placement(plan: Resolved) -> Iterator[str]:
    trainer, rollout = plan.config.trainer, plan.config.rollout
    width, shard = plan.gpus_a_replica, plan.config.actor.fsdp_config.fsdp_size
    split = f"{ARR}.rollout.tensor_model_parallel_size={rollout.tensor_model_parallel_size}"
    split += f" x data_parallel_size={rollout.data_parallel_size}" if rollout.data_parallel_size > 1 else ""
    if rollout.expert_parallel_size not in (1, width):
        yield f"{ARR}.rollout.expert_parallel_size={rollout.expert_parallel_size} must be 1, or equal to {split}."
    if rollout.quantization and plan.engine_name == "torch":
        yield f"{ARR}.rollout.quantization={rollout.quantization} needs vLLM. Unset it, or set {ARR}.rollout.name=vllm."
    if 0 < shard < plan.num_learners and plan.num_learners % shard:
        sizes = [size for size in range(1, plan.num_learners + 1) if plan.num_learners % size == 0]
        yield f"{ARR}.actor.fsdp_config.fsdp_size={shard} does not divide {plan.num_learners} learners; {sizes} do."
    if width > 1 and (plan.device == "cpu" or plan.engine_name == "torch"):
        yield f"{split} needs vLLM on GPUs. Set it to 1."
    elif plan.device == "cuda":
        if plan.num_learners > (gpus := trainer.nnodes * plan.gpus_per_node):
            yield f"trainer.num_learners={plan.num_learners} is more than the {gpus} GPUs of the learners' nodes."
        nodes = rollout.nnodes or trainer.nnodes
        each = rollout.n_gpus_per_node or plan.gpus_per_node if rollout.nnodes else -(-plan.num_learners // nodes)
        pool = nodes * each if rollout.nnodes else plan.num_learners
        if plan.num_rollout_workers * width > pool:
            yield f"{plan.num_rollout_workers} rollout workers with {split} need more than their {pool} GPUs."
        elif plan.num_rollout_workers > nodes * (each // width):
            yield f"{split} would spread a replica over nodes, which have {each} GPUs each. Use a divisor of {each}."
    if plan.shares_gpus and trainer.max_staleness and trainer.schedule == "fixed_lag":
        yield (
            f"trainer.max_staleness={trainer.max_staleness} overlaps generation with training, which cannot happen "
            f"on shared GPUs: give rollout a pool with {ARR}.rollout.nnodes."
        )


def _determinism(plan: Resolved) -> Iterator[str]:
    if plan.config.trainer.deterministic is True and (plan.engine_name == "vllm") != (plan.device == "cuda"):
        better = "vllm" if plan.device == "cuda" else "torch"
        yield (
            f"trainer.deterministic=true cannot hold: {plan.engine_name} is not batch-invariant on {plan.device}. "
            f"Set {ARR}.rollout.name={better}, or trainer.deterministic=auto."
        )


def _vllm_limits(plan: Resolved) -> Iterator[str]:
    rollout = plan.config.rollout
    for key, value in {
        "temperature": rollout.temperature,
        "val_kwargs.temperature": rollout.val_kwargs.temperature,
    }.items():
        if plan.engine_name == "vllm" and value and not 0.01 <= value <= 2:
            yield f"{ARR}.rollout.{key}={value}: vLLM samples only at temperatures from 0.01 to 2."
