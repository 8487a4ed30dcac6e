"""The table of verl's keys that the schema does not hold, and what becomes of each.

In a pattern, `{a,b}` lists alternatives and `*` stands for any text.
"""

import re
from typing import Any

ARR = "actor_rollout_ref"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
CORRECTION = "algorithm.rollout_correction"
MULTI_TURN, AGENT = f"{ARR}.rollout.multi_turn", f"{ARR}.rollout.agent"
MANAGER = "reward.reward_manager.name"
QUEUE = "transfer_queue.backend"


def expand(*patterns: str) -> list[str]:
    keys = []
    for pattern in patterns:
        if match := re.search(r"\{([^{}]*)\}", pattern):
            keys += expand(*(pattern.replace(match[0], option, 1) for option in match[1].split(",")))
        else:
            keys.append(pattern)
    return list(dict.fromkeys(keys))


def _each(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for pattern, value in table.items() for key in expand(pattern)}


RENAMED = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.overlong_buffer": OVERLONG,
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.reward_manager": MANAGER,
    "reward_model.enable": "reward.reward_model.enable",
    "reward_model.model.path": "reward.reward_model.model_path",
    "reward_model.num_workers": "reward.num_workers",
    "data.tool_config_path": f"{MULTI_TURN}.tool_config_path",
    "data.function_tool_path": f"{MULTI_TURN}.function_tool_path",
    "reward_model.enable_resource_pool": "reward.reward_model.enable_resource_pool",
    "reward_model.nnodes": "reward.reward_model.nnodes",
    "reward_model.n_gpus_per_node": "reward.reward_model.n_gpus_per_node",
    "reward_model.rollout": "reward.reward_model.rollout",
    "data.trust_remote_code": f"{ARR}.model.trust_remote_code",
    f"{ARR}.actor.grad_clip": f"{ARR}.actor.optim.clip_grad",
    f"{ARR}.actor.optim.warmup_style": f"{ARR}.actor.optim.lr_scheduler_type",
    "critic.grad_clip": "critic.optim.clip_grad",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "transfer_queue.storage_backend": f"{QUEUE}.storage_backend",
    "transfer_queue.num_data_storage_units": f"{QUEUE}.SimpleStorage.num_data_storage_units",
}
"""Other spellings of a key, or of everything under it."""

RESPELLED_VALUES: dict[str, dict[Any, Any]] = _each(
    {
        "algorithm.filter_groups.metric": {"reward": "seq_reward", None: "seq_reward"},
        f"{ARR}.{{rollout,actor.fsdp_config,ref.fsdp_config}}.dtype": {"bf16": "bfloat16", "fp32": "float32"},
        f"{ARR}.actor.fsdp_config.model_dtype": {"bf16": "bfloat16", "fp32": "float32", None: "float32"},
        f"{ARR}.rollout.expert_parallel_size": {None: 1},
        f"{{{ARR}.actor,critic}}.optim.lr_warmup_steps": {None: -1},
        f"{{{ARR}.actor,critic}}.optim.min_lr_ratio": {None: 0.0},
    }
)

FOLLOWS: dict[str, str] = {
    f"{ARR}.rollout.prompt_length": "data.max_prompt_length",
    f"{ARR}.rollout.response_length": "data.max_response_length",
    f"{ARR}.ref.fsdp_config.dtype": f"{ARR}.actor.fsdp_config.dtype",
    "critic.fsdp.dtype": f"{ARR}.actor.fsdp_config.dtype",
} | {
    f"critic.{name}": f"{ARR}.actor.{name}"
    for name in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode", "shuffle")
}
"""Keys that cannot differ from another key."""

_SHARDED = f"{{{ARR}.{{actor,ref}}.fsdp_config,critic.{{fsdp,model.fsdp_config}}}}"

ONLY: dict[str, tuple[tuple[Any, ...], str]] = _each(
    {
        f"{{{ARR}.{{actor,ref}},critic}}.strategy": (("fsdp", "fsdp2"), "the learner is FSDP2"),
        f"{ARR}.{{actor,ref}}.megatron.*": ((), "the learner is FSDP2, not Megatron"),
        f"{ARR}.actor.optim.override_optimizer_config*": ((), "the optimizer is AdamW, with `lr` and `betas`"),
        f"{ARR}.actor.optim.lr_decay_style": ((), "set `lr_scheduler_type` instead"),
        f"{{data.image_,{ARR}.rollout.engine_kwargs.vllm.mm_}}*": ((), "prompts are text only"),
        f"{{{AGENT}.agent_loop_config_path,{MULTI_TURN}.interaction_config_path}}": (
            (),
            f"write the loop, or the simulated user, as an episode function in `{AGENT}.function`",
        ),
        "data.custom_cls.*": ((), "to change rows as they are read, set `data.transform.path`"),
        "critic.model.lora_rank": ((0,), "the critic is trained in full"),
        "trainer.v1.sampler.{custom_sampler.*,sampler_kwargs*}": (
            (),
            "groups are admitted in draw order; for a rule of your own, set `algorithm.filter_groups.function`",
        ),
        f"{QUEUE}.storage_backend": (("SimpleStorage", "AsyncSimpleStorageManager"), "the queue uses SimpleStorage"),
    }
)
"""Keys that are refused unless null or one of these values, with the reason."""

WITHOUT_EFFECT = expand(
    f"{ARR}.{{rollout,ref}}.log_prob_{{use_dynamic_bsz,max_token_len_per_gpu,micro_batch_size_per_gpu,micro_batch_size}}",
    f"{ARR}.{{actor,ref}}.{{use_torch_compile,entropy_checkpointing,entropy_from_logits_with_chunking}}",
    f"{ARR}.actor.ppo_micro_batch_size",
    f"{_SHARDED}.{{param_offload,optimizer_offload,fsdp_size,offload_policy,reshard_after_forward,forward_prefetch}}",
    f"{_SHARDED}.{{model_dtype,wrap_policy.*,use_orig_params,use_torch_compile,forward_only,strategy}}",
    f"{_SHARDED}.{{entropy_checkpointing,entropy_from_logits_with_chunking}}",
    f"{{{ARR},critic}}.model.{{enable_activation_offload,use_fused_kernels,use_liger,use_shm}}",
    "critic.model.{use_remove_padding,enable_gradient_checkpointing}",
    "critic.{use_dynamic_bsz,{ppo,forward}_{max_token_len_per_gpu,micro_batch_size_per_gpu,micro_batch_size}}",
    f"{ARR}.rollout.{{mode,load_format,layered_summon,disable_log_stats,checkpoint_engine.*}}",
    f"{ARR}.{{nccl_timeout,hybrid_engine}}",
    "reward.reward_model.rollout.{name,gpu_memory_utilization,*_parallel_size,enforce_eager,load_format}",
    "reward.reward_model.rollout.{prompt_length,response_length,enable_*,disable_log_stats,skip_tokenizer_init}",
    "data.{val_batch_size,filter_overlong_prompts_workers,return_raw_chat}",
    "transfer_queue.{enable,num_global_batch,metrics.*,backend.SimpleStorage.total_storage_size}",
    "trainer.{log_val_generations,max_critic_ckpt_to_keep,v1.separate_async.hybrid_rollout.enable_switch}",
    "algorithm.filter_groups.max_inflight_gen_batches",
    f"{AGENT}.num_workers",
    # These do nothing in verl either.
    f"{MULTI_TURN}.{{enable,use_inference_chat_template,tokenization_sanity_check_mode,num_repeat_rollouts}}",
    f"{AGENT}.custom_async_server.{{path,name}}",
    f"{ARR}.rollout.val_kwargs.do_sample",
    "data.reward_fn_key",
)
"""Keys about resources or display that have no counterpart. A key of the schema never counts as one."""

ALWAYS: dict[str, str] = {
    f"{ARR}.rollout.calculate_log_probs": "the engine's log-probs are always kept",
    "trainer.balance_batch": "ranks always get even shares of tokens, and that never changes a mini-batch",
    "trainer.use_v1": "there is one trainer",
    "trainer.v1.sampler.sync_refill_failed_groups": "a lost group is always generated again",
}
"""Switches that are always on here. Turning one off gets this note."""

SEQUENCE_PARALLEL = expand(f"{{{ARR}.{{actor,ref}}{{,.fsdp_config}},critic{{,.fsdp}}}}.ulysses_sequence_parallel_size")
"""The first is the schema's, and serves every model."""

COMPUTED = [
    *SEQUENCE_PARALLEL[1:],
    MANAGER,
    "critic.enable",
    f"{ARR}.actor.use_dynamic_bsz",
    f"{ARR}.rollout.max_model_len",
    f"{CORRECTION}.rollout_rs_threshold_lower",
    *expand(
        "trainer.{rollout,validation}_data_dir",
        "trainer.v1.{trainer_mode,{colocate,separate}_async.num_warmup_batches,separate_async.parameter_sync_step}",
        "trainer.v1.sampler.max_off_policy_{threshold,strategy}",
    ),
]
"""Keys whose meaning depends on others; each has a rule in `translation.py`."""
