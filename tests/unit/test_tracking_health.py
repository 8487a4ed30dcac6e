import pytest

from tests.runs import healthy_metrics, plan_for, read_lines
from verl_ext.tracking.health import Health
from verl_ext.tracking.tracker import Tracker

GAP = {"rollout/log_prob_gap_max": 0.85, "rollout/log_prob_gap_mean": 0.2}
ROUNDING = {"rollout/log_prob_gap_max": 0.85, "rollout/log_prob_gap_mean": 0.02}
BFLOAT16 = {"actor_rollout_ref.rollout.dtype": "bfloat16"}
WITHOUT_MASKS = {"actor_rollout_ref.rollout.replay_sampling_mask": False}
CROWDED = {"sampling/prompts_examined": 70, "sampling/groups_all_wrong": 2, "sampling/groups_all_right": 60}
STUCK = {"actor/entropy": 0.02, "sampling/score_mean": 0.1}


def findings(tmp_path, steps, changes=None):
    """What is ever found in the quick start followed by `steps`, each a change to its last step."""
    health, found = Health(plan_for(tmp_path, changes).tracking.health), {}
    for row in [healthy_metrics(step) for step in range(1, 11)] + [healthy_metrics(10) | step for step in steps]:
        health.observe(row)
        found |= dict(health.findings())
    return found


@pytest.mark.parametrize(
    ("key", "steps", "changes", "advice"),
    [
        ("truncation", [{"sampling/truncated_share": 0.7}] * 6, {}, "data.max_response_length"),
        ("keep_rate", [CROWDED] * 2, {}, "harder prompts"),
        ("keep_rate", [CROWDED | {"sampling/groups_all_wrong": 60, "sampling/groups_all_right": 2}] * 2, {}, "easier"),
        ("entropy_collapse", [STUCK] * 20, {}, "optim.lr"),
        ("log_prob_gap", [GAP] * 2, {}, "gap_max is 0.85"),
        ("log_prob_gap", [GAP] * 2, BFLOAT16, "gap_mean is 0.2"),
        ("reward_timeouts", [{"reward/timeouts": 1}], {}, "reward.timeout_s"),
    ],
)
def test_each_warning_fires_alone(tmp_path, key, steps, changes, advice):
    found = findings(tmp_path, steps, changes)
    assert list(found) == [key]
    assert advice in found[key]


@pytest.mark.parametrize(
    ("steps", "changes"),
    [
        pytest.param([], {}, id="quick start"),
        pytest.param([{"sampling/truncated_share": 0.9}] * 5, {}, id="passing truncation"),
        pytest.param(
            [{"sampling/truncated_share": 1}] * 9, {"actor_rollout_ref.rollout.ignore_eos": True}, id="no eos"
        ),
        pytest.param([CROWDED, {}, {}, CROWDED], {}, id="unlucky steps"),
        pytest.param([CROWDED] * 5, {"algorithm.filter_groups.max_num_gen_batches": 0}, id="no cap"),
        pytest.param([STUCK | {"sampling/score_mean": 0.4 + i / 50} for i in range(25)], {}, id="still learning"),
        pytest.param([STUCK | {"actor/entropy": 0.15, "sampling/groups_all_right": 2}] * 25, {}, id="still varied"),
        pytest.param([ROUNDING] * 5, BFLOAT16, id="bfloat16"),
        pytest.param([GAP] * 5, {"actor_rollout_ref.rollout.top_p": 0.9} | WITHOUT_MASKS, id="top-p"),
        pytest.param([GAP] * 5, {"actor_rollout_ref.rollout.top_k": 5} | WITHOUT_MASKS, id="top-k"),
        pytest.param([GAP | {"training/off_policy/trajectory_staleness/max": 1}] * 5, {}, id="stale"),
        pytest.param([dict.fromkeys(healthy_metrics(1))] * 25, {}, id="not finite"),
    ],
)
def test_no_false_alarm(tmp_path, steps, changes):
    assert findings(tmp_path, steps, changes) == {}


def test_a_trend_is_followed_across_a_resume(tmp_path):
    for resumed, steps in ((None, range(1, 5)), (4, range(5, 9))):
        tracker = Tracker(plan_for(tmp_path).tracking, None)
        tracker.start(resumed)
        for step in steps:
            tracker.log(step, {"sampling/truncated_share": 0.9})
        tracker.close()
    assert [(row["key"], row["step"]) for row in read_lines(tmp_path / "warnings.jsonl")] == [("truncation", 6)]
