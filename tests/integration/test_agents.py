"""Whole runs with tools, environments and episode functions. Tools run in real processes, which really hang and die."""

import asyncio
import shlex
import shutil
import sys
from collections import Counter

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

import verl_ext
from recipes.code_task import python_tool
from tests.agents import CODE, TOOLS, agent_settings, dumped, function, said
from tests.commands import ROOT, assert_identical, steps_done
from tests.families import save_family
from tests.plans import spell
from tests.task import metrics_of
from verl_ext.core.errors import RewardFailures, RunError, UserError
from verl_ext.engines.torch.runners import PagedRunner
from verl_ext.learner.learner import Learner
from verl_ext.learner.sharded_model import ShardedModel
from verl_ext.sandbox import Limits, open_sandbox

ONE_STEP = "trainer.total_training_steps=1", "trainer.val_before_train=false", "data.val_max_samples=0"
FEW = "data.train_batch_size=1", "rollout.n=2", "algorithm.filter_groups.enable=false"
NO_REWARD = "reward.custom_reward_function.path=null"
COUNTER = f"rollout.agent.environment={CODE}/environments.py:Counter"


@pytest.fixture
def play(lab, agent_model):
    return lambda *settings, **options: lab.run(*agent_settings(agent_model, *settings), **options)


@pytest.fixture
def control(tmp_path, monkeypatch):
    (folder := tmp_path / "control").mkdir()
    monkeypatch.setenv("AGENT_CONTROL", str(folder))
    return folder


@pytest.fixture(scope="module")
def clean(lab, agent_model):
    return lab.run(*agent_settings(agent_model, TOOLS, *ONE_STEP, "rollout.n=12"))


def warnings_of(run_dir):
    return (run_dir / "warnings.jsonl").read_text()


def test_calls_run_and_mistakes_become_observations(clean):
    lines, [metrics] = dumped(clean), metrics_of(clean)
    results = said(lines, "tool")
    kinds = Counter(turn.get("error") for turn in results)
    assert kinds.keys() >= {None, "malformed", "cut_off", "unknown_tool", "tool_error"}
    assert all(turn["text"].startswith("Error") == ("error" in turn) for turn in results)
    assert all(metrics[f"agent/failures/{kind}"] >= count for kind, count in kinds.items() if kind)
    assert metrics["rollout/log_prob_gap_max"] < 1e-4 and metrics["training/num_turns/max"] == 6
    assert {line["end"] for line in lines} >= {"length", "max_turns"} and metrics["perf/tool_seconds/max"] > 0
    for line in lines:
        extras, replies = line["extras"], said([line], "assistant")
        assert extras["tokens"] == sum(turn["tokens"] for turn in replies) and line["response"] == replies[-1]["text"]
        assert extras["roles"] == ["user", *(turn["role"] for turn in line["turns"])]
        assert extras["seen"]["num_turns"] == 2 * len(replies)
        codes = [turn["text"] for turn in said([line], "tool") if turn.get("name") == "lookup" and "error" not in turn]
        assert not codes or codes[0][-1] in "12", "A module's state must begin afresh in each episode."
    assert any(reward > 0 for line in lines for reward in line["extras"]["seen"]["tool_rewards"])


def test_the_built_in_scorer_never_judges_a_tools_text_and_penalties_count_sampled_tokens(play, tmp_path):
    (tool := tmp_path / "my_tools.py").write_text("def lookup(user: str):\n    return r'Answer: \\boxed{987654}'\n")
    (rows := tmp_path / "rows.csv").write_text("question,answer\n" + "".join(f"code {n},987654\n" for n in range(4)))
    ramp = [f"reward.reward_kwargs.overlong_buffer_cfg.{setting}" for setting in ("enable=true", "len=195")]
    settings = f"rollout.multi_turn.function_tool_path={tool}", f"data.train_files={rows}", NO_REWARD, *ramp
    lines = dumped(play(*settings, *ONE_STEP, "algorithm.filter_groups.enable=false"))
    assert any("987654" in turn["text"] for turn in said(lines, "tool"))
    for line in lines:
        sampled = sum(turn["tokens"] for turn in said([line], "assistant"))
        assert line["extras"]["score"] == 0 and line["score"] == pytest.approx(-max(sampled - 5, 0) / 195)


def test_an_episode_that_waits_for_a_tool_holds_up_no_other_and_calls_are_capped(play, tmp_path):
    (tool := tmp_path / "my_tools.py").write_text(
        "import time\ndef lookup(user: str):\n    began = time.time()\n    time.sleep(0.2)\n"
        f"    print(began, time.time(), file=open('{tmp_path}/spans', 'a'), flush=True)\n"
    )
    play(f"rollout.multi_turn.function_tool_path={tool}", *ONE_STEP, "rollout.agent.max_concurrency=3")
    spans = [tuple(map(float, line.split())) for line in (tmp_path / "spans").read_text().splitlines()]
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) == 3


def test_tools_on_threads_get_the_same_seeds(play, tmp_path):
    tools = "import random\ndef lookup(user: str):\n    return random.random()\n"
    (tmp_path / "my_tools.py").write_text(tools)
    settings = f"rollout.multi_turn.function_tool_path={tmp_path}/my_tools.py", *ONE_STEP
    assert_identical(play(*settings), play(*settings, "rollout.agent.in_process=true"))


@pytest.mark.parametrize("staleness", [0, 2])
def test_workers_timing_a_resume_and_a_lost_worker_leave_no_trace(play, ray_lab, agent_model, staleness):
    settings = TOOLS, f"trainer.max_staleness={staleness}", "trainer.total_training_steps=4", "trainer.test_freq=2"

    async def kill_a_worker(_, run_dir):
        while not steps_done(run_dir):
            await asyncio.sleep(0.01)
        ray_lab.workers.replicas.workers[0].kill()

    expected = play(*settings)
    first = *settings, "trainer.total_training_steps=2", "rollout.agent.max_processes=3", "rollout.max_num_seqs=5"
    run_dir = ray_lab.run(*agent_settings(agent_model, *first), meanwhile=kill_a_worker if staleness else None)
    assert_identical(expected, play(*settings, "rollout.agent.max_concurrency=1", run_dir=run_dir))


def test_a_fault_that_passes_is_retried_and_changes_nothing(lab, play, clean, control):
    for fault in ("hang", "die", "outage"):
        (control / f"{fault}-once").touch()
    run_dir = play(TOOLS, *ONE_STEP, "rollout.agent.timeout_s=1.5", "rollout.agent.max_retries=3", "rollout.n=12")
    assert_identical(clean, run_dir)
    met = dict(line.split() for line in (control / "met").read_text().splitlines())
    assert met.keys() == {"hang", "die", "outage"}
    lab.loop.run_until_complete(asyncio.sleep(1.6))  # the time that it gets to release its environment
    assert not psutil.pid_exists(int(met["hang"]))


def test_a_lasting_outage_leaves_the_episode_out_of_loss_and_baseline(play, control):
    for user in ("ann", "bob", "cy"):
        (control / f"outage-{user}").touch()
    run_dir = play(TOOLS, *ONE_STEP, "rollout.agent.max_retries=1", "algorithm.norm_adv_by_std_in_grpo=false")
    lines, [metrics] = dumped(run_dir), metrics_of(run_dir)
    lost = [line for line in lines if line["left_out"]]
    assert lost and all((line["score"], line["kept"], line["end"]) == (None, False, "failed") for line in lost)
    assert metrics["sampling/left_out"] == metrics["perf/agent_retries"] == len(lost) and metrics["training/inexact"]
    assert metrics["reward/failures"] == 0 and "The tool 'lookup' failed" in warnings_of(run_dir)
    for line in (line for line in lines if line["kept"]):
        scores = [other["score"] for other in lines if other["draw"] == line["draw"] and not other["left_out"]]
        assert line["advantage"] == pytest.approx(line["score"] - sum(scores) / len(scores), abs=1e-6)


def test_an_environment_keeps_state_scores_and_is_always_released(play, control):
    (control / "slow").touch()
    settings = COUNTER, *ONE_STEP, "rollout.agent.timeout_s=1", "rollout.agent.max_retries=0"
    lines = dumped(play(*settings, NO_REWARD))
    events = Counter(line.split()[0] for line in (control / "events").read_text().splitlines())
    assert events["reset"] == events["close"] >= len(lines) and any(line["end"] == "failed" for line in lines)
    openings = {(line["draw"], line["turns"][0]["text"].rpartition(" ")[2]) for line in lines}
    assert len(openings) == len({draw for draw, _ in openings}) and len({start for _, start in openings}) > 1
    for line in (line for line in lines if line["end"] in ("stop", "max_turns")):
        totals = [0, *(int(turn["text"]) for turn in said([line], "tool") if "error" not in turn)]
        assert line["score"] == totals[-1] and totals == sorted(set(totals))
    (control / "slow").unlink()
    for line in dumped(play(*settings)):
        total = line["extras"]["seen"]["environment"]["total"]
        assert line["extras"]["environment/score"] == total <= line["score"] < total + 1


def test_verls_tool_files_and_columns_train_unchanged(play, tmp_path, monkeypatch):
    (tmp_path / "verl").mkdir()  # which is no installation of it
    monkeypatch.syspath_prepend(tmp_path)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"row {n}"}],
            "agent_name": "tool_agent" if n else "single_turn_agent",
            "extra_info": {
                "tools_kwargs": {"lookup": {"create_kwargs": {"code": n}}},
                "tool_selection": ["count"] if n == 1 else None,
            },
        }
        for n in range(4)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    paths = {"tool_config_path": "for_verl.yaml", "function_tool_path": "for_verl.py"}
    keys = [f"rollout.multi_turn.{key}={CODE / name}" for key, name in paths.items()]
    limits = "rollout.multi_turn.max_parallel_calls=1", "rollout.multi_turn.max_tool_response_length=30"
    others = "rollout.multi_turn.enable=true", "rollout.agent.num_workers=8", "rollout.n=12"
    lines = dumped(play(*keys, *limits, *others, *ONE_STEP, f"data.train_files={tmp_path}/rows.parquet"))
    rows = [[line for line in lines if line["row"] == n] for n in range(4)]
    assert [row[0]["prompt"].partition("<end>")[0] for row in rows[:3]] == [
        "<bos>user:row 0",
        "<bos>tools: count",
        "<bos>tools: count lookup",
    ]
    assert not any("turns" in line for line in rows[0]) and "verl" not in sys.modules
    assert all("error" in turn or turn["name"] == "count" for turn in said(rows[1], "tool"))
    texts = {turn["text"] for turn in said(rows[3] + rows[2], "tool")}
    assert texts >= {"code 2", "code 3"} and any("...(truncated)..." in text for text in texts)
    assert "surplus" in {turn.get("error") for turn in said(rows[3] + rows[2], "tool")}
    seen = [line["extras"]["seen"] for line in rows[3] if any(turn["text"] == "code 3" for turn in line["turns"])]
    assert all(info["notes"] == ["assistant", 1] and 0.5 in info["tool_rewards"] for info in seen)


def test_an_episode_function_scores_and_is_seeded(play):
    first = play(function("game"), *ONE_STEP, NO_REWARD)
    assert_identical(first, play(function("game"), *ONE_STEP, NO_REWARD, "rollout.agent.in_process=true"))
    for line in dumped(first):
        assert [(turn["role"], turn["trained"], turn["segment"]) for turn in line["turns"]] == [
            ("assistant", True, 0),
            ("user", False, 0),
            ("assistant", True, 0),
        ]
        assert line["turns"][2]["tokens"] <= 2 and line["extras"]["truth"] == line["ground_truth"]


def test_rounds_are_limited_and_a_long_result_keeps_the_chosen_end(play):
    limits = "max_user_turns=1", "max_tool_response_length=6", "tool_response_truncate_side=right"
    lines = dumped(play(TOOLS, *ONE_STEP, *(f"rollout.multi_turn.{limit}" for limit in limits)))
    assert max(len(said([line], "assistant")) for line in lines) == 2
    cut = [turn["text"] for turn in said(lines, "tool") if "truncated" in turn["text"]]
    assert cut and all(text.endswith("...(truncated)") for text in cut)


def test_a_function_that_never_ends_is_ended_and_one_that_fails_scores_as_its_worst_sibling(play):
    assert {line["end"] for line in dumped(play(function("endless"), *ONE_STEP, *FEW))} == {"max_turns"}
    lines = dumped(run_dir := play(function("stumbling"), *ONE_STEP))
    assert "ValueError: a bug" in warnings_of(run_dir) and max(line["score"] for line in lines) < 0
    assert not metrics_of(run_dir)[0]["training/inexact"]
    run_dir = play(function("sleepy"), *ONE_STEP, "rollout.agent.timeout_s=1", "rollout.agent.max_retries=0")
    assert "took more than 1 s" in warnings_of(run_dir)
    with pytest.raises(RewardFailures, match="without asking the model"):
        play(function("silent"), *ONE_STEP)


@pytest.mark.parametrize(("agent", "segments"), [(TOOLS, 1), (function("forgetful"), 2)])
def test_the_gradient_is_that_of_a_plain_masked_loss(play, agent_model, monkeypatch, agent, segments):
    seen, update, step = {}, Learner.update, ShardedModel.step

    def watched_update(self, number, batch, samples, kl):
        seen["samples"] = samples
        return update(self, number, batch, samples, kl)

    def watched_step(self, lr):
        seen["gradients"] = {name: parameter.grad.clone() for name, parameter in self.parameters.items()}
        return step(self, lr)

    monkeypatch.setattr(Learner, "update", watched_update)
    monkeypatch.setattr(ShardedModel, "step", watched_step)
    run_dir = play(agent, *ONE_STEP, "actor.ppo_mini_batch_size=4", "trainer.record_episodes=true")
    model, advantages = AutoModelForCausalLM.from_pretrained(agent_model), {}
    for line in dumped(run_dir):
        advantages.setdefault(line["draw"], []).append(line["advantage"])
    total, count = 0, 0
    for group in dumped(run_dir, "episodes/rollouts"):
        first = next(sample for sample in seen["samples"] if sample.summary.draw == group["draw"])
        prompt = first.sequences[0].inputs[: first.summary.prompt_length].tolist()
        for episode, advantage in zip(group["episodes"].values(), advantages[group["draw"]], strict=True):
            contexts = []
            for turn in episode["turns"]:
                before = ([] if turn["parent"] is None else contexts[turn["parent"]]) + (turn["observed"] or prompt)
                contexts.append(before + turn["sampled"])
                log_probs = model(torch.tensor([contexts[-1]])).logits[0, len(before) - 1 : -1].log_softmax(-1)
                total -= advantage * log_probs[range(len(log_probs)), turn["sampled"]].sum()
                count += len(turn["sampled"])
    (total / count).backward()
    assert {len(sample.sequences) for sample in seen["samples"]} == {segments}
    for name, parameter in model.named_parameters():
        assert (seen["gradients"][name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm()
    assert metrics_of(run_dir)[0]["rollout/log_prob_gap_max"] < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
def test_the_cache_between_turns_saves_work_and_changes_no_bit(lab, tmp_path, monkeypatch, family):
    computed, decode = [], PagedRunner._decode
    monkeypatch.setattr(PagedRunner, "_decode", lambda *args: computed.append(len(args[1])) or decode(*args))
    model = [f"model.path={save_family(tmp_path, family)}", "rollout.multi_turn.max_turn_tokens=8"]
    settings = agent_settings(*model[:1], *model, function("game"), *ONE_STEP, "algorithm.filter_groups.enable=false")[
        1:
    ]
    cached = lab.run(*settings)
    once = metrics_of(cached)[0]["perf/total_num_tokens"]
    assert sum(computed) < once and metrics_of(cached)[0]["rollout/log_prob_gap_max"] < 1e-4
    assert_identical(cached, lab.run(*settings, "rollout.enable_prefix_caching=false", "rollout.max_num_seqs=3"))


def test_the_openai_client_keeps_ids_until_it_rewrites_its_context(play, caplog):
    lines = dumped(run_dir := play(f"rollout.agent.function={CODE}/clients.py:streaming", *ONE_STEP))
    assert all([turn["segment"] for turn in said([line], "assistant")] == [0, 0, 1] for line in lines)
    assert said(lines, "tool") and metrics_of(run_dir)[0]["rollout/log_prob_gap_max"] < 1e-4
    assert "['temperature'], without effect" in caplog.text


def test_concurrent_requests_are_seeded_by_their_content(play):
    settings = f"rollout.agent.function={CODE}/clients.py:concurrent", *ONE_STEP, "data.train_batch_size=2"
    assert_identical(first := play(*settings), play(*settings))
    assert any(len({turn["text"] for turn in said([line], "assistant")}) == 3 for line in dumped(first))


def test_the_endpoint_refuses_other_keys_and_bad_or_huge_requests(play):
    for line in dumped(play(f"rollout.agent.function={CODE}/clients.py:rude", *ONE_STEP, *FEW)):
        extras = line["extras"]
        assert (extras["statuses"], extras["choices"], extras["url"]) == (
            [401, 400, 400, 400, 413],
            2,
            "http://127.0.0.1:",
        )


def test_true_randomness_replays_to_the_byte_without_the_tool(play, tmp_path):
    (tool := tmp_path / "my_tools.py").write_text("import os\ndef lookup(user: str):\n    return os.urandom(3).hex()\n")
    (reward := tmp_path / "reward.py").write_text("import os\ndef compute_score(**_):\n    return os.urandom(1)[0]\n")
    settings = (
        f"rollout.multi_turn.function_tool_path={tool}",
        f"reward.custom_reward_function.path={reward}",
        "trainer.total_training_steps=3",
        "trainer.max_staleness=1",
        "trainer.save_freq=1",
    )
    recorded = play(*settings, "trainer.record_episodes=true")
    tool.unlink()
    replaying = *settings, f"trainer.replay_episodes={recorded}"
    assert_identical(recorded, replayed := play(*replaying))
    assert (recorded / "run.json").read_bytes() == (replayed / "run.json").read_bytes()
    late = play(*replaying, f"trainer.resume_from_path={recorded}/global_step_2")
    assert (late / "rollouts/3.jsonl").read_bytes() == (recorded / "rollouts/3.jsonl").read_bytes()
    with pytest.raises(RunError, match=r"departs from the record at row \d+ \(draw \d+.*turn \d, token \d.*step 1"):
        play(*replaying, "actor.optim.lr=0.1")
    with pytest.raises(RunError, match="did not get this far"):
        play(*replaying, "trainer.total_training_steps=4")
    with pytest.raises(UserError, match="its own record"):
        play(*replaying, run_dir=recorded)
    with pytest.raises(UserError, match="has no record"):
        play(*settings, f"trainer.replay_episodes={replayed}")


def test_other_tools_make_another_run(play, tmp_path):
    shutil.copy(CODE / "tools.py", tool := tmp_path / "my_tools.py")
    run_dir = play(f"rollout.multi_turn.function_tool_path={tool}", *ONE_STEP)
    tool.write_text(tool.read_text().replace("Find a code.", "Find a number."))
    with pytest.raises(UserError, match=r"agent\.code"):
        play(f"rollout.multi_turn.function_tool_path={tool}", *ONE_STEP, run_dir=run_dir)


def test_tools_and_environments_come_from_python_and_eval_scores_agents(lab, agent_model, capsys):
    def lookup(user: str) -> str:
        return user * 2

    class Room:
        def count(self, by: int) -> int:
            return by

    async def chatty(task, chat):
        return len((await chat.generate()).text)

    def turns(extra_info):
        return extra_info["num_turns"]

    settings = lab.settings(lab.new_folder(), *agent_settings(agent_model, *ONE_STEP))
    result = verl_ext.train(*settings, tools=[lookup], environment=Room, reward=turns)
    assert {turn["name"] for turn in said(dumped(result.run_dir), "tool") if "error" not in turn} == {"lookup", "count"}
    rows = [{"question": f"what is {n}?"} for n in range(3)]
    scores = verl_ext.evaluate(result.model_dir, data=rows, tools=[lookup], environment=Room, reward=turns, k=4)
    assert 2 < scores["default"]["avg_at_k"]["mean"] <= 6
    assert verl_ext.evaluate(agent_model, *settings, data=rows, environment=chatty)["default"]["prompts"] == 3
    fewer = verl_ext.evaluate(agent_model, *settings, "data.val_max_samples=2", data=rows, environment=chatty)
    assert fewer["default"]["prompts"] == 2


@pytest.mark.parametrize("name", ["tool_use", "game", "code", "outside-agent"])
def test_the_recipes_train(lab, agent_model, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    commands = (ROOT / "recipes/README.md").read_text().replace("\\\n", "").splitlines()
    [command] = [shlex.split(line)[3:] for line in commands if line.startswith("python") and f"={name} " in f"{line} "]
    small = "data.max_prompt_length=400", "data.max_response_length=200", "rollout.multi_turn.max_turn_tokens=12"
    few = (
        "data.train_batch_size=2",
        f"rollout.n={12 if name == 'code' else 6}",
        "algorithm.filter_groups.enable=false",
        *ONE_STEP,
        *lab.placement,
    )
    tiny = spell([f"model.path={agent_model}", f"trainer.default_local_dir={lab.new_folder()}", *small, *few])
    lines = dumped(lab.run_exactly([*command, *tiny]))
    expected = {"tool_use": "unknown user", "game": "Too low.", "code": "42\n", "outside-agent": "3"}[name]
    assert expected in [turn["text"] for line in lines for turn in line["turns"]]
    assert not any(line["left_out"] or "error" in line["extras"] for line in lines)


@pytest.mark.parametrize(
    ("code", "expected"),
    [("while True: pass", "did not end"), ("x = bytes(2**30)", "MemoryError"), ("while True: print(1)", "1\n1\n")],
)
def test_the_code_recipe_bounds_time_memory_and_output(monkeypatch, code, expected):
    monkeypatch.setattr(python_tool, "SANDBOX", open_sandbox(Limits(timeout_s=1)))
    assert (
        expected in (output := python_tool.python(code.replace("print(1)", "print('1\\n' * 9999)")))
        and len(output) <= 1000
    )


def test_a_reward_finds_the_thinking_in_its_messages(lab, agent_model, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        "def compute_score(messages):\n"
        "    return sum(m['content'].count('</think>') for m in messages if m['role'] == 'assistant')\n"
    )
    settings = f"reward.custom_reward_function.path={reward}", "algorithm.filter_groups.enable=false"
    lines = dumped(lab.run(*agent_settings(agent_model, TOOLS, *settings, "trainer.total_training_steps=1")))
    written = [sum(turn["text"].count("</think>") for turn in said([line], "assistant")) for line in lines]
    assert [line["extras"]["score"] for line in lines] == written and any(written)
