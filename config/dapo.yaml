# The DAPO paper's algorithm. The schema holds most of its settings; `--cfg job` shows them all.
defaults:
  - schema
  - _self_
  - model: null
  - data: null
  - cluster: null
  - experiment: null

actor_rollout_ref:
  actor:
    optim:
      lr_warmup_steps: 20

reward:
  reward_kwargs:
    overlong_buffer_cfg:
      enable: true
      len: null # a fifth of the response limit, up to the paper's 4,096 tokens
