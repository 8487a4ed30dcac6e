"""The metrics of what the agent did in a step's episodes, whether or not the filter kept them."""

from collections import Counter

from verl_ext.core.summaries import Summary

CALL_FAILURES = "malformed", "cut_off", "in_thinking", "unknown_tool", "wrong_arguments", "surplus", "tool_error"
ENDS = "stop", "length", "max_turns", "failed"


class AgentMetrics:
    """Adds up tool calls, their failures and the ways in which episodes ended."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._ends: Counter[str] = Counter()
        self._seconds: list[float] = []

    def add(self, episode: Summary) -> None:
        if activity := episode.activity:
            self._totals.update(activity.failures, calls=activity.calls, retries=activity.retries)
            self._ends[episode.end] += 1
            self._seconds.append(activity.seconds)

    def metrics(self) -> dict[str, float]:
        if not (count := self._ends.total()):
            return {}
        return {
            "agent/calls/mean": self._totals["calls"] / count,
            **{f"agent/failures/{kind}": self._totals[kind] for kind in CALL_FAILURES},
            **{f"agent/ends/{end}": self._ends[end] / count for end in ENDS},
            "perf/agent_retries": self._totals["retries"],
            "perf/tool_seconds/mean": sum(self._seconds) / count,
            "perf/tool_seconds/max": max(self._seconds),
        }
