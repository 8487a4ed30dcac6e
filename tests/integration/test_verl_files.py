"""Tool and reward files that were written for verl. The expected scores are those of verl 0.9.1."""

import importlib
import json

import pytest

from tests.agents import TOOLS, agent_settings, dumped, said
from tests.sandboxes import fenced, fusion_server
from verl_ext.compat.verl.names import verl_stand_ins
from verl_ext.config.loading import load_config
from verl_ext.run.preparation import Preparation

SMALL = "trainer.total_training_steps=1", "data.val_max_samples=0", "algorithm.filter_groups.enable=false"
PARIS = {"target": ["The Paris"]}
DOUBLING = json.dumps({"inputs": ["0", "2"], "outputs": ["0", "4"]})


def from_verl(name):
    module, _, function = f"verl.utils.reward_score.{name}".rpartition(".")
    with verl_stand_ins():
        return getattr(importlib.import_module(module), function)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("_default_compute_score", ("openai/gsm8k", "#### 1,000", "1000"), 1.0),
        ("default_compute_score", ("searchR1_nq", "<answer> paris. </answer>", PARIS), 1.0),
        ("default_compute_score", ("taco", fenced("print(input())"), DOUBLING), 0.5),
        ("math_dapo.compute_score", ("Answer: 3\n\\boxed{4}", "4"), {"score": -1.0, "acc": False, "pred": "3"}),
        ("math_dapo.compute_score", ("Answer: 3\n\\boxed{4}", "4", True), {"score": 1.0, "acc": True, "pred": "4"}),
        ("math_dapo.normalize_final_answer", ("x = $1,000$ dollars",), "1000"),
        ("math_dapo.is_correct_minerva", ("answer: 5", "\\boxed{5}", True), (True, "5")),
        ("math_reward.last_boxed_only_string", ("$\\boxed 4$",), "\\boxed 4"),
        ("math_reward.is_equiv", ("\\dfrac12", "0.5"), True),
        ("math_batch.compute_score_batched", (None, ["\\boxed{1}", "1"], ["1", "1"], None), [1.0, 0.0]),
        ("math_verify.compute_score", ("It is $\\frac{2}{4}$", "0.5"), 1.0),
        ("math_verify.compute_score", ("It is 3", "0.5"), 0.0),
        ("search_r1_like_qa_em.compute_score", ("<answer>Paris</answer>" * 11, PARIS), 0.25),
        ("search_r1_like_qa_em.compute_score_subem", ("<answer>in Paris</answer>", PARIS), 1.0),
        ("prime_code.compute_score", ("print(input())", DOUBLING), (0.0, [])),
        ("prime_code.compute_score", ("print(input())", DOUBLING, True), (0.5, [])),
    ],
)
def test_verls_scorers(name, arguments, expected):
    assert from_verl(name)(*arguments) == expected


def test_math_verify_runs_no_answer_as_python(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r},'w')"
    for answer in (call, f"\\boxed{{{call}}}", f"$\\text{{{call}}}$", f"$\\variable{{{call}}}+1$"):
        assert from_verl("math_verify.compute_score")(answer, "1") in (0, 1)
    assert not (tmp_path / "ran").exists()


def test_verls_client_of_sandbox_fusion():
    with fusion_server() as server:
        score, _ = from_verl("sandbox_fusion.compute_score")(server.url, None, 300, fenced("print(4)"), DOUBLING)
    assert score == 0.5 and [request["memory_limit_MB"] for request in server.requests] == [300, 300]


TOOL = """
import verl.utils.reward_score.math_dapo
from verl.utils.reward_score import gsm8k

def count(by: int) -> str:
    '''Count.'''
    from verl.utils.reward_score.math_reward import is_equiv

    return "both right" if gsm8k.compute_score(f"#### {by}", str(by)) and is_equiv("1/2", "0.5") else "wrong"
"""
REWARD = """
from verl.utils.rollout_trace import rollout_trace_op

@rollout_trace_op
async def compute_score(solution_str, **_):
    from verl.utils import reward_score

    return {"score": reward_score.default_compute_score("openai/gsm8k", "#### 1", "1"), "got": solution_str}
"""


@pytest.fixture
def settings(lab, agent_model, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    reward = f"reward.custom_reward_function.path={tmp_path}/reward.py"
    return lambda *more: lab.settings(tmp_path / "run", *agent_settings(agent_model, reward, *SMALL, *more))


def test_tools_and_rewards_import_verls_scorers_and_the_reward_gets_the_whole_response(lab, settings, tmp_path):
    (tool := tmp_path / "tool.py").write_text(TOOL)
    arguments = settings(f"rollout.multi_turn.function_tool_path={tool}", "reward.solution_str=whole_response")
    lines = dumped(lab.run_exactly(arguments))
    assert {turn["text"] for turn in said(lines, "tool") if "error" not in turn} == {"both right"}
    for line in lines:
        got = line["extras"]["got"]
        assert line["extras"]["score"] == 1 and "what is" not in got and "<end>" not in got
        assert got.count("both right") == sum(turn["text"] == "both right" for turn in line["turns"])
        assert got.count("<tool_call>") == sum(turn["text"].count("<tool_call>") for turn in said([line], "assistant"))


def test_a_run_that_began_with_the_last_turn_keeps_it(lab, settings):
    def resumed_with(*more):
        run = Preparation(load_config(settings(TOOLS, "reward.solution_str=whole_response", *more))[0], 0)
        run.find_start()
        assert run.start and not run.refusal
        return run.plan.reward.solution_str, any("stays last_turn" in note for note in run.notes)

    lines = dumped(lab.run_exactly(settings(TOOLS)))
    assert said(lines, "tool") and not any("tool:" in line["extras"]["got"] for line in lines)
    assert resumed_with() == ("last_turn", True)
    assert resumed_with("trainer.allow_changes=[reward.solution_str]") == ("whole_response", False)
