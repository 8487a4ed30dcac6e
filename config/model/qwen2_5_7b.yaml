# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-7B
