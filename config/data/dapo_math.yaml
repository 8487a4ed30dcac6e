# @package _global_
# The DAPO paper's training set, and AIME 2024 with each problem repeated 32 times.
data:
  train_files: hf://datasets/BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet
  val_files: hf://datasets/BytedTsinghua-SIA/AIME-2024/data/aime-2024.parquet
  truncation: left

actor_rollout_ref:
  rollout:
    val_kwargs:
      temperature: 1.0
      top_p: 0.7
