# @package _global_
# A 135M model learns to look a code up with a tool and to report it, in minutes on a laptop's CPU.
defaults:
  - override /model: smollm2_135m
  - override /data: lookup

data:
  train_batch_size: 4

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: null
    optim:
      lr: 2.0e-5
      lr_warmup_steps: 0
    fsdp_config:
      dtype: float32
  rollout:
    n: 6
    dtype: float32
    val_kwargs: # as in training; the untrained model's likeliest answer is mostly right already
      temperature: 1.0
      n: 2
    agent:
      environment: pkg://recipes.tool_use.lookup:Directory
    multi_turn:
      max_assistant_turns: 2
      max_turn_tokens: [32, 12]

algorithm:
  filter_groups:
    max_num_gen_batches: 4
    on_exhausted: train_partial # the task is soon mastered, and then few groups vary

reward:
  custom_reward_function:
    path: pkg://recipes.tool_use.lookup
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false

trainer:
  experiment_name: tool-use
  total_training_steps: 5
