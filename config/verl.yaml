# verl's defaults, where they differ from the schema's. Devices, precision and seeds stay automatic.
defaults:
  - schema
  - _self_
  - model: null
  - data: null
  - cluster: null
  - experiment: null

data:
  train_batch_size: 1024
  max_prompt_length: 512
  max_response_length: 512
  val_split: 0

actor_rollout_ref:
  model:
    enable_gradient_checkpointing: true
  actor:
    ppo_mini_batch_size: 256
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    freeze_vision_tower: false
    optim:
      weight_decay: 0.01
  rollout:
    n: 1
    multi_turn:
      max_parallel_calls: 1
      max_tool_response_length: 256
    agent:
      default_agent_loop: single_turn_agent

algorithm:
  adv_estimator: gae
  filter_groups:
    enable: false
    metric: seq_reward
    max_num_gen_batches: 0

reward:
  solution_str: whole_response
  reward_kwargs:
    overlong_buffer_cfg:
      penalty_factor: 0.0

trainer:
  total_epochs: 30
  logger: [console, wandb]
