"""The environment and the reward of `experiment=tool_use`."""

import re


class Directory:
    """An environment. `reset` gets the row's columns, and every other public method is a tool."""

    def reset(self, extra_info: dict[str, str]) -> None:
        self._codes = {extra_info["user"]: extra_info["code"]}

    def lookup(self, user: str) -> str:
        """Find a user's code.

        Args:
            user: The user's first name.
        """
        return self._codes.get(user, "unknown user")


def compute_score(solution_str: str, ground_truth: str, finish_reason: str) -> bool:
    """Return whether the last turn was not cut off, and its only number is the code."""
    return finish_reason == "stop" and re.findall(r"\d+", solution_str) == [ground_truth]
