# The name by which verl's users extend its defaults: `defaults: [ppo_trainer, _self_]`.
defaults:
  - verl
  - _self_

# Their files may refer to these.
actor_rollout_ref:
  rollout:
    prompt_length: ${data.max_prompt_length}
    response_length: ${data.max_response_length}
