# @package _global_
# A 256M model learns to count the shapes in a picture, in minutes on a laptop's CPU.
defaults:
  - override /model: smolvlm_256m
  - override /data: pictures

data:
  train_batch_size: 4
  mm_processor_kwargs:
    do_image_splitting: false # one tile of 64 tokens, in place of 17

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: null
    optim:
      lr: 1.0e-5
      lr_warmup_steps: 0
    fsdp_config:
      dtype: float32
  rollout:
    n: 8
    dtype: float32
    val_kwargs: # sampled as in training
      n: 4
      temperature: 1.0

algorithm:
  filter_groups:
    max_num_gen_batches: 50 # most groups are all right or all wrong

reward:
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false

trainer:
  experiment_name: pictures
  total_training_steps: 6
