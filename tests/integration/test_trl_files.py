"""Files that were written for TRL mean here what they mean there."""

import pytest

from tests.agents import CODE, agent_settings, dumped, said
from tests.task import metrics_of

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
