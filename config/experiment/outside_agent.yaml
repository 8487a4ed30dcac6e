# @package _global_
# Two small steps through an agent that was written for OpenAI's API. It shows that the parts fit, and learns nothing.
defaults:
  - override /model: smollm2_135m
  - override /data: addition

data:
  train_batch_size: 2
  val_max_samples: 2
  max_prompt_length: 3072 # smolagents' own prompt takes most of this
  max_response_length: 256

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: null
    optim:
      lr: 2.0e-5
      lr_warmup_steps: 0
    fsdp_config:
      dtype: float32
  rollout:
    n: 4
    dtype: float32
    agent:
      function: pkg://recipes.outside_agent.agent:answer
    multi_turn:
      max_turn_tokens: 48

algorithm:
  filter_groups:
    enable: false

reward:
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false

trainer:
  experiment_name: outside-agent
  total_training_steps: 2
