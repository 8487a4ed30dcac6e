"""Partial rollouts: answers go on across updates, and the run still repeats bit for bit."""

import asyncio
import json

import pytest

from tests.agents import TOOLS, agent_settings, dumped, function
from tests.commands import assert_identical, steps_done
from tests.lab import open_lab
from tests.task import STATEFUL, metrics_of
from verl_ext.checkpoint import names
from verl_ext.core.errors import SamplingExhausted
from verl_ext.rollout.saved_answers import decode_answers

PARTIAL = "trainer.schedule=partial", "trainer.max_staleness=2", "rollout.partial_tokens=3"
# With these stop strings, answers of the tiny model have 1 to 24 tokens.
VARIED = (
    *STATEFUL,
    *PARTIAL,
    "data.max_response_length=24",
    "rollout.stop=[a,b,c,d,e,f,g,h,i,j,k,l]",
    "rollout.top_p=0.95",
    "rollout.n=2",
    "trainer.dump_prompts=-1",
    "trainer.test_freq=3",
)
OVERLAPPED = *VARIED, "trainer.partial_lag=1", "trainer.max_staleness=3"
SHORT = "trainer.total_training_steps=3", "data.train_batch_size=2", "rollout.n=2", "trainer.val_before_train=false"


def from_step(run, step):
    return f"trainer.resume_from_path={run}/global_step_{step}"


def state_of(run, step):
    return json.loads((run / f"global_step_{step}" / names.STATE).read_text())


def saved_answers(run, step):
    files = sorted((run / f"global_step_{step}" / "open_draws").iterdir())
    episodes = [answers for file in files for answers in decode_answers(file.read_bytes()).values()]
    return [list(answers.values()) for answers in episodes]


def training_metrics(run):
    return [row for row in metrics_of(run) if "actor/grad_norm" in row]


def warnings_of(run):
    file = run / names.WARNINGS
    return file.read_text() if file.exists() else ""


@pytest.fixture(scope="module")
def partial(lab):
    return lab.run(*VARIED, "trainer.save_freq=1")


def test_answers_span_versions_and_no_prompt_or_token_is_lost(partial):
    lines, state = dumped(partial), state_of(partial, 6)
    assert any(len(set(line["versions"])) > 1 and line["kept"] for line in lines)
    begun = [line["draw"] for line in lines if line["sample"] == 0] + [each["draw"] for each in state["open_draws"]]
    assert sorted(begun) == list(range(len(begun)))
    for row in training_metrics(partial):
        assert (row["sampling/tokens_wasted"], row["sampling/groups_kept"], row["training/inexact"]) == (0, 4, 0)
        assert row["training/off_policy/trajectory_staleness/max"] <= 2
        assert "rollout_corr/rollout_is_mean" in row


def test_with_unchanged_weights_every_token_has_the_learners_log_prob(lab):
    steps = training_metrics(lab.run(*VARIED, "actor.optim.lr=0", "trainer.total_training_steps=3"))
    assert max(row["training/off_policy/trajectory_spans/max"] for row in steps) > 1
    assert max(row["rollout/log_prob_gap_max"] for row in steps) < 1e-4


def test_the_window_and_the_lag_decide_which_weights_begin_a_draw(lab):
    def first_versions(*settings):
        unfiltered = "algorithm.filter_groups.enable=false", "trainer.total_training_steps=2"
        run = lab.run(*VARIED, *unfiltered, "trainer.val_before_train=false", *settings)
        return {line["versions"][0] for line in dumped(run) if 4 <= line["draw"] < 8}

    assert first_versions("rollout.partial_groups=1") == {1}
    assert first_versions("rollout.partial_groups=8") == {0}
    assert first_versions("rollout.partial_groups=1", "trainer.partial_lag=1") == {0}


def test_slots_and_the_delay_of_rewards_do_not_show(lab, partial, monkeypatch):
    monkeypatch.setenv("TASK_JITTER_S", "0.02")
    assert_identical(partial, lab.run(*VARIED, "rollout.max_num_seqs=3", "reward.num_workers=2"))


def test_a_resume_goes_on_in_the_middle_of_an_answer(lab, partial):
    cut = [
        step
        for step in range(1, 6)
        if any(answer.segment.tokens and not answer.finish_reason for (answer,) in saved_answers(partial, step))
    ]
    assert_identical(partial, resumed := lab.run(*VARIED, from_step(partial, cut[0])))
    assert state_of(resumed, 6) == state_of(partial, 6)


def test_a_run_that_has_ended_can_be_lengthened(lab, partial):
    run = lab.run(*VARIED, "trainer.total_training_steps=3")
    assert_identical(partial, lab.run(*VARIED, run_dir=run))


def test_a_curriculum_keeps_the_rows_of_open_draws(lab):
    settings = *VARIED, "data.curriculum.enable=true", "data.curriculum.decay=0.1", "trainer.save_freq=4"
    whole = lab.run(*settings)
    assert_identical(whole, lab.run(*settings, from_step(whole, 4)))


def test_epochs_that_are_added_after_the_prompts_ran_out_mark_the_run(lab):
    by_epochs = *VARIED, "trainer.total_training_steps=null", "algorithm.filter_groups.enable=false"
    run = lab.run(*by_epochs, "trainer.total_epochs=1")
    assert sorted(line["row"] for line in dumped(run) if line["sample"] == 0) == list(range(12))
    lab.run(*by_epochs, "trainer.total_epochs=2", run_dir=run)
    assert "epochs were added" in state_of(run, 6)["inexact"]


def test_another_schedule_goes_back_to_the_first_open_draw(lab, partial):
    changed = "trainer.schedule=fixed_lag", "trainer.allow_changes=[trainer.schedule]", "trainer.total_training_steps=3"
    run = lab.run(*VARIED, *changed, from_step(partial, 2))
    first = state_of(partial, 2)["open_draws"][0]["draw"]
    assert json.loads((run / "rollouts/3.jsonl").read_text().splitlines()[0])["draw"] == first
    assert f"goes back to draw {first}" in warnings_of(run)


def test_the_cap_stops_or_shortens_a_step(lab):
    capped = *VARIED, "algorithm.filter_groups.max_num_gen_batches=1", "trainer.total_training_steps=3"
    with pytest.raises(SamplingExhausted, match="cap of 4 prompts"):
        lab.run(*capped)
    steps = training_metrics(lab.run(*capped, "algorithm.filter_groups.on_exhausted=train_partial"))
    assert [row["sampling/prompts_examined"] for row in steps] == [4, 4, 4]
    assert sum(row["sampling/groups_kept"] for row in steps) == 8


@pytest.mark.parametrize("agent", [TOOLS, function("game")], ids=["tools", "function"])
def test_an_agents_open_episode_is_run_again_from_its_saved_answers(lab, agent_model, agent):
    settings = *agent_settings(agent_model, agent), *PARTIAL, *SHORT, "rollout.partial_groups=3", "trainer.save_freq=1"
    settings += "rollout.partial_tokens=5", "rollout.multi_turn.max_turn_tokens=[4,8]"
    whole = lab.run(*settings)
    step = next(step for step in (1, 2) if any(len(turns) > 1 for turns in saved_answers(whole, step)))
    # With a single process for all episodes, a suspended one must also give it up.
    assert_identical(whole, lab.run(*settings, "rollout.agent.max_processes=1", from_step(whole, step)))


def test_a_tool_that_answers_otherwise_after_a_resume_marks_the_run(lab, agent_model, tmp_path, monkeypatch):
    (file := tmp_path / "weather.py").write_text(
        "import os\n"
        "async def play(task, chat):\n"
        "    chat.add('user', os.environ['WEATHER'])\n"
        "    await chat.generate()\n"
    )
    settings = *agent_settings(agent_model, f"rollout.agent.function={file}:play"), *PARTIAL, *SHORT
    monkeypatch.setenv("WEATHER", "sun")
    run = lab.run(*settings, "trainer.total_training_steps=1")
    monkeypatch.setenv("WEATHER", "rain")
    last = training_metrics(lab.run(*settings, "trainer.total_training_steps=2", run_dir=run))[-1]
    assert last["sampling/tokens_wasted"] > 0 and "went another way" in warnings_of(run)


def test_turns_through_the_endpoint_are_never_cut(lab, agent_model, tmp_path):
    (file := tmp_path / "client.py").write_text(
        "import json\n"
        "from urllib.request import Request, urlopen\n"
        "def play(task, chat):\n"
        "    body = json.dumps({'model': 'any', 'messages': task.messages, 'n': 3}).encode()\n"
        "    headers = {'Authorization': f'Bearer {chat.api_key}', 'Content-Type': 'application/json'}\n"
        "    urlopen(Request(f'{chat.base_url}/chat/completions', body, headers)).read()\n"
    )
    settings = *agent_settings(agent_model, f"rollout.agent.function={file}:play"), *PARTIAL, *SHORT
    whole = lab.run(*settings, "trainer.save_freq=1")
    assert all(len(set(line["versions"])) == 1 for line in dumped(whole))
    assert_identical(whole, lab.run(*settings, "rollout.max_num_seqs=2", from_step(whole, 1)))


def test_ray_and_a_killed_worker_give_the_same_bytes(ray_lab, partial):
    async def kill(_, run_dir):
        while steps_done(run_dir) < 2:
            await asyncio.sleep(0.005)
        ray_lab.workers.replicas.workers[0].kill()

    assert_identical(partial, run := ray_lab.run(*VARIED, meanwhile=kill))
    assert sum(row["sampling/draws_redone"] for row in training_metrics(run)) > 0


def test_overlap_repeats_on_two_workers_and_across_a_resume(lab, ray_cluster, tmp_path):
    local = lab.run(*OVERLAPPED, "trainer.save_freq=3")
    assert 1 <= max(row["training/off_policy/trajectory_staleness/max"] for row in training_metrics(local)) <= 3
    with open_lab(tmp_path, lab.model, "rollout.num_workers=2", "reward.num_workers=0", python=ray_cluster) as two:
        assert_identical(local, two.run(*OVERLAPPED, from_step(local, 3)))
