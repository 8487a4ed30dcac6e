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
from verl_ext.core.votes import vote_key
from verl_ext.tracking.history import is_finite

_RESAMPLES = 2000
Vote = str | None
"""What equal predictions share. None for an answer that casts no vote."""


@dataclass(frozen=True)
class Answer:
    prompt_index: int
    data_source: str
    score: float
    extras: dict[str, Any] = field(default_factory=dict)
    question: str | None = None
    """The same for rows that are copies of each other."""
    failed: bool = False
    """Whether the episode or its scoring failed, so that it counts as wrong."""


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
    failed_share: float = 0.0
    """Of the answers. They are among the wrong ones in each figure."""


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
        metrics |= own | {f"val-aux/{source}/failed_share": _failed_share(rows[source])}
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
        means = _estimate([_mean(values) for values, _ in columns])
        majority = means if k == 1 else None
        if _has_votes(groups):
            majority = _estimate([_moments(*_vote(*column, k, with_replacement=False))[0] for column in columns])
        summary[source] = SourceSummary(
            variable=variable,
            prompts=len(groups),
            k=k,
            avg_at_k=means,
            pass_at_k=_estimate([_best_of(values, k) for values, _ in columns]),
            maj_at_k=majority,
            failed_share=_failed_share(groups),
        )
    return summary


def _failed_share(groups: list[list[Answer]]) -> float:
    return _mean([answer.failed for group in groups for answer in group])


def _best_of(values: list[float], k: int) -> float:
    """The best of k answers. With more, it is averaged over every choice of k, so that their order cannot show."""
    k = min(k, len(values))
    choices = math.comb(len(values), k)
    return math.fsum(value * (math.comb(rank, k - 1) / choices) for rank, value in enumerate(sorted(values)))


def format_summary(summary: dict[str, SourceSummary]) -> str:
    """A plain table, with ± one standard error."""

    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:.3f}"
        return f"{estimate.mean:.3f}{error}"

    has_failures = any(found.failed_share for found in summary.values())
    rows = [["data source", "metric", "prompts", "k", "avg@k", "pass@k", "maj@k", *["failed"] * has_failures]]
    for source, found in summary.items():
        figures = map(cell, (found.avg_at_k, found.pass_at_k, found.maj_at_k))
        failed = [f"{found.failed_share:.1%}"] * has_failures
        rows.append([source, found.variable, str(found.prompts), str(found.k), *figures, *failed])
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
    return any("pred" in answer.extras for group in groups for answer in group)


def _column(group: list[Answer], variable: str) -> tuple[list[float], list[Vote]]:
    """A variable's values over a prompt's answers, and the vote of each."""
    values, votes = [], []
    for answer in group:
        value: Any = answer.score if variable == "reward" else answer.extras.get(variable)
        # An answer that could not be scored is not right: leaving it out would flatter the accuracy.
        if is_finite(value) or variable == "acc":
            values.append(float(value) if is_finite(value) else 0.0)
            vote = vote_key(answer.extras.get("pred"))
            votes.append(vote and (vote_key(answer.extras.get("pred_key")) or vote))
    return values, votes


def _statistics(values: list[float], votes: list[Vote], n: int, voting: bool) -> dict[str, float]:
    """best, worst and maj describe k answers drawn with replacement: each is a weighting of the values."""
    if not values:
        return {}
    found = {f"mean@{n}": _mean(values)}
    if n == 1:
        return found
    found[f"std@{n}"] = _moments(values, [1 / len(values)] * len(values))[1]
    ascending = sorted(values)
    for k in [*(2**power for power in range(1, (n - 1).bit_length())), n]:
        top = _chances_to_be_largest(len(values), k)
        draws = {"best": (ascending, top), "worst": (ascending[::-1], top)}
        if voting:
            draws["maj"] = _vote(values, votes, k, with_replacement=True)
        for name, weighted in draws.items():
            found[f"{name}@{k}/mean"], found[f"{name}@{k}/std"] = _moments(*weighted)
    return found


@lru_cache(maxsize=256)
def _chances_to_be_largest(n: int, k: int) -> list[float]:
    return [((rank + 1) / n) ** k - (rank / n) ** k for rank in range(n)]


def _vote(values: list[float], votes: list[Vote], k: int, with_replacement: bool) -> tuple[list[float], list[float]]:
    """The values that a vote among k of the answers may end in, and the chance of each."""
    tally = Counter(vote for vote in votes if vote is not None)
    chances, undecided = _chances_to_win(tuple(sorted(tally.values())), votes.count(None), k, with_replacement)
    outcomes = [(value, chances[tally[vote]]) for value, vote in zip(values, votes, strict=True) if vote is not None]
    outcomes.append((min(0.0, *values), undecided))  # where wrong answers get -1, silence must not beat them
    return [value for value, chance in outcomes if chance], [chance for _, chance in outcomes if chance]


@lru_cache(maxsize=4096)
def _chances_to_win(
    sizes: tuple[int, ...], abstentions: int, k: int, with_replacement: bool
) -> tuple[dict[int, float], float]:
    """An answer's chance to stand for the winner of k drawn, by how many agree with it; and the chance of no vote.

    Ties are shared.
    """
    if not sizes:
        return {}, 1.0
    counts, random, total = np.array([*sizes, abstentions]), np.random.default_rng(42), sum(sizes) + abstentions
    if with_replacement:
        drawn, undecided = random.multinomial(k, counts / total, _RESAMPLES), (abstentions / total) ** k
    elif k == 1:
        return dict.fromkeys(sizes, 1 / total), abstentions / total
    elif k < total:
        drawn = random.multivariate_hypergeometric(counts, k, _RESAMPLES)
        undecided = math.comb(abstentions, k) / math.comb(total, k)
    else:
        drawn, undecided = counts[None], 0.0
    votes = drawn[drawn[:, :-1].any(axis=1), :-1]
    if not len(votes):
        return dict.fromkeys(sizes, (1 - undecided) / sum(sizes)), undecided
    leaders = votes == votes.max(axis=1, keepdims=True)
    wins = (leaders / leaders.sum(axis=1, keepdims=True)).mean(axis=0) * (1 - undecided)
    return {size: float(wins[counts[:-1] == size].mean()) / size for size in sizes}, undecided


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
