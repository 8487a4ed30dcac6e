"""Statistics of scored answers: verl's validation metrics, and the summary of an evaluation.

Every figure is computed for each prompt and then averaged, so prompts weigh the same.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from verl_ext.core.text import as_table
from verl_ext.tracking.history import is_finite

_RESAMPLES = 2000


@dataclass(frozen=True)
class Answer:
    prompt_index: int
    data_source: str
    score: float
    extras: dict[str, Any] = field(default_factory=dict)
    question: str | None = None
    """The same for rows that are copies of each other."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None
    """Over prompts; None for a single prompt."""


@dataclass(frozen=True)
class SourceSummary:
    variable: str
    """`acc` where the reward supplies it, else `reward`."""
    prompts: int
    k: int
    avg_at_k: Estimate
    pass_at_k: Estimate
    """A prompt's best answer; for an `acc` of 0 or 1, whether any is right."""
    maj_at_k: Estimate | None
    """None when there are several answers but no `pred` to vote on."""


def validation_metrics(answers: Iterable[Answer]) -> dict[str, float]:
    """`{val-core,val-aux}/<data source>/<variable>/<statistic>`, for the reward and each numeric extra.

    Statistics up to a row's number of answers are over rows. Copies of a question add those for larger numbers.
    """
    answers, metrics = list(answers), dict[str, float]()
    rows, questions = _by_source(answers, lambda answer: answer.prompt_index), _by_source(answers, _question)
    for source in rows:
        own = _source_metrics(source, rows[source], max(map(len, rows[source])))
        if (pooled := min(map(len, questions[source]))) > max(map(len, rows[source])):
            taken = {name.partition("/")[2] for name in own}
            more = _source_metrics(source, questions[source], pooled)
            own |= {name: value for name, value in more.items() if name.partition("/")[2] not in taken}
        metrics |= own
    return metrics


def _source_metrics(source: str, groups: list[list[Answer]], n: int) -> dict[str, float]:
    variables, voting, metrics = _variables(groups), _has_votes(groups), {}
    core = {f"mean@{n}", f"best@{n}/mean", f"best@{n}/std", f"maj@{n}/mean", f"maj@{n}/std"}
    for variable in variables:
        per_prompt = defaultdict(list)
        for group in groups:
            for name, value in _statistics(*_column(group, variable), min(len(group), n), voting).items():
                per_prompt[name].append(value)
        for name, values in per_prompt.items():
            section = "val-core" if variable == variables[0] and name in core else "val-aux"
            metrics[f"{section}/{source}/{variable}/{name}"] = _mean(values)
    return metrics


def evaluation_summary(answers: Iterable[Answer]) -> dict[str, SourceSummary]:
    """avg@k, pass@k and maj@k of each data source. Copies of a question are one prompt, and k the fewest answers."""
    summary = {}
    for source, groups in _by_source(answers, _question).items():
        variable, k = _variables(groups)[0], min(map(len, groups))
        columns = [column for group in groups if (column := _column(group, variable))[0]]
        voting = k == 1 or _has_votes(groups)
        summary[source] = SourceSummary(
            variable=variable,
            prompts=len(groups),
            k=k,
            avg_at_k=_estimate([_mean(values) for values, _ in columns]),
            pass_at_k=_estimate([_over_k(lambda values, _: max(values), *column, k) for column in columns]),
            maj_at_k=_estimate([_over_k(_majority, *column, k) for column in columns]) if voting else None,
        )
    return summary


def _over_k(
    figure: Callable[[list[float], list[object]], float], values: list[float], votes: list[object], k: int
) -> float:
    """A figure of k answers. With more, it is averaged over each run of k, so that all of them count alike."""
    if len(values) <= k:
        return figure(values, votes)
    return _mean([figure((2 * values)[at : at + k], (2 * votes)[at : at + k]) for at in range(len(values))])


def format_summary(summary: dict[str, SourceSummary]) -> str:
    """A plain table, with ± one standard error."""

    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:.3f}"
        return f"{estimate.mean:.3f}{error}"

    rows = [["data source", "metric", "prompts", "k", "avg@k", "pass@k", "maj@k"]]
    for source, found in summary.items():
        figures = map(cell, (found.avg_at_k, found.pass_at_k, found.maj_at_k))
        rows.append([source, found.variable, str(found.prompts), str(found.k), *figures])
    return as_table(rows)


def _question(answer: Answer) -> Hashable:
    return answer.prompt_index if answer.question is None else answer.question


def _by_source(answers: Iterable[Answer], identity: Callable[[Answer], Hashable]) -> dict[str, list[list[Answer]]]:
    sources: dict[str, dict[Hashable, list[Answer]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        sources[answer.data_source][identity(answer)].append(answer)
    return {source: list(groups.values()) for source, groups in sorted(sources.items())}


def _variables(groups: list[list[Answer]]) -> list[str]:
    """What can be averaged, the headline variable first."""
    names = {name for group in groups for answer in group for name, value in answer.extras.items() if is_finite(value)}
    return [*names & {"acc"}, "reward", *sorted(names - {"acc", "reward", "pred"})]


def _has_votes(groups: list[list[Answer]]) -> bool:
    return any(answer.extras.get("pred") is not None for group in groups for answer in group)


def _column(group: list[Answer], variable: str) -> tuple[list[float], list[object]]:
    """A variable's values over a prompt's answers, and the vote of each."""
    values, votes = [], []
    for answer in group:
        value: Any = answer.score if variable == "reward" else answer.extras.get(variable)
        # An answer that could not be scored is not right: leaving it out would flatter the accuracy.
        if is_finite(value) or variable == "acc":
            values.append(float(value) if is_finite(value) else 0.0)
            pred = answer.extras.get("pred")
            votes.append(object() if pred is None else str(pred))  # no prediction agrees with nobody
    return values, votes


def _statistics(values: list[float], votes: list[object], n: int, voting: bool) -> dict[str, float]:
    """best, worst and maj describe k answers drawn with replacement: each is a weighting of the values."""
    if not values:
        return {}
    found = {f"mean@{n}": _mean(values)}
    if n == 1:
        return found
    found[f"std@{n}"] = _moments(values, [1 / len(values)] * len(values))[1]
    ascending, tally = sorted(values), Counter(votes)
    for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        top = _chances_to_be_largest(len(values), k)
        draws = {"best": (ascending, top), "worst": (ascending[::-1], top)}
        if voting:
            chances = _chances_to_win(tuple(sorted(tally.values())), k)
            draws["maj"] = (values, [chances[tally[vote]] for vote in votes])
        for name, weighted in draws.items():
            found[f"{name}@{k}/mean"], found[f"{name}@{k}/std"] = _moments(*weighted)
    return found


@lru_cache(maxsize=256)
def _chances_to_be_largest(n: int, k: int) -> list[float]:
    return [((rank + 1) / n) ** k - (rank / n) ** k for rank in range(n)]


@lru_cache(maxsize=4096)
def _chances_to_win(sizes: tuple[int, ...], k: int) -> dict[int, float]:
    """By the size of its camp, an answer's chance to stand for the winner of k random votes. Ties are shared."""
    camps = np.array(sizes)
    votes = np.random.default_rng(42).multinomial(k, camps / camps.sum(), _RESAMPLES)
    leaders = votes == votes.max(axis=1, keepdims=True)
    wins = (leaders / leaders.sum(axis=1, keepdims=True)).mean(axis=0)
    return {size: float(wins[camps == size].mean()) / size for size in sizes}


def _majority(values: list[float], votes: list[object]) -> float:
    tally = Counter(votes)
    most = max(tally.values())
    return _mean([value for value, vote in zip(values, votes, strict=True) if tally[vote] == most])


def _mean(values: Sequence[float]) -> float:
    """Summed exactly, so the order in which answers arrive cannot show."""
    return math.fsum(values) / len(values) if values else math.nan


def _moments(values: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    if min(values) == max(values):
        return values[0], 0.0
    pairs = list(zip(values, weights, strict=True))
    mean = math.fsum(value * weight for value, weight in pairs)
    return mean, math.sqrt(math.fsum((value - mean) * (value - mean) * weight for value, weight in pairs))


def _estimate(values: list[float]) -> Estimate:
    n = len(values)
    return Estimate(_mean(values), _moments(values, [1 / n] * n)[1] / math.sqrt(n - 1) if n > 1 else None)
