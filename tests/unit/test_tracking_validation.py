import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from verl_ext.tracking.validation import Answer, Estimate, evaluation_summary, format_summary, validation_metrics


def answers(prompt, preds, source="sums"):
    """One answer a letter, of which `a` is right."""
    return [Answer(prompt, source, 1.0 if pred == "a" else -1.0, {"acc": pred == "a", "pred": pred}) for pred in preds]


def test_one_answer_a_prompt_gives_means_alone():
    found = validation_metrics([*answers(0, "a"), *answers(1, "b"), Answer(2, "plain", 0.25, {"note": "text"})])
    assert found == {
        "val-core/sums/acc/mean@1": 0.5,
        "val-aux/sums/reward/mean@1": 0.0,
        "val-core/plain/reward/mean@1": 0.25,
    }
    assert validation_metrics([]) == {}


def test_only_the_largest_k_of_acc_is_core():
    found = validation_metrics(answers(0, "aabbbc"))
    core = {name.removeprefix("val-core/sums/acc/") for name in found if name.startswith("val-core")}
    assert core == {"mean@6", "best@6/mean", "best@6/std", "maj@6/mean", "maj@6/std"}
    assert {name.split("/")[3] for name in found if "worst" in name} == {"worst@2", "worst@4", "worst@6"}
    assert found["val-aux/sums/acc/std@6"] == pytest.approx(math.sqrt(2) / 3)


@pytest.mark.parametrize("k", [2, 4, 5])
def test_statistics_match_an_enumeration_of_all_resamples(k):
    preds, scores = "aabcc", [1.0, 0.5, 0.25, -1.0, 0.0]
    found = validation_metrics(
        [Answer(0, "s", score, {"pred": pred}) for pred, score in zip(preds, scores, strict=True)]
    )
    outcomes = {"best": [], "worst": [], "maj": []}
    for drawn in itertools.product(range(5), repeat=k):
        votes = Counter(preds[index] for index in drawn)
        outcomes["best"].append(max(scores[index] for index in drawn))
        outcomes["worst"].append(min(scores[index] for index in drawn))
        outcomes["maj"].append(scores[max(drawn, key=lambda index: votes[preds[index]])])
    for name, values in outcomes.items():
        section = "val-core" if k == 5 and name != "worst" else "val-aux"
        tolerance = 0.02 if name == "maj" else 1e-12
        assert found[f"{section}/s/reward/{name}@{k}/mean"] == pytest.approx(np.mean(values), abs=tolerance)
        assert found[f"{section}/s/reward/{name}@{k}/std"] == pytest.approx(np.std(values), abs=tolerance)


def test_the_order_of_answers_does_not_show():
    chance = random.Random(0)
    given = [Answer(i // 8, "s", chance.random(), {"pred": chance.choice("abc")}) for i in range(80)]
    assert validation_metrics(given) == validation_metrics(chance.sample(given, len(given)))


def test_an_answer_without_acc_is_wrong_and_other_gaps_are_passed_over():
    found = validation_metrics([Answer(0, "s", 1, {"acc": 1, "words": 6}), Answer(0, "s", 0, {"words": math.nan})])
    assert found["val-core/s/acc/mean@2"] == 0.5
    assert found["val-aux/s/words/mean@2"] == 6
    assert not any("maj" in name for name in found)


def test_answers_without_a_prediction_do_not_outvote_the_rest():
    assert evaluation_summary(answers(0, ["a", "a", None, None, None]))["sums"].maj_at_k == Estimate(1.0, None)


def test_summary_by_hand():
    given = [*answers(0, "aaab"), *answers(1, "aabb"), *answers(2, "bbbc")]
    summary = evaluation_summary([*given, Answer(3, "other\n", 0.5), Answer(3, "other\n", 0.25)])
    assert format_summary(summary).splitlines() == [
        "data source  metric  prompts  k  avg@k          pass@k         maj@k",
        "other\\n      reward  1        2  0.375          0.500          -",
        "sums         acc     3        4  0.417 ± 0.220  0.667 ± 0.333  0.500 ± 0.289",
    ]
    assert summary["sums"].avg_at_k.mean == validation_metrics(given)["val-core/sums/acc/mean@4"]


def test_copies_of_a_question_count_as_one_prompt():
    given = [
        Answer(4 * copy + n, "s", 0, {"acc": n < 2 and copy > 0, "pred": str(copy > 0)}, question=str(n))
        for copy in range(32)
        for n in range(4)
    ]
    found, summary = validation_metrics(given), evaluation_summary(given)["s"]
    assert (summary.prompts, summary.k, summary.pass_at_k.mean) == (4, 32, 0.5)
    assert summary.pass_at_k.standard_error == pytest.approx(0.289, abs=1e-3)
    assert found["val-core/s/acc/mean@1"] == found["val-core/s/acc/mean@32"] == 31 / 64
    assert found["val-core/s/acc/best@32/mean"] == pytest.approx(0.5)


def test_pooling_leaves_the_figures_of_rows_as_they_are():
    given = [*answers(0, "ab"), *answers(1, "bb"), *answers(2, "aa"), *answers(3, "ab")]
    by_row = validation_metrics(given)
    pooled = validation_metrics([replace(answer, question=str(answer.prompt_index // 2)) for answer in given])
    assert by_row.items() < pooled.items() and "val-core/sums/acc/best@4/mean" in pooled
    one_copy = [replace(answer, question=str(min(answer.prompt_index, 2))) for answer in given]
    assert validation_metrics(one_copy) == by_row
    summary = evaluation_summary(one_copy)["sums"]
    assert (summary.prompts, summary.k, summary.avg_at_k.mean) == (3, 2, pytest.approx((0.5 + 0 + 0.75) / 3))
