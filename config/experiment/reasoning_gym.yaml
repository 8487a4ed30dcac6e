# @package _global_
# A 135M model learns one of reasoning-gym's tasks, in minutes on a laptop's CPU. It needs the extra `reasoning-gym`.
defaults:
  - override /model: smollm2_135m

data:
  train_files: reasoning-gym://chain_sum/train
  val_files: reasoning-gym://chain_sum/validation
  reasoning_gym:
    chain_sum: {min_terms: 2, max_terms: 2, min_digits: 1, max_digits: 2}
  train_batch_size: 8
  max_prompt_length: 80
  max_response_length: 16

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
  experiment_name: reasoning-gym
  total_training_steps: 5
