# @package _global_
# One node trains while another generates the next batch.
trainer:
  device: cuda
  nnodes: 1
  n_gpus_per_node: 8
  schedule: fixed_lag
  max_staleness: 1

actor_rollout_ref:
  rollout:
    nnodes: 1
    gpu_memory_utilization: 0.85
