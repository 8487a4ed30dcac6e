"""Tasks from the real reasoning-gym package, and its scorers."""

import inspect
import json
import re
from datetime import date

import pytest
from reasoning_gym.factory import DATASETS

from tests.agents import dumped
from tests.task import metrics_of
from verl_ext.compat.reasoning_gym import generation, scoring
from verl_ext.config.schema.data import Generator
from verl_ext.core.errors import UserError
from verl_ext.data.sources import SourceContext, open_sources, reasoning_gym
from verl_ext.rewards.builtin import scorer_for
from verl_ext.rewards.reasoning_gym import stated_answer


def first_row(name, **settings):
    """The answer and the truth of a generator's first item, made in this process."""
    request = generation.Request(name, settings, seed=0, sizes={})
    entry = generation.stored_form(next(generation._entries(request)))
    return entry["answer"], reasoning_gym._row(request, entry)["reward_model"]["ground_truth"]


def score(response, truth, truncated=False):
    return scorer_for("reasoning-gym/any")(response, truth, truncated)


def questions(name, split, **generator):
    context = SourceContext(generators={name: Generator(**generator)})
    [source] = open_sources([f"reasoning-gym://{name}/{split}"], context)
    return [source.row(index)["prompt"][0]["content"] for index in range(len(source))], context.notes


def test_the_splits_share_no_question_even_if_the_generator_repeats_itself():
    tiny = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}  # 10 x 10 sums, and as many differences
    (train, notes), (validation, _) = (questions("chain_sum", split, **tiny) for split in ("train", "validation"))
    assert len(set(train + validation)) == len(train + validation) == 200 and validation
    assert notes == [f"reasoning-gym://chain_sum/train has only {len(train)} distinct questions under these settings."]
    other_seed = generation.distinct_entries(generation.Request("chain_sum", tiny, 1, {"train": 500, "validation": 0}))
    assert {entry["question"] for entry in other_seed} == set(train)


def test_a_generator_that_iterates_over_sets_repeats(monkeypatch):
    made = []
    for hash_seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        reasoning_gym._generate.cache_clear()
        made.append(questions("word_ladder", "train", size=8, validation_size=1)[0])
    assert made[0] == made[1] and len(made[0]) == 8


def test_a_wrong_name_or_setting_is_refused_with_the_right_ones():
    with pytest.raises(UserError, match=r"data.reasoning_gym.chain_sum: It has no setting 'terms'.*min_terms"):
        questions("chain_sum", "train", terms=2)
    with pytest.raises(UserError, match="Write reasoning-gym://NAME/train"):
        questions("chain_sum", "test")
    with pytest.raises(ValueError, match=r"no such generator.*chain_sum"):
        first_row("chain_sums")


@pytest.mark.parametrize("name", ["chain_sum", "countdown", "n_queens", "rearc", "sentence_reordering", "maze"])
def test_a_right_answer_scores_1_in_every_frame(name):
    answer, truth = first_row(name)
    frames = "@", "So <answer>@</answer>", "<think><answer>0</answer></think>The answer is:\n@", r"\boxed{@}"
    assert [score(frame.replace("@", answer), truth)["score"] for frame in frames] == [1] * 4
    assert not score(f"<think>{answer}", truth)["acc"] and not score(answer, truth, truncated=True)["acc"]


def test_partial_credit_is_not_right_and_an_unreadable_answer_is_wrong():
    assert score("1 + 1", first_row("countdown")[1]) == {"score": 0.05, "acc": False, "pred": "1 + 1"}
    assert score("<answer>x</answer>", first_row("prime_factorization")[1])["score"] == 0
    answer, truth = first_row("graph_color")
    assert answer is None and score(json.dumps({"0": 1}), truth)["score"] < 1


def test_the_scorers_that_would_run_an_answer_are_all_known():
    calls = {
        name: set(re.findall(r"(?<!\w)(eval|exec|parse_expr|sympify)\((?:\w+_)?answer", inspect.getsource(kind)))
        for name, (kind, _) in DATASETS.items()
    }
    expected = {name: {"eval"} for name in scoring.EVALUATE_LISTS}
    expected |= {name: {"parse_expr"} for name in scoring.PARSE_FORMULAS}
    assert {name: found for name, found in calls.items() if found} == expected


@pytest.mark.parametrize("name", sorted(scoring.EVALUATE_LISTS | scoring.PARSE_FORMULAS))
def test_an_answer_is_never_run(name, tmp_path):
    answer, truth = first_row(name)
    for program in (f"open({str(tmp_path / 'ran')!r}, 'w')", "entry['answer']", "oracle_answer"):
        assert score(f"<answer>{program}</answer>", truth)["score"] == 0
    assert not (tmp_path / "ran").exists() and score(f"<answer>{answer}</answer>", truth)["acc"]


def test_a_mixture_trains_and_resumes(lab):
    settings = (
        "data.train_files=[reasoning-gym://chain_sum/train,reasoning-gym://count_bits/train]",
        "data.val_files=reasoning-gym://chain_sum/validation",
        "data.reasoning_gym={chain_sum:{size:20,validation_size:2,max_terms:2},count_bits:{size:5,validation_size:1}}",
        "data.source_weights={reasoning-gym/chain_sum:1,reasoning-gym/count_bits:3}",
        "data.max_prompt_length=120",
        "reward.custom_reward_function.path=null",
        "algorithm.filter_groups.enable=false",
        "actor.entropy_coeff=0.1",
    )
    whole = lab.run(*settings)
    sources = [line["data_source"] for line in dumped(whole)]
    assert sources.count("reasoning-gym/count_bits") == 3 * sources.count("reasoning-gym/chain_sum") > 0
    assert "val-core/reasoning-gym/chain_sum/acc/mean@1" in metrics_of(whole)[-1]
    begun = lab.run(*settings, "trainer.total_training_steps=1")
    assert dumped(lab.run(*settings, run_dir=begun)) == dumped(whole)
    with pytest.raises(UserError, match=r"data\.train_files"):
        lab.run(*settings, "data.reasoning_gym.chain_sum.max_terms=3", run_dir=whole)


@pytest.mark.parametrize("name", ["countdown", "spell_backward", "simple_equations", "word_sorting"])
def test_the_trial_answer_is_the_right_one(name):
    _, truth = first_row(name)
    assert score(f"Answer: {stated_answer(truth)}", truth)["score"] == 1


def test_text_is_refused_for_a_switch():
    with pytest.raises(ValueError, match="allow_negation=no should be true or false"):
        first_row("chain_sum", allow_negation="no")


def test_no_item_holds_todays_date():
    answer, truth = first_row("time_intervals", task_types=["time"])
    assert str(date.today()) not in truth and score(f"Answer: {answer}", truth)["score"] == 1
