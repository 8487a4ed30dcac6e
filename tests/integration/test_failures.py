"""Whole runs in which a wrong answer breaks the user's code, and must gain nothing by that."""

import json
from collections import defaultdict
from statistics import fmean

import pytest

import verl_ext
from tests.agent_code.loopholes import is_wrong
from tests.agents import CODE, agent_settings, dumped, said
from tests.commands import run
from tests.task import metrics_of, task_settings

FILE = CODE / "loopholes.py"
PLAIN = (
    *("trainer.total_training_steps=1", "trainer.val_before_train=false", "algorithm.filter_groups.enable=false"),
    *("reward.reward_kwargs.overlong_buffer_cfg.enable=false", "rollout.n=6"),
    *("rollout.val_kwargs.n=4", "rollout.val_kwargs.temperature=1"),
)
NO_REWARD = "reward.custom_reward_function.path=null"
QUICK = "rollout.agent.timeout_s=1", "rollout.agent.max_retries=0"


def reward(name="reward", **arguments):
    prefix = "reward.custom_reward_function"
    given = [f"+{prefix}.reward_kwargs.{key}={value}" for key, value in arguments.items()]
    return f"{prefix}.path={FILE}", f"{prefix}.name={name}", *given


def by_draw(lines):
    groups = defaultdict(list)
    for line in lines:
        groups[line["draw"]].append(line)
    return groups.values()


def assert_failures_count_as_wrong(run_dir, has_failed=lambda line: is_wrong(line["response"])):
    lines, validated, [metrics] = dumped(run_dir), dumped(run_dir, "validation"), metrics_of(run_dir)
    assert 0 < sum(map(has_failed, lines)) == metrics["reward/failures"] and not metrics["sampling/left_out"]
    assert [line["score"] for line in lines] == [0.0 if has_failed(line) else 1.0 for line in lines]
    assert metrics["sampling/score_mean"] == metrics["reward/acc/mean"] == fmean(line["score"] for line in lines)
    for group in (group for group in by_draw(lines) if not all(map(has_failed, group))):
        assert all(line["advantage"] < 0 for line in group if has_failed(line))
    share = fmean(map(has_failed, validated))
    assert len(validated) == 12 and metrics["val-aux/default/failed_share"] == pytest.approx(share) and share > 0
    assert metrics["val-core/default/acc/mean@4"] == pytest.approx(1 - share)


@pytest.mark.parametrize("how", ["raise", "timeout", "memory"])
def test_a_reward_that_raises(lab, how):
    assert_failures_count_as_wrong(run_dir := lab.run(*PLAIN, *reward(how=how)))
    assert metrics_of(run_dir)[0]["training/inexact"] == (how != "raise")


@pytest.mark.parametrize("how", ["hang", "die"])
def test_a_reward_that_hangs_or_dies(lab, how):
    few = "data.train_batch_size=2", "reward.num_workers=2", "reward.timeout_s=0.3"
    assert_failures_count_as_wrong(lab.run(*PLAIN, *reward(how=how), *few))


def test_one_answer_that_breaks_a_groups_call_fails_alone(lab):
    assert_failures_count_as_wrong(lab.run(*PLAIN, *reward("of_group")))


@pytest.mark.parametrize("how", ["raise", "timeout", "hang", "die"])
def test_an_episode_function_that_breaks(lab, tmp_path, how):
    rows = [json.dumps({"question": f"what is {n}?", "answer": "1", "how": how}) + "\n" for n in range(7)]
    (tmp_path / "train.jsonl").write_text("".join(rows[:4]))
    (tmp_path / "val.jsonl").write_text("".join(rows[4:]))
    files = f"data.train_files={tmp_path}/train.jsonl", f"data.val_files={tmp_path}/val.jsonl"
    assert_failures_count_as_wrong(lab.run(*PLAIN, NO_REWARD, f"rollout.agent.function={FILE}:play", *QUICK, *files))


@pytest.mark.parametrize("how", ["timeout", "hang", "die"])
def test_a_tool_that_breaks(lab, agent_model, monkeypatch, how):
    monkeypatch.setenv("HOW", how)
    short = "rollout.multi_turn.max_turn_tokens=2", "rollout.multi_turn.max_assistant_turns=2"
    environment = f"rollout.agent.environment={FILE}:Fragile"
    run_dir = lab.run(*agent_settings(agent_model, *PLAIN, NO_REWARD, environment, *QUICK, *short))

    def looks_up(line):
        calls = said([line], "assistant")[0].get("calls", ())
        return any(call["name"] == "lookup" and isinstance(call["arguments"]["user"], str) for call in calls)

    assert_failures_count_as_wrong(run_dir, looks_up)


@pytest.mark.parametrize("choice", [reward(how="outage"), (*reward(), "reward.on_failure=leave_out")])
def test_what_is_left_out_of_training_still_counts_in_validation(lab, choice, caplog):
    caplog.set_level("INFO", "verl_ext")
    run_dir = lab.run(*PLAIN, *choice, "reward.max_retries=0")
    lines, [metrics] = dumped(run_dir), metrics_of(run_dir)
    assert metrics["sampling/left_out"] == sum(is_wrong(line["response"]) for line in lines) > 0
    share = fmean(is_wrong(line["response"]) for line in dumped(run_dir, "validation"))
    assert metrics["val-core/default/acc/mean@4"] == pytest.approx(1 - share)
    assert f"({share:.0%} failed, counted as wrong)" in caplog.text
    summary = verl_ext.evaluate(run_dir)["default"]
    assert (summary["avg_at_k"]["mean"], summary["failed_share"]) == pytest.approx((1 - share, share))


def test_the_filter_keeps_a_group_that_differs_only_by_failures(lab):
    lines = dumped(lab.run(*PLAIN, *reward(), "algorithm.filter_groups.enable=true"))
    for group in by_draw(lines):
        assert group[0]["kept"] == (len({is_wrong(line["response"]) for line in group}) == 2)


def test_a_failure_without_siblings_scores_as_the_worst_of_its_step(lab):
    alone = "rollout.n=1", "data.train_batch_size=12", "algorithm.adv_estimator=reinforce_plus_plus"
    lines = dumped(lab.run(*PLAIN, *reward("either_sign"), *alone))
    assert {line["score"] for line in lines if "error" in line["extras"]} == {-1}
    assert all(line["kept"] and (line["advantage"] < 0) == (line["score"] < 0) for line in lines)


@pytest.mark.parametrize("siblings", [1, 2])
def test_a_validations_figure_is_the_mean_of_its_dump(lab, siblings):
    many = f"data.val_files={lab.folder}/train.jsonl", f"rollout.val_kwargs.n={siblings}"
    lines = dumped(run_dir := lab.run(*PLAIN, *reward("either_sign"), *many), "validation")
    for group in by_draw(lines):
        scored = [line["score"] for line in group if "error" not in line["extras"]] or [-1]
        assert all(line["score"] == min(0, *scored) for line in group if "error" in line["extras"])
    mean = fmean(line["score"] for line in lines)
    assert metrics_of(run_dir)[0][f"val-aux/default/reward/mean@{siblings}"] == pytest.approx(mean)


def test_a_function_that_trips_over_a_limit_fails_and_does_not_stop_the_run(lab):
    function = f"rollout.agent.function={FILE}:past_the_limit", "rollout.multi_turn.max_assistant_turns=1"
    lines = dumped(lab.run(*PLAIN, *reward("always_right"), *function))
    assert {line["score"] for line in lines if line["response"]} == {0}


def test_an_agent_with_many_contexts_loses_at_most_the_factor(lab):
    overlong = "reward.reward_kwargs.overlong_buffer_cfg.enable=true"
    lines = dumped(lab.run(*PLAIN, NO_REWARD, overlong, f"rollout.agent.function={FILE}:rewriting"))
    assert {line["score"] for line in lines} == {0}


def test_gdpo_trains_the_overlong_penalty(lab):
    gdpo = "algorithm.adv_estimator=gdpo", "algorithm.gdpo_reward_keys=[acc]"
    lines = dumped(
        lab.run(*PLAIN, *reward("always_right"), *gdpo, "reward.reward_kwargs.overlong_buffer_cfg.enable=true")
    )
    groups = [group for group in by_draw(lines) if len({line["score"] for line in group}) > 1]
    assert groups
    for group in groups:
        ranked = sorted(group, key=lambda line: line["score"])
        assert ranked[0]["advantage"] < ranked[-1]["advantage"]


def test_under_gdpo_a_negative_weight_does_not_reward_failing(lab):
    gdpo = (
        "algorithm.adv_estimator=gdpo",
        "algorithm.gdpo_reward_keys=[acc,cost]",
        "algorithm.gdpo_reward_weights=[1,-2]",
    )
    for group in by_draw(dumped(lab.run(*PLAIN, *reward("parts"), *gdpo))):
        ranked = sorted(group, key=lambda line: line["advantage"])
        assert [line["score"] for line in ranked] == sorted(line["score"] for line in group)


@pytest.mark.parametrize("agent", [f"function={FILE}:guessing", f"environment={FILE}:Lottery"])
def test_siblings_face_the_same_problem(lab, agent_model, agent):
    run_dir = lab.run(*agent_settings(agent_model, *PLAIN, NO_REWARD, f"rollout.agent.{agent}"))
    groups = [*by_draw(dumped(run_dir)), *by_draw(dumped(run_dir, "validation"))]
    problems = [{line["score"] for line in group} for group in groups]
    assert {len(scores) for scores in problems} == {1} and len(set.union(*problems)) == len(groups)
    assert metrics_of(run_dir)[0]["actor/grad_norm"] == 0
    if "function" in agent:
        assert len({line["extras"]["episode"] for line in groups[0]}) == 6


def test_the_models_text_in_an_error_cannot_steer_the_terminal(lab, tmp_path):
    (file := tmp_path / "loud.py").write_text(
        "def compute_score(solution_str):\n"
        "    if solution_str.startswith('Answer'):\n        return 1\n"
        "    raise ValueError('\\x1b]0;title\\x07\\r' + solution_str * 10**5)\n"
    )
    with pytest.raises(verl_ext.RunError) as stop:
        lab.run(*PLAIN, f"reward.custom_reward_function.path={file}", "data.max_response_length=1")
    message = str(stop.value)
    assert "ValueError: \\x1b]0;title" in message and message.replace("\n", "").isprintable() and len(message) < 10_000


def test_nor_can_an_error_on_the_trial_answer(model_folder, tmp_path):
    (file := tmp_path / "loud.py").write_text(
        "def compute_score(solution_str):\n    raise ValueError(chr(27) + ']0;title' + chr(7) + solution_str)\n"
    )
    settings = task_settings(tmp_path, model_folder(), tmp_path / "run", f"reward.custom_reward_function.path={file}")
    output = run(settings, tmp_path / "log", status=2)
    assert "ValueError: \\x1b]0;title" in output and output.replace("\n", "").isprintable()
