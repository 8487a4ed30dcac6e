# @package _global_
# Generation and training take turns on eight GPUs.
trainer:
  device: cuda
  nnodes: 1
  n_gpus_per_node: 8
