# @package _global_
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
