# @package _global_
# Counting one to four shapes in a picture: 48 pictures to train on, and 48 others held out.
# The control is data.val_files=builtin://pictures/shuffled, whose pictures are shuffled among the rows.
data:
  train_files: builtin://pictures/train
  val_files: builtin://pictures/validation
  max_prompt_length: 96
  max_response_length: 4
