"""A step's kept groups, and the statistics of all the draws that were examined to find them."""

import bisect
import hashlib
import math
from collections import Counter, defaultdict
from dataclasses import replace
from numbers import Real

from verl_ext.algorithms.group_filter import Verdict, uniform_outcome
from verl_ext.buffer.agent_metrics import AgentMetrics
from verl_ext.config.settings import BufferSettings
from verl_ext.core.progress import OpenDraw
from verl_ext.core.summaries import Group, Summary, keys_of
from verl_ext.data.curriculum import DropCounts
from verl_ext.rewards.failures import FailureScore, describe_nondeterministic_failure


class Batch:
    """Collects one step's groups and their metrics.

    Groups are added in an order that timing cannot change, so every sum and digest is reproducible.
    """

    def __init__(self, settings: BufferSettings) -> None:
        self._settings = settings
        self.groups: list[Group] = []
        self.dumped: list[Group] = []
        """The first groups examined, kept or not, for `rollouts/<step>.jsonl`."""
        self.counts: Counter[str] = Counter()
        """The number of groups with each `Verdict`, and other counts by name, such as `prompts_examined`."""
        self.first_failure: str | None = None
        """The error of the first episode that failed and counts as wrong."""
        self.first_left_out: str | None = None
        """The error of the first episode that failed and is left out of training and of the statistics."""
        self.inexact: str | None = None
        """The first event, such as a timeout, that another run with the same settings might not have."""
        self.records: list[str] = []
        """The lines that `trainer.record_episodes` writes, one for each examined group."""
        self.recorded_images: dict[str, bytes] = {}
        """The files of their images, by digest."""
        self.outcomes: list[tuple[int, Verdict]] = []
        """The row number and the verdict of each examined draw."""
        self.drop_counts: DropCounts | None = None
        """The curriculum's state after this batch."""
        self.open_draws: tuple[OpenDraw, ...] = ()
        """The draws that partial rollouts carry into the next step."""
        self.has_run_out_of_draws = False
        self._sources: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._examined: list[tuple[str, Summary]] = []
        """Every episode that is not left out, with its data source."""
        self._agent = AgentMetrics()
        self._digests = {stage: hashlib.sha256() for stage in ("prompts", "tokens", "rewards")}

    @property
    def episodes(self) -> list[Summary]:
        return [episode for group in self.groups for episode in group.included_episodes]

    @property
    def keys(self) -> list[str]:
        return keys_of(self.episodes)

    @property
    def digests(self) -> dict[str, str]:
        """Hashes of the prompts, tokens and rewards, which show at which stage two runs began to differ."""
        return {stage: digest.hexdigest()[:32] for stage, digest in self._digests.items()}

    def add(self, group: Group, verdict: Verdict) -> None:
        """Count an examined group, and keep it for training if the verdict says so."""
        self.counts.update({"prompts_examined": 1, verdict: 1, "tokens": group.tokens, "answers": len(group.episodes)})
        self._digests["prompts"].update(repr((group.draw, group.row_index, group.prompt_checksum)).encode())
        self._digests["tokens"].update(repr([episode.token_checksum for episode in group.episodes]).encode())
        self._digests["rewards"].update(
            repr([verdict.value, *(episode.reward.score for episode in group.episodes)]).encode()
        )
        for episode in group.episodes:
            self._observe(group, episode)
        self.outcomes.append((group.row_index, verdict))
        self._sources[group.data_source].update(prompts_examined=1, groups_kept=int(verdict is Verdict.KEPT))
        if group.record:
            self.records.append(group.record)
            self.recorded_images |= group.recorded_images
        bisect.insort(self.dumped, group, key=lambda dumped: dumped.draw)
        if len(self.dumped) > self._settings.trainer.dumped_groups:
            self.dumped.pop()
        if group.unused_tokens:
            self.counts["tokens_wasted"] += group.unused_tokens
            self.inexact = self.inexact or f"an episode of draw {group.draw} went another way when it was run again"
        if verdict is Verdict.KEPT:
            self.groups.append(replace(group, transcripts=[], thumbnails={}, record=None, recorded_images={}))
            # With the filter off, groups that are all wrong or all right are kept. Count them as such too.
            outcome = uniform_outcome([episode.reward for episode in group.included_episodes])
            if outcome and not self._settings.algorithm.filter_groups.enable:
                self.counts[outcome] += 1

    def skip(self) -> list[str]:
        """Give up the kept groups, and return their keys."""
        keys = self.keys
        self.counts["skips"] += 1
        self.counts[Verdict.KEPT] -= len(self.groups)
        self.groups = []
        return keys

    def score_failed_groups(self) -> None:
        """Score the groups in which every episode failed. With no sibling to go by, they get the step's worst score."""
        unscored = {episode.draw for _, episode in self._examined}
        unscored -= {episode.draw for _, episode in self._examined if not episode.reward.error}
        if not unscored:
            return
        failure_score = FailureScore(episode.reward for _, episode in self._examined)

        def scored(episode: Summary) -> Summary:
            needs_score = episode.draw in unscored and not episode.reward.left_out
            return replace(episode, reward=failure_score.apply_to(episode.reward)) if needs_score else episode

        self._examined = [(source, scored(episode)) for source, episode in self._examined]
        self.groups = [replace(group, episodes=tuple(map(scored, group.episodes))) for group in self.groups]
        self.dumped = [replace(group, episodes=tuple(map(scored, group.episodes))) for group in self.dumped]

    def describe(self) -> str:
        """Say how many groups were kept, and why the others were not."""
        counts = self.counts
        others = {"equal but in between": Verdict.FLAT, "not scored": Verdict.FAILED, "too long": Verdict.DROPPED}
        return (
            f"{len(self.groups)} of {self._settings.data.train_batch_size} groups kept from "
            f"{counts['prompts_examined']} prompts: {counts[Verdict.ALL_WRONG]} all wrong, "
            f"{counts[Verdict.ALL_RIGHT]} all right"
        ) + "".join(f", {counts[verdict]} {label}" for label, verdict in others.items() if counts[verdict])

    def metrics(self, step: int) -> dict[str, float]:
        settings, counts, episodes = self._settings, self.counts, self.episodes
        verdicts = [verdict.value for verdict in Verdict]
        names = ["prompts_examined", *verdicts, "skips", "tokens_wasted", "draws_redone", "left_out"]
        full_prompts = sum(1 for episode in episodes if episode.prompt_length >= settings.data.max_prompt_length)
        metrics: dict[str, float] = {f"sampling/{name}": counts[name] for name in names}
        metrics |= self._means() | self._agent.metrics()
        metrics |= {
            "sampling/tokens_generated": counts["tokens"] + counts["tokens_wasted"],
            "reward/failures": counts["failures"],
            "reward/timeouts": counts["timeouts"],
            "train/num_gen_batches": math.ceil(counts["prompts_examined"] / settings.data.gen_batch_size),
            "response_length/clip_ratio": sum(episode.truncated for episode in episodes) / len(episodes),
            "prompt_length/clip_ratio": full_prompts / len(episodes),
            "perf/total_num_tokens": sum(sum(episode.segment_lengths) for episode in episodes),
        }
        if settings.per_source_metrics:
            for source, source_counts in self._sources.items():
                metrics |= {f"source/{source}/{name}": count for name, count in source_counts.items()}
        if self.drop_counts:
            metrics["sampling/resting_rows"] = self.drop_counts.downweighted_rows
        versions = [episode.versions for episode in episodes]  # the oldest and newest weights that sampled each
        columns: dict[str, list[float]] = {
            "critic/score": [episode.reward.score for episode in episodes],
            "response_length": [episode.response_length for episode in episodes],
            "prompt_length": [episode.prompt_length for episode in episodes],
            "training/num_turns": [episode.turns for episode in episodes],
            "training/off_policy/trajectory_staleness": [step - 1 - oldest for oldest, _ in versions],
            "training/off_policy/trajectory_spans": [newest - oldest + 1 for oldest, newest in versions],
        }
        for name, values in columns.items():
            metrics |= {
                f"{name}/mean": sum(values) / len(values),
                f"{name}/max": max(values),
                f"{name}/min": min(values),
            }
        return metrics

    def _observe(self, group: Group, episode: Summary) -> None:
        reward = episode.reward
        self._agent.add(episode)
        if reward.nondeterministic and not self.inexact:
            self.inexact = f"{describe_nondeterministic_failure(reward)} at draw {group.draw}"
        self.counts.update(timeouts=reward.timeouts)
        if reward.left_out:
            self.counts.update(left_out=1)
            self.first_left_out = self.first_left_out or reward.error
        else:
            self.counts.update(failures=bool(reward.error), failures_at_limit=reward.at_limit)
            self.first_failure = self.first_failure or reward.error
            self._examined.append((group.data_source, episode))

    def _means(self) -> dict[str, float]:
        """Average over all examined episodes. A failed one counts with the score that it was given."""
        columns: defaultdict[str, list[float]] = defaultdict(list)
        for source, episode in self._examined:
            reward = episode.reward
            values_by_name = {"sampling/truncated_share": float(episode.truncated), "sampling/score_mean": reward.score}
            if self._settings.per_source_metrics:
                values_by_name[f"source/{source}/score_mean"] = reward.score
                values_by_name[f"source/{source}/response_length_mean"] = episode.response_length
            values_by_name |= {
                f"reward/{name}/mean": float(value) for name, value in reward.extras.items() if isinstance(value, Real)
            }
            for name, value in values_by_name.items():
                columns[name].append(value)
        return {name: sum(values) / len(values) for name, values in columns.items()}
