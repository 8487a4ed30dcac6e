# @package _global_
# GSM8K as published, read from the Hugging Face hub.
data:
  train_files: hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet
  val_files: hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet
  system_prompt: 'Work through the problem, then end with a line of the form "Answer: <number>".'
  max_prompt_length: 512
  max_response_length: 1024
