# @package _global_
# The paper's task with a 7B model and shorter answers, sized for eight 80 GiB GPUs.
defaults:
  - override /model: qwen2_5_7b
  - override /data: dapo_math
  - override /cluster: one_node

data:
  train_batch_size: 128
  max_response_length: 8192

actor_rollout_ref:
  rollout:
    gpu_memory_utilization: 0.6

trainer:
  experiment_name: dapo_7b_one_node
  total_training_steps: 200
  test_freq: 10
  max_actor_ckpt_to_keep: 2
