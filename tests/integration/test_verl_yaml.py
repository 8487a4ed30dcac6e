"""A user's YAML file that extends verl's `ppo_trainer`."""

import pytest

from verl_ext.config.command_line import read_command_line
from verl_ext.config.loading import load_config
from verl_ext.core.errors import UserError

INPUTS = ["actor_rollout_ref.model.path=m", "data.train_files=t.jsonl"]
MINE = """
hydra: {searchpath: [file://verl/trainer/config, pkg://verl.trainer.config]}
defaults: [ppo_trainer, _self_]
data: {max_response_length: "${actor_rollout_ref.rollout.prompt_length}", max_prompt_length: 77, return_raw_chat: true}
actor_rollout_ref: {rollout: {n: 4}}
algorithm: {adv_estimator: grpo, filter_groups: {_target_: verl.trainer.config.FilterGroupsConfig, metric: null}}
reward_model: {reward_manager: dapo, overlong_buffer: {enable: false, len: 5}, sandbox_fusion: {memory_limit_mb: 99}}
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    """It runs in a clone of verl, whose own `ppo_trainer.yaml` must not be read."""
    monkeypatch.chdir(tmp_path)
    for folder in ("verl/trainer/config", "my configs"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "mine.yaml").write_text(MINE)
    (tmp_path / "verl/trainer/config/ppo_trainer.yaml").write_text("verls_own: 1")
    return lambda *arguments: read_command_line([*arguments, *INPUTS])[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", ["--config-path=my configs", "-cd=my configs", "--config-path=verl/trainer/config"])
def test_the_file_lies_between_verls_defaults_and_the_command_line(read, place):
    config, notes = read(place, "--config-name", "mine.yaml", "+reward.reward_kwargs.overlong_buffer_cfg.len=9")
    assert (config.data.train_batch_size, config.reward.solution_str) == (1024, "whole_response")
    assert (config.rollout.n, config.data.max_response_length, config.reward.sandbox.memory_limit_mb) == (4, 77, 99)
    assert config.reward.reward_kwargs.overlong_buffer_cfg.len == 9
    assert "Without effect here: data.return_raw_chat." in notes


def test_keys_in_the_users_files_count_as_chosen(read, tmp_path):
    (tmp_path / "my configs/base.yaml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {dump_prompts: 3}")
    (tmp_path / "my configs/top.yaml").write_text("defaults: [base, _self_]\ntrainer: {rollout_data_dir: x}")
    assert read("-cp", "my configs", "-cn", "top")[0].trainer.dump_prompts == 3


def test_verls_own_names_for_its_configs(read):
    assert read("--config-path=config", "--config-name=ppo_trainer.yaml") == load_config(INPUTS, "verl")
    with pytest.raises(UserError, match="model_engine=megatron is not supported"):
        read("--config-name=ppo_megatron_trainer")
    with pytest.raises(UserError, match="there is no folder"):
        read("--config-path=nowhere", "--config-name=mine")
