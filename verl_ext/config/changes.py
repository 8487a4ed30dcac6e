"""The settings that a resumed run must share with its checkpoint."""

from fnmatch import fnmatchcase
from typing import Any

from verl_ext.compat.verl.keys import AGENT, ARR, CORRECTION, MULTI_TURN, expand
from verl_ext.config.inputs import Inputs
from verl_ext.config.keys import settings_of
from verl_ext.config.schema import Config

# The keys that may change on a resume. Any key that is not listed may not, so a new one is safe by default.
FREE_TO_CHANGE = expand(
    "data.{train_files,val_files,val_max_samples,gen_batch_size,dataloader_num_workers,transform.path}",
    "data.{allow_values,reasoning_gym,max_image_pixels}",  # if it changes any row, the data's fingerprint changes too
    f"{ARR}.model.{{trust_remote_code,use_remove_padding,enable_gradient_checkpointing,lora.merge,image_cache_mib}}",
    f"{ARR}.actor.{{ppo_max_token_len_per_gpu,ppo_micro_batch_size_per_gpu,ulysses_*,checkpoint.*}}",
    f"{ARR}.actor.expert_parallel_size",
    f"{ARR}.{{actor,ref}}.fsdp_config.{{*_offload,fsdp_size}}",
    f"{ARR}.ref.on_load_failure",
    f"{ARR}.rollout.{{val_kwargs.*,num_workers,*_parallel_size,nnodes,n_gpus_per_node,max_num_*}}",
    f"{ARR}.rollout.{{kv_cache_gib,gpu_memory_utilization,enable_*,enforce_eager,free_cache_engine,weight_bucket_mib}}",
    f"{AGENT}.{{function,environment,timeout_s,max_*,in_process}}",
    f"{AGENT}.{{mcp_*,*_url,verifiers_config}}",  # What they lead to counts, as part of the agent's code.
    f"{MULTI_TURN}.*_path",
    "algorithm.filter_groups.{max_num_gen_batches,on_exhausted,max_consecutive_skips}",
    "reward.{custom_reward_function.path,num_workers,timeout_s,max_*,reward_kwargs.overlong_buffer_cfg.log}",
    "reward.{sandbox.backend,sandbox_fusion.*}",
    "reward.reward_model.{enable_resource_pool,nnodes,n_gpus_per_node,rollout.{max_num_*,free_cache_engine}}",
    "trainer.{project_name,experiment_name,default_local_dir,total_*,dry_run,deterministic,logger,profile_steps}",
    "trainer.{runtime,device,nnodes,n_gpus_per_node,num_learners,max_restarts,*_timeout_s}",
    "trainer.{val_*,test_freq,dump_prompts,save_*,async_save,max_actor_ckpt_to_keep,keep_best_*,early_stop_*}",
    "trainer.{resume_*,allow_changes,overwrite,weight_transfer,max_log_prob_gap,record_episodes,replay_episodes}",
    "{transfer_queue,ray_kwargs}.*",
)
MODEL_PATHS = (
    f"{ARR}.model.path",
    f"{ARR}.model.lora_adapter_path",
    f"{ARR}.ref.model.path",
    "critic.model.path",
    "reward.reward_model.model_path",
)
MASK_REPLAY = f"{ARR}.rollout.replay_sampling_mask"
PRECISIONS = f"{ARR}.rollout.dtype", f"{ARR}.actor.fsdp_config.dtype"
READS_IMAGES = f"{ARR}.model.reads_images"
FREEZE_TOWER = f"{ARR}.actor.freeze_vision_tower"
TEACHERS = "distillation.teacher_models"
USER_CODE = ("algorithm.adv_estimator", "algorithm.filter_groups.function", f"{ARR}.actor.policy_loss.loss_mode")


def result_settings(plan: Inputs) -> dict[str, Any]:
    """The settings that affect results, by dotted key. Paths of data and code are left out: their content counts."""
    # Most keys count as the user gave them. These count as resolved, since `auto` may mean another value next time.
    settings: dict[str, Any] = settings_of(plan.given) | {
        "trainer.seed": plan.config.trainer.seed,
        f"{ARR}.rollout.name": plan.config.rollout.name,
        f"{ARR}.rollout.dtype": plan.config.rollout.dtype,
        MASK_REPLAY: not plan.config.rollout.truncates_without_masks,
        f"{ARR}.actor.fsdp_config.dtype": plan.config.actor.fsdp_config.dtype,
        f"{ARR}.actor.ppo_mini_batch_size": plan.config.actor.ppo_mini_batch_size,
        f"{CORRECTION}.rollout_is": plan.config.algorithm.rollout_correction.rollout_is,
        READS_IMAGES: plan.reads_images,
        FREEZE_TOWER: not plan.model.trains_tower,
    }
    if not plan.reads_images:  # these keys then do nothing, and count as their defaults
        settings |= {"data.image_key": None, "data.mm_processor_kwargs": {}, f"{ARR}.rollout.limit_images": None}
    if plan.config.trainer.has_partial_schedule:
        rollout = plan.config.rollout
        settings |= {f"{ARR}.rollout.{name}": getattr(rollout, name) for name in ("partial_tokens", "partial_groups")}
    else:  # these keys then do nothing
        settings = {key: value for key, value in settings.items() if ".partial_" not in key}
    if plan.config.rollout.records_masks:  # so that writing out the implied bound is no change
        settings[f"{ARR}.rollout.top_k"] = plan.config.rollout.training_sampling(max_tokens=1).top_k
    if plan.config.data.val_files:
        del settings["data.val_split"]  # no training rows are held out then
    if not plan.config.rollout.has_agent:  # the agent's keys then do nothing, and count as their defaults
        settings |= {key: value for key, value in settings_of(Config()).items() if key.startswith((AGENT, MULTI_TURN))}
    for key in USER_CODE:
        if settings[key] and ":" in settings[key]:
            settings[key] = f":{settings[key].rpartition(':')[2]}"  # `file.py:name` becomes `:name`
    if isinstance(targets := settings[f"{ARR}.model.target_modules"], list):
        targets.sort()
    for function in settings["reward.functions"].values():
        del function["path"]
        for name, default in (("data_sources", []), ("takes", "auto")):  # older checkpoints lack these keys
            if function[name] == default:
                del function[name]
    teachers = plan.config.distillation.teachers
    settings[TEACHERS] = {teacher.key or "": teacher.model_path for teacher in teachers}
    return {key: value for key, value in settings.items() if not any(fnmatchcase(key, free) for free in FREE_TO_CHANGE)}
