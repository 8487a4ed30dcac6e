# A file that extends this one is refused with the reason, unless `model_engine=fsdp` is given.
defaults:
  - ppo_trainer
  - _self_

model_engine: megatron
