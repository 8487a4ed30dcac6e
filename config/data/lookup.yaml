# @package _global_
# Requests for a person's code, which only a tool knows. No validation name is ever trained on.
data:
  train_files: builtin://lookup/train
  val_files: builtin://lookup/validation
  max_prompt_length: 128
  max_response_length: 96
