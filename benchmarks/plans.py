"""Plans for measuring one component without a run around it."""

from tests.plans import spell
from verl_ext.config.loading import load_config
from verl_ext.config.plan import Plan, make_plan
from verl_ext.system.machine import gpu_count

FLOAT32 = "rollout.dtype=float32", "actor.fsdp_config.dtype=float32"


def model_plan(model: str, *settings: str) -> Plan:
    base = f"model.path={model}", "data=addition", "data.max_prompt_length=256", "data.max_response_length=128"
    config, _ = load_config(spell([*base, *FLOAT32, "rollout.name=torch", *settings]))
    return make_plan(config, min(gpu_count(), 1))
