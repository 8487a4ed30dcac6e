"""What reaches the default scorer when thinking tags are in the prompt, or are special tokens."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.tiny import tiny_tokenizer
from tests.unit.test_reward_runner import PROMPT, spec_for
from verl_ext.core.episode import Episode
from verl_ext.environments.single_turn import SingleTurn
from verl_ext.rewards.request import RewardRequest
from verl_ext.rewards.runner import RewardRunner
from verl_ext.rewards.scorer import Scorer, try_reward

TURN = "<|im_start|>user\nHow many?<|im_end|>\n<|im_start|>assistant\n"


def prompt_with(text, truth="42", source="mine"):
    return replace(PROMPT, text=text, ground_truth=truth, data_source=source)


async def result_of(request, **reward):
    return (await RewardRunner(spec_for(**reward)).begin([request]))[0]


def result(prompt, response, raw=None, **reward):
    return asyncio.run(result_of(RewardRequest(task=prompt, response=response, seed=1, raw_last_turn=raw), **reward))


@pytest.mark.parametrize(
    ("text", "opens"),
    [
        (TURN + "<think>\n", True),
        (TURN + "<think>\nOkay, so", True),
        ("Think in <think> </think> tags.\nUser: How many?\nAssistant: <think>", True),
        ("<|start|>assistant<|channel|>analysis<|message|>", True),
        (TURN, False),
        (TURN + "<think>\n\n</think>\n\n", False),
        ("<|im_start|>system\n<think> starts your reasoning.<|im_end|>\n" + TURN, False),
        ("Begin with a <think> tag. How many?", False),
    ],
)
def test_thinking_that_the_prompt_opened_must_be_closed(text, opens):
    assert result(prompt_with(text), r"\boxed{42}").score == (not opens)
    assert result(prompt_with(text), r"\boxed{41}</think>It is 42.").score == 1


@pytest.mark.parametrize("end", ["", "<|im_end|>", "<｜end▁of▁sentence｜>", "</s>", "<end_of_turn>", "[|endofturn|]"])
@pytest.mark.parametrize("truth", ["42", "Paris", "[0,1]"])
def test_special_tokens_mark_thinking_and_are_no_part_of_the_answer(truth, end):
    prompt = prompt_with(TURN, truth)
    assert result(prompt, rf"\boxed{{7}}{truth}", rf"<think>\boxed{{7}}</think>{truth}{end}").score == 1
    assert result(prompt, rf"\boxed{{{truth}}}", rf"<think>\boxed{{{truth}}}{end}").score == 0
    assert result(prompt, truth, truth + end).score == 1


def test_other_rewards_get_the_response_as_it_is(tmp_path):
    prompt, response, raw = prompt_with(TURN + "<think>", source="math_dapo"), "Answer: 42", "<think>Answer: 42<eos>"
    assert result(prompt, response, raw).score == 1
    (tmp_path / "echo.py").write_text("def compute_score(**given):\n    return {'score': 1} | given\n")
    extras = result(prompt, response, raw, custom_reward_function={"path": str(tmp_path / "echo.py")}).extras
    assert extras["solution_str"] == response
    assert extras.keys() == {"score", "data_source", "ground_truth", "extra_info", "solution_str"}


def test_the_trial_answer_closes_thinking():
    assert asyncio.run(try_reward(spec_for(), prompt_with(TURN + "<think>\n")))[0].score == 1


@pytest.mark.parametrize(("written", "score"), [("<think>answer: 7</think>42<end>", 1), ("<think>answer: 42<end>", 0)])
def test_the_environment_passes_special_tokens_on(written, score):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokens = tokenizer.encode(written, add_special_tokens=False)
    assert "think" not in tokenizer.decode(tokens, skip_special_tokens=True)

    async def sample(turn):
        turn.answer.add_sampled(tokens, [0.0] * len(tokens), 0)

    policy, scorer = SimpleNamespace(episode=Episode(), seed=0, sample=sample), Scorer(spec_for(num_workers=0))
    asyncio.run(scorer.start())
    asyncio.run(SingleTurn(tokenizer, scorer).play(prompt_with("how many?"), policy))
    assert policy.episode.reward.score == score
