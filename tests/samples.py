"""Episodes as the learner gets them, for tests and benchmarks."""

from dataclasses import replace

import numpy as np

from verl_ext.algorithms.sample import Sample
from verl_ext.core.episode import Episode, Reward, Segment
from verl_ext.core.task import Task
from verl_ext.kernels.prefix_tree import TokenSequence
from verl_ext.rollout.groups import summarise


def segment(*turns, log_probs=None):
    """Turns alternate: observed, sampled, observed, ..."""
    made = Segment()
    for index, tokens in enumerate([list(map(int, turn)) for turn in turns]):
        made.add_sampled(tokens, [-1.0] * len(tokens), 0) if index % 2 else made.add_observed(tokens)
    made.log_probs = made.log_probs if log_probs is None else list(log_probs)
    return made


def sample(key, draw, score, *segments, truncated=False):
    episode = Episode(list(segments), "length" if truncated else "stop", Reward(score))
    [summary] = summarise(Task(draw, draw, [0], "", "", None), {str(key): episode}, False, False).episodes
    return Sample(replace(summary, sibling=key), episode.columns())


def sequence(prompt, answer):
    tokens = np.append(prompt, answer)
    return TokenSequence.of(tokens, np.arange(len(tokens)) >= len(prompt))


def update(learner, samples, step=1, kl_coefficient=0.1):
    return learner.update(step, [own.summary for own in samples], samples, kl_coefficient)
