# @package _global_
# Qwen3-1.7B on the paper's task, trained in full on one 80 GiB GPU.
defaults:
  - override /model: qwen3_1_7b
  - override /data: dapo_math
  - override /cluster: one_gpu

data:
  train_batch_size: 64
  max_response_length: 4096
  apply_chat_template_kwargs:
    enable_thinking: false # its thinking would mostly run into the length limit

actor_rollout_ref:
  rollout:
    n: 8
    gpu_memory_utilization: 0.6

trainer:
  experiment_name: qwen3_one_gpu
  total_training_steps: 200
  test_freq: 10
  max_actor_ckpt_to_keep: 2
