"""Plans for tiny models, without Hydra."""

from omegaconf import OmegaConf

from verl_ext.config.plan import make_plan
from verl_ext.config.schema import Config

_NESTED = ("model.", "actor.", "rollout.", "ref.")


def spell(settings):
    """Overrides may leave out `actor_rollout_ref.`."""
    return [f"actor_rollout_ref.{setting}" if setting.startswith(_NESTED) else setting for setting in settings]


def tiny_plan(model_path, *settings):
    base = [f"model.path={model_path}", "data.max_prompt_length=200", "data.max_response_length=100"]
    tree = OmegaConf.to_container(OmegaConf.from_dotlist(spell([*base, *settings])))
    return make_plan(Config.model_validate(tree), gpus_per_node=0)
