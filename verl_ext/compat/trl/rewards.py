"""The arguments with which TRL's `GRPOTrainer` calls a reward function."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import Any, Protocol

from verl_ext.compat.trl.state import TrainerState, logging_functions
from verl_ext.core.content import in_blocks, trl_block, without_marks
from verl_ext.core.images import Images
from verl_ext.core.task import Task

TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_metric", "log_extra")
"""A function that names one of these is taken to be written for TRL."""


class Completion(Protocol):
    """One sampled completion: the fields of a `RewardRequest` that TRL's arguments are made from."""

    @property
    def response(self) -> str: ...

    @property
    def response_ids(self) -> list[int]: ...

    @property
    def conversation(self) -> list[dict[str, Any]] | None: ...

    @property
    def images(self) -> Images: ...

    @property
    def tool_lists(self) -> dict[str, list[Any]]: ...

    @property
    def logged(self) -> dict[str, Any]: ...


def trl_arguments(task: Task, completions: Sequence[Completion], state: TrainerState) -> dict[str, Any]:
    """Return the keyword arguments for the completions of one prompt, except `environments`.

    As in TRL, prompts and completions are text if the row's prompt is text, and otherwise lists of messages. If an
    agent runs the task (`task.uses_agent`), a completion may have several turns, so they are always messages. Images
    are still `Image` objects here.
    """
    as_text = task.plain_prompt is not None and not task.uses_agent
    # Every column of the row is an argument. These two are supplied even if the row lacks them or has None there.
    columns = {"data_source": task.data_source, "ground_truth": task.ground_truth}
    for name, value in task.row.items():
        if value is not None or name not in columns:
            columns[name] = value
    count = len(completions)
    prompt: Any = in_blocks(task.messages, task.images, trl_block, for_text_too=bool(task.images))  # as TRL does
    if as_text:
        prompt = without_marks(task.plain_prompt or "", task.images, "<image>")
    return {str(name): [value] * count for name, value in columns.items() if name != "prompt"} | {
        "prompts": [prompt] * count,
        "completions": [
            completion.response if as_text else _as_messages(task, completion) for completion in completions
        ],
        "completion_ids": [completion.response_ids for completion in completions],
        "trainer_state": state,
        **logging_functions([completion.logged for completion in completions]),
    }


def _as_messages(task: Task, completion: Completion) -> list[dict[str, Any]]:
    """Return the messages from the model's first turn on, without the prompt."""
    conversation = completion.conversation or []
    # Cut the prompt off by its length, since it may hold assistant turns of its own, such as few-shot examples.
    # It is recognised by its roles alone, because an agent may have edited its text.
    prompt_roles = [message["role"] for message in task.messages]
    if [message["role"] for message in conversation[: len(prompt_roles)]] == prompt_roles:
        conversation = conversation[len(prompt_roles) :]
    # An agent may also have added to the prompt, or replaced it. So drop whatever still precedes an assistant turn.
    turns = dropwhile(lambda message: message["role"] != "assistant", conversation)
    messages = in_blocks(turns, completion.images, trl_block)
    for number, message in enumerate(messages):
        if (call_id := message.get("tool_call_id")) in completion.tool_lists:
            messages[number] = message | {"content": completion.tool_lists[call_id]}
    return messages or [{"role": "assistant", "content": completion.response}]
