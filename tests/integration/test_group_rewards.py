"""Rewards that were written for TRL and for verl, rewards by source, and a judge that fails now and then."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.agents import TOOLS, agent_settings, dumped
from tests.commands import ROOT, assert_identical
from tests.task import metrics_of
from tests.tiny import tiny_model, tiny_tokenizer
from verl_ext.core import outages
from verl_ext.core.errors import UserError
from verl_ext.rewards import scorer

ONE_STEP = "trainer.total_training_steps=1", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
CUSTOM = "reward.custom_reward_function"


@pytest.fixture
def written(tmp_path):
    def write(text, name="own.py"):
        (tmp_path / name).write_text(text if isinstance(text, str) else "\n".join(map(json.dumps, text)))
        return tmp_path / name

    return write


FOR_TRL = """
def length(prompts, completions, answer, **kwargs):
    assert len(prompts) == len(completions) == len(answer) == 4 and kwargs["trainer_state"].global_step == 0
    if isinstance(prompts[0], list):
        completions = [completion[0]["content"] for completion in completions]
    longest = max(map(len, completions))
    return [len(text) - longest + int(truth) for text, truth in zip(completions, answer)]

async def odd(completion_ids, answer):
    return [None if int(truth) % 2 == 0 else 100.0 for truth in answer]
"""


@pytest.mark.parametrize("processes", [0, 1])
def test_trls_functions_get_a_whole_group_and_may_not_apply(lab, written, processes):
    rows = [{"prompt": [{"role": "user", "content": "say"}] if n < 2 else "say", "answer": str(n)} for n in range(4)]
    files = f"[{written(rows[:2], 'chat.jsonl')},{written(rows[2:], 'plain.jsonl')}]"
    parts = [f"reward.functions.{name}={{path:{written(FOR_TRL)},name:{name}}}" for name in ("length", "odd")]
    lines = dumped(
        lab.run(
            *ONE_STEP, *parts, f"{CUSTOM}.path=null", f"data.train_files={files}", f"reward.num_workers={processes}"
        )
    )
    for line in lines:
        longest = max(len(other["response"]) for other in lines if other["draw"] == line["draw"])
        assert line["extras"]["score"] == len(line["response"]) - longest + line["row"] + 100 * (line["row"] % 2)
        assert ("odd/score" in line["extras"]) == line["row"] % 2


def test_a_group_reward_sees_an_agents_turns(lab, agent_model, written):
    reward = written("def compute_score(completions, **_):\n    return list(map(len, completions))")
    lines = dumped(lab.run(*agent_settings(agent_model, TOOLS, *ONE_STEP, f"{CUSTOM}.path={reward}")))
    assert all(line["extras"]["score"] == len(line["turns"]) for line in lines)


def test_takes_says_what_the_arguments_names_do_not(lab, written):
    reward = written("def compute_score(**given):\n    return [len(given['completions'])] * 4")
    lines = dumped(lab.run(*ONE_STEP, f"{CUSTOM}.path={reward}", f"{CUSTOM}.takes=trl_group"))
    assert {line["extras"]["score"] for line in lines} == {4}


FOR_VERL = """
from verl.utils.reward_score import default_compute_score

def compute_score(data_sources, solution_strs, ground_truths, extra_infos, bonus):
    from verl.utils.reward_score.gsm8k import compute_score as gsm8k

    assert default_compute_score("math_dapo", "Answer: 7", "7")["acc"] and len(extra_infos) == 4
    return [{"score": gsm8k(text, "0", "flexible", 0.25) + bonus} for text in solution_strs]
"""


def test_verls_batch_functions_and_scorers_run_without_verl(lab, written):
    settings = *ONE_STEP, f"{CUSTOM}.reward_kwargs.bonus=2", "reward.reward_manager.name=batch"
    assert {line["extras"]["score"] for line in dumped(lab.run(*settings, f"{CUSTOM}.path={written(FOR_VERL)}"))} >= {
        2,
        2.25,
    }
    with pytest.raises(UserError, match="Without verl, only default_compute_score"):
        lab.run(*settings, f"{CUSTOM}.path={written('from verl.utils.reward_score import rlla')}")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("(completions, level): return []", "On offer, by name: .*question"),
        ("(completions): return [1]", "each of the 4"),
    ],
)
def test_a_group_reward_that_does_not_fit_is_refused_at_once(lab, written, function, message):
    with pytest.raises(UserError, match=message):
        lab.run(f"{CUSTOM}.path={written(f'def compute_score{function}')}")


def test_rewards_are_chosen_by_data_source(lab, written):
    rows = written(
        [{"question": "say", "answer": 1, "data_source": name} for name in ("a1", "a2", "b", "taco")], "r.jsonl"
    )
    code = written("def one(**_): return 1\ndef two(**_): return 2")
    parts = [
        f"reward.functions.{name}={{path:{code},name:{name},data_sources:{sources}}}"
        for name, sources in (("one", "[a*]"), ("two", "[taco]"))
    ]
    settings = *ONE_STEP, *parts, f"{CUSTOM}.path=null", f"data.train_files={rows}"
    with pytest.raises(UserError, match="No reward scores the data source 'b'"):
        lab.run(*settings)
    lines = dumped(lab.run(*settings, "reward.functions.stock={data_sources:[b],weight:0}"))
    assert {(line["data_source"], line["extras"]["score"]) for line in lines} == {
        ("a1", 1),
        ("a2", 1),
        ("b", 0),
        ("taco", 2),
    }


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        server, case = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"],
        )
        with server.lock:
            server.calls, server.busy = server.calls + 1, server.busy + 1
            status, server.max_busy = server.status(server.calls, case), max(server.max_busy, server.busy)
        time.sleep(0.01)
        with server.lock:
            server.busy -= 1
        if status:  # else it hangs up
            self.send_response(status)
            self.send_header("Retry-After", getattr(server, "retry_after", "0"))
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            verdict = "CORRECT" if sum(map(ord, case)) % 2 else "INCORRECT"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": f"Verdict: {verdict}"}}]}).encode())

    def log_message(self, *_):
        pass


def test_a_judges_outages_are_retried_and_never_trained_on(lab, monkeypatch):
    monkeypatch.setattr(scorer, "pause_before", lambda *given: outages.pause_before(*given) / 100)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        vars(server).update(calls=0, busy=0, max_busy=0, lock=threading.Lock(), status=lambda *_: 200)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"{CUSTOM}.reward_kwargs={{url:'http://127.0.0.1:{server.server_port}/v1',model:any}}"
        settings = *ONE_STEP, f"{CUSTOM}.path={ROOT}/recipes/judge/judge.py", address, "reward.max_concurrency=3"
        steady = lab.run(*settings)
        server.status = lambda call, _: {1: 429, 3: 503, 5: None}.get(call % 8, 200)
        assert_identical(steady, lab.run(*settings, "reward.max_retries=20"))
        assert server.max_busy == 3
        server.status = lambda _, case: 429 if sum(map(ord, case)) % 5 == 0 and "Answer: " not in case else 200
        lost, kept = lab.run(*settings), lab.run(*settings, "reward.on_failure=worst_score")
        server.shutdown()
    [metrics], lines = metrics_of(lost), [line for line in dumped(lost) if line.get("left_out")]
    assert 0 < len(lines) == metrics["sampling/left_out"] == metrics_of(kept)[0]["reward/failures"]
    assert metrics["training/inexact"] and all("429" in line["extras"]["error"] and not line["kept"] for line in lines)


def test_a_judge_is_left_alone_for_as_long_as_it_asks(lab):
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        times = []
        vars(server).update(calls=0, busy=0, max_busy=0, lock=threading.Lock(), retry_after="2")
        server.status = lambda call, _: times.append(time.monotonic()) or (429 if call == 1 else 200)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"{CUSTOM}.reward_kwargs={{url:'http://127.0.0.1:{server.server_port}/v1',model:any}}"
        lab.run(*ONE_STEP, f"{CUSTOM}.path={ROOT}/recipes/judge/judge.py", address)
        server.shutdown()
    assert times[1] - times[0] >= 2


def test_thinking_tags_that_are_special_tokens_reach_the_reward_and_the_dumps(lab, written, tmp_path):
    (tokenizer := tiny_tokenizer()).add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model().save_pretrained(tmp_path / "model")
    counted = "raw_response.count('think>') - 9 * solution_str.count('think>')"
    reward = written(f"def compute_score(raw_response, solution_str):\n    return {counted}")
    lines = dumped(lab.run(*ONE_STEP, f"model.path={tmp_path}/model", f"{CUSTOM}.path={reward}"))
    assert all(line["extras"]["score"] == line["response"].count("think>") for line in lines)
    assert any(line["extras"]["score"] for line in lines)
