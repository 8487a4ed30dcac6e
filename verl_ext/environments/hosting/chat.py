"""What an episode function is given."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class AgentTask:
    """The row that an episode is about.

    >>> AgentTask(row={"secret": 42}, ground_truth="42", seed=7).row["secret"]
    42
    """

    row: dict[str, Any]
    ground_truth: Any
    seed: int
    """For setting the problem up, below 2**32. Its siblings have the same, so that their rewards can be compared."""
    messages: list[Message] = field(default_factory=list)
    """The prompt."""
    episode_seed: int = 0
    """This episode's own, below 2**32."""


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote.

    >>> ToolCall(id="call00000", name="lookup", arguments={"user": "Tom"}).arguments["user"]
    'Tom'
    """

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply:
    """One turn of the model. Past a limit of the episode, it is empty and ends by `length`.

    >>> Reply(text="42", finish_reason="stop").tool_calls
    []
    """

    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "length"


@dataclass(frozen=True)
class Question:
    messages: list[Message]
    tools: list[Any] | None = None
    """None for the task's."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Answer:
    reply: Reply = field(default_factory=Reply)
    messages: list[Message] | None = None
    """The conversation with the reply, if there is one."""


class Chat:
    """A conversation with the policy, which begins with the task's prompt.

    reply = await chat.generate()
    chat.add("user", "Too high.")
    """

    def __init__(
        self, messages: list[Message], ask: Callable[[Question], Awaitable[Answer | str]], base_url: str, api_key: str
    ) -> None:
        self.messages = messages
        """It may be edited. Changing what the model has already seen starts a new segment."""
        self.base_url, self.api_key = base_url, api_key
        """For any OpenAI client."""
        self._ask, self._turn = ask, asyncio.Lock()

    def add(self, role: str, content: str, **fields: Any) -> None:
        """The model sees it, and is not trained on it."""
        if not isinstance(content, str):
            raise TypeError(f"A message's content is text, not {type(content).__name__}.")
        self.messages.append({"role": role, "content": content, **fields})

    async def generate(
        self, max_tokens: int | None = None, stop: str | Sequence[str] = (), tools: list[Any] | None = None
    ) -> Reply:
        """Sample the assistant's next turn, and add it to `messages`. `tools` are schemas for the chat template."""
        async with self._turn:
            stops = (stop,) if isinstance(stop, str) else tuple(stop)
            answer = await self._ask(Question(list(self.messages), tools, max_tokens, stops))
            if isinstance(answer, str):
                raise ValueError(answer)
            self.messages[:] = answer.messages or self.messages
            return answer.reply
