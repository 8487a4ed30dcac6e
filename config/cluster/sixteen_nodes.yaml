# @package _global_
# Generation and training take turns on 128 GPUs.
trainer:
  device: cuda
  nnodes: 16
  n_gpus_per_node: 8
