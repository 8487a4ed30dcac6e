"""A step's groups, and the tally of every draw that was examined to find them."""

import hashlib
import math
from collections import Counter, defaultdict
from numbers import Real

from verl_ext.algorithms.group_filter import Verdict
from verl_ext.config.plan import Plan
from verl_ext.core.records import Group, Tag


class Batch:
    """Groups arrive in draw order, so every sum and digest here is reproducible."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.groups: list[Group] = []
        self.dumped: list[Group] = []
        """The first groups examined, kept or not, for `rollouts/<step>.jsonl`."""
        self.counts: Counter[str] = Counter()
        self.first_failure: str | None = None
        self.first_timeout: int | None = None
        self._sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._digests = {stage: hashlib.sha256() for stage in ("prompts", "tokens", "rewards")}

    @property
    def tags(self) -> list[Tag]:
        return [tag for group in self.groups for tag in group.tags]

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for group in self.groups + self.dumped for key in group.keys))

    @property
    def digests(self) -> dict[str, str]:
        return {stage: digest.hexdigest()[:32] for stage, digest in self._digests.items()}

    def add(self, group: Group, verdict: Verdict) -> bool:
        """Count an examined group, and return whether its keys are still needed."""
        self.counts.update({"prompts_examined": 1, verdict: 1, "tokens": group.tokens, "answers": len(group.tags)})
        self._digests["prompts"].update(repr((group.draw, group.row, group.prompt_checksum)).encode())
        self._digests["tokens"].update(repr([tag.token_checksum for tag in group.tags]).encode())
        self._digests["rewards"].update(repr([verdict.value, *(tag.score for tag in group.tags)]).encode())
        for tag in group.tags:
            self._observe(group, tag)
        limit = self._plan.config.trainer.dump_prompts
        dumped = limit < 0 or len(self.dumped) < limit
        if dumped:
            self.dumped.append(group)
        if verdict is Verdict.KEPT:
            self.groups.append(group)
        return dumped or verdict is Verdict.KEPT

    def describe(self) -> str:
        counts = self.counts
        others = {"equal but in between": Verdict.FLAT, "not scored": Verdict.FAILED, "too long": Verdict.DROPPED}
        return (
            f"{len(self.groups)} of {self._plan.config.data.train_batch_size} groups kept from "
            f"{counts['prompts_examined']} prompts: {counts[Verdict.ALL_WRONG]} all wrong, "
            f"{counts[Verdict.ALL_RIGHT]} all right"
        ) + "".join(f", {counts[verdict]} {label}" for label, verdict in others.items() if counts[verdict])

    def metrics(self, step: int) -> dict[str, float]:
        data, counts, tags = self._plan.config.data, self.counts, self.tags
        names = ["prompts_examined", *(verdict.value for verdict in Verdict), "skips", "tokens_wasted", "draws_redone"]
        metrics: dict[str, float] = {f"sampling/{name}": counts[name] for name in names}
        metrics |= {name: total / count for name, (total, count) in self._sums.items()}
        metrics |= {
            "sampling/tokens_generated": counts["tokens"] + counts["tokens_wasted"],
            "reward/failures": counts["failures"],
            "reward/timeouts": counts["timeouts"],
            "train/num_gen_batches": math.ceil(
                counts["prompts_examined"] / (data.gen_batch_size or data.train_batch_size)
            ),
            "response_length/clip_ratio": sum(tag.truncated for tag in tags) / len(tags),
            "prompt_length/clip_ratio": sum(tag.prompt_length >= data.max_prompt_length for tag in tags) / len(tags),
            "perf/total_num_tokens": sum(tag.prompt_length + tag.response_length for tag in tags),
        }
        columns: dict[str, list[float]] = {
            "critic/score": [tag.score for tag in tags],
            "response_length": [tag.response_length for tag in tags],
            "prompt_length": [tag.prompt_length for tag in tags],
            "training/off_policy/trajectory_staleness": [step - 1 - tag.versions[0] for tag in tags],
            "training/off_policy/trajectory_spans": [tag.versions[1] - tag.versions[0] + 1 for tag in tags],
        }
        for name, values in columns.items():
            metrics |= {
                f"{name}/mean": sum(values) / len(values),
                f"{name}/max": max(values),
                f"{name}/min": min(values),
            }
        return metrics

    def _observe(self, group: Group, tag: Tag) -> None:
        self.counts.update(failures=bool(tag.error), timeouts=tag.timeouts)
        figures = {"sampling/truncated_share": float(tag.truncated)}
        if tag.error:
            self.first_failure = self.first_failure or tag.error
            if tag.timed_out and self.first_timeout is None:
                self.first_timeout = group.draw
        else:
            figures["sampling/score_mean"] = tag.score
            figures |= {
                f"reward/{name}/mean": float(value) for name, value in tag.extras.items() if isinstance(value, Real)
            }
        for name, value in figures.items():
            self._sums[name][0] += value
            self._sums[name][1] += 1
