"""The arguments with which TRL's `GRPOTrainer` calls a reward function."""

from collections.abc import Sequence
from itertools import dropwhile
from types import SimpleNamespace
from typing import Any, Protocol

from verl_ext.core.task import Task

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids")
"""A function that names one of these is taken to be written for TRL."""


class Answer(Protocol):
    """The fields of a reward request that TRL's arguments are made from."""

    @property
    def response(self) -> str: ...

    @property
    def response_ids(self) -> list[int]: ...

    @property
    def conversation(self) -> list[dict[str, Any]] | None: ...


def trl_arguments(task: Task, answers: Sequence[Answer], step: int) -> dict[str, Any]:
    """Return the keyword arguments for the answers to one prompt.

    Each column of the row comes as a list. Prompts and completions are text if the row's prompt is, and otherwise
    lists of messages.
    """
    is_text = task.plain_prompt is not None and not task.is_played
    derived = {"data_source": task.data_source, "ground_truth": task.ground_truth}
    columns = derived | task.row | {name: value for name, value in derived.items() if task.row.get(name) is None}
    return {str(name): [value] * len(answers) for name, value in columns.items() if name != "prompt"} | {
        "prompts": [task.plain_prompt if is_text else task.messages] * len(answers),
        "completions": [answer.response if is_text else _completion(task, answer) for answer in answers],
        "completion_ids": [answer.response_ids for answer in answers],
        "trainer_state": SimpleNamespace(global_step=step),
    }


def _completion(task: Task, answer: Answer) -> list[dict[str, Any]]:
    """Return the messages from the model's first turn on. An agent may have replaced the prompt with its own."""
    conversation, roles = answer.conversation or [], [message["role"] for message in task.messages]
    if [message["role"] for message in conversation[: len(roles)]] == roles:
        conversation = conversation[len(roles) :]
    completion = list(dropwhile(lambda message: message["role"] != "assistant", conversation))
    return completion or [{"role": "assistant", "content": answer.response}]
