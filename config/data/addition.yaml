# @package _global_
# Sums of two-digit numbers. No validation question is ever trained on.
data:
  train_files: builtin://addition/train
  val_files: builtin://addition/validation
  max_prompt_length: 64
  max_response_length: 16
