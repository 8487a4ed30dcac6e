# @package _global_
# Qwen3-30B-A3B on the paper's task, sized for 32 GPUs of 80 GiB.
# Put trainer.default_local_dir on a disk that all nodes share.
defaults:
  - override /model: qwen3_30b_a3b
  - override /data: dapo_math
  - override /cluster: four_nodes

data:
  gen_batch_size: 1536

actor_rollout_ref:
  actor:
    ppo_max_token_len_per_gpu: 22528
    router_replay:
      mode: R3
  rollout:
    tensor_model_parallel_size: 4
    gpu_memory_utilization: 0.7
    max_num_batched_tokens: 22528

trainer:
  experiment_name: qwen3_30b_four_nodes
  total_training_steps: 200
  test_freq: 10
  max_actor_ckpt_to_keep: 2
