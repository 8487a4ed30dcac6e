# @package _global_
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
