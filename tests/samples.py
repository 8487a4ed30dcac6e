"""Episodes as the learner gets them, for tests and benchmarks."""

from dataclasses import replace

import numpy as np

from verl_ext.algorithms.sample import Sample
from verl_ext.core.columns import SAMPLING_MASK, Ragged
from verl_ext.core.episode import Episode, Reward, Segment
from verl_ext.core.task import Task
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.rollout.groups import summarise


def segment(*turns, log_probs=None, **columns):
    """Turns alternate: observed, sampled, observed, ... The columns have a row for each sampled token of them all."""
    made = Segment()
    for index, tokens in enumerate([list(map(int, turn)) for turn in turns]):
        made.add_sampled(tokens, [-1.0] * len(tokens), 0) if index % 2 else made.add_observed(tokens)
    if log_probs is not None:
        columns["rollout_log_probs"] = np.array(list(log_probs), np.float32)
    made.columns |= columns
    return made


def sample(key, draw, score, *segments, truncated=False):
    episode = Episode(list(segments), "length" if truncated else "stop", Reward(score))
    [summary] = summarise(Task(draw, draw, [0], "", "", None), {str(key): episode}, False, False).episodes
    return Sample(replace(summary, sibling=key), episode.columns())


def masked_samples(widest=9):
    """Three groups with random sampling masks. Siblings share a long prompt, and some episodes have two segments."""
    rng, samples = np.random.default_rng(0), []

    def masked_segment(prompt, *lengths):
        turns = [rng.integers(4, 8, length) for length in lengths]
        rows = [np.union1d(rng.integers(0, 48, rng.integers(widest)), token) for token in np.concatenate(turns[::2])]
        return segment(prompt, *turns, **{SAMPLING_MASK: Ragged.of(rows)})

    for draw in range(3):
        prompt = rng.integers(4, 44, 19 + 14 * draw)
        episodes = [masked_segment(prompt, 1)], [masked_segment(prompt, 7, 5, 4)]
        episodes += ([masked_segment(prompt, 20), masked_segment([5, 6], 3)],)
        samples += [sample(f"{draw}/{n}", draw, n % 2, *segments) for n, segments in enumerate(episodes)]
    return samples


def sequence(prompt, answer):
    tokens = np.append(prompt, answer)
    return TokenSequence.of(tokens, np.arange(len(tokens)) >= len(prompt))


def update(learner, samples, step=1, kl_coefficient=0.1):
    return learner.update(step, [one.summary for one in samples], samples, kl_coefficient)
