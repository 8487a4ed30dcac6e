# @package _global_
# A 135M model learns to answer two-digit sums, in minutes on a laptop's CPU.
defaults:
  - override /model: smollm2_135m
  - override /data: addition

data:
  train_batch_size: 8

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: null
    optim:
      lr: 2.0e-5
      lr_warmup_steps: 0
    fsdp_config:
      dtype: float32
  rollout:
    n: 8
    dtype: float32

algorithm:
  filter_groups:
    max_num_gen_batches: 50 # the untrained model is rarely right, so the first step needs many prompts

reward:
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false

trainer:
  experiment_name: quickstart
  total_training_steps: 5
