"""Files that were written for TRL mean here what they mean there."""

import pytest

import verl_ext
from tests.agent_code import for_trl
from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import assert_identical
from tests.task import metrics_of
from verl_ext.core.errors import UserError

FILE = CODE / "for_trl.py"


def test_rewards_get_the_environments_the_state_and_the_logging_functions(lab, agent_model):
    rewards = [f"reward.functions.{name}={{path:{FILE},name:{name}}}" for name in ("total", "progress")]
    rewards += ["reward.custom_reward_function.path=null", "reward.num_workers=1"]
    two_steps = "trainer.total_training_steps=null", "data.train_max_samples=2", "data.train_batch_size=1"
    few = "rollout.n=8", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
    run_dir = lab.run(
        *agent_settings(agent_model, f"rollout.agent.environment={FILE}:Tally", *rewards, *two_steps, *few)
    )
    lines, metrics = dumped(run_dir), metrics_of(run_dir)
    assert [step["reward/done/mean"] for step in metrics] == pytest.approx([0, 0.5])
    assert metrics[0]["reward/logged/acc/mean"] == 1.5 and any(line["score"] for line in lines)
    for line in lines:
        results = [turn for turn in said([line], "tool") if "error" not in turn]
        totals = [turn["text"].removeprefix("now ") for turn in results]
        assert line["score"] == int(totals[-1] if totals else 0) and line["turns"][0]["text"].endswith(" go")
        blocks = [content for content in line["extras"]["results"] if isinstance(content, list)]
        assert [block[1] for block in blocks][: len(totals)] == [{"type": "text", "text": total} for total in totals]


def test_a_dict_of_factories_gives_each_row_its_environment(lab, agent_model, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("environment\ntally\ndoubler\ntoolless\n")
    data = (
        f"data.train_files={rows}",
        "data.val_files=[]",
        "data.val_split=0",
        "data.prompt_template='{environment}'",
    )
    few = "data.train_batch_size=3", "rollout.n=20", "trainer.total_training_steps=1"
    settings = agent_settings(agent_model, *data, *few, "algorithm.filter_groups.enable=false")
    reward = f"reward.custom_reward_function={{path:{FILE},name:own_reward}}"
    by_keys = *settings, reward, f"rollout.agent.environment={FILE}:ENVIRONMENTS", "trainer.record_episodes=true"
    first = lab.run(*by_keys)
    tally, doubler, toolless = ([line for line in dumped(first) if line["row"] == row] for row in range(3))
    assert "tools: count<end>" in tally[0]["prompt"] and "tools: add count<end>" in doubler[0]["prompt"]
    assert "tools:" not in toolless[0]["prompt"] and {line["score"] for line in toolless} == {0.5}
    assert max(line["score"] for line in tally) > 0 > min(line["score"] for line in doubler)
    assert all("error" in turn for turn in said(toolless, "tool"))
    assert_identical(first, lab.run(*by_keys, f"trainer.replay_episodes={first}"))

    arguments = lab.settings(lab.new_folder(), *settings)
    result = verl_ext.train(*arguments, environment=for_trl.ENVIRONMENTS, reward=for_trl.own_reward)
    assert dumped(result.run_dir) == dumped(first)

    rows.write_text("environment\ntally\nchess\n")
    with pytest.raises(UserError, match=r"'environment' has 'chess'\. Give one of: tally, doubler, toolless"):
        lab.run(*by_keys)
