# @package _global_
# Generation and training take turns on 32 GPUs.
trainer:
  device: cuda
  nnodes: 4
  n_gpus_per_node: 8
