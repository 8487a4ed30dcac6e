# @package _global_
# Qwen2.5-0.5B on GSM8K, sized for one 24 GiB GPU. With 48 GiB, add model=qwen2_5_1_5b.
defaults:
  - override /model: qwen2_5_0_5b
  - override /data: gsm8k
  - override /cluster: one_gpu

data:
  train_batch_size: 64

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 8192
    optim:
      lr_warmup_steps: 5
  rollout:
    n: 8
    gpu_memory_utilization: 0.4

trainer:
  experiment_name: gsm8k_one_gpu
  total_training_steps: 100
  test_freq: 10
  max_actor_ckpt_to_keep: 2
