"""The `task` and `chat` objects that a user's episode function is called with."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import PIL.Image

from verl_ext.core.content import chat_block, is_image, read_image
from verl_ext.core.images import BadImage, Images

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
    """A seed below 2**32 for setting the problem up. Siblings share it, so that their rewards can be compared."""
    messages: list[Message] = field(default_factory=list)
    """The prompt. A message with images has a list of blocks, as OpenAI's Chat Completions API takes them."""
    episode_seed: int = 0
    """A seed below 2**32 that differs between siblings."""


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
    """One turn of the model. Past a limit of the episode, it is empty and its `finish_reason` is `length`.

    >>> Reply(text="42", finish_reason="stop").tool_calls
    []
    """

    text: str = ""
    """What the model wrote, without its thinking."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "length"
    reasoning_content: str = ""
    """Its thinking, without the tags."""


@dataclass(frozen=True)
class ReplyRules:
    """What a request demands of the reply: OpenAI's `tool_choice`, `parallel_tool_calls` and `response_format`."""

    must_call: tuple[str, ...] = ()
    """The reply must call one of these tools, if there are any."""
    may_call: tuple[str, ...] | None = None
    """Calls of other tools are dropped. None allows any name."""
    max_calls: int | None = None
    json_schema: dict[str, Any] | None = None
    """A reply without a call must be JSON that fits this schema."""


@dataclass(frozen=True)
class TurnRequest:
    """A request to sample the assistant's next turn after `messages`."""

    messages: list[Message]
    tools: list[Any] | None = None
    """The tool schemas to show the model. None stands for those of the task."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    rules: ReplyRules = ReplyRules()
    images: Images = field(default_factory=dict)
    """The checked images that marks in `messages` stand for, besides those that the conversation already has."""


@dataclass(frozen=True)
class TurnResult:
    """What the rollout worker sends back for a turn that `chat.generate` asked for."""

    reply: Reply = field(default_factory=Reply)
    messages: list[Message] | None = None
    """The conversation with the reply appended, or None if a limit left no room for one."""


class Chat:
    """A conversation with the policy, which begins with the task's prompt.

    reply = await chat.generate()
    chat.add("user", "Too high.")
    """

    def __init__(
        self,
        messages: list[Message],
        ask: Callable[[TurnRequest], Awaitable[TurnResult | str]],
        base_url: str,
        api_key: str,
    ) -> None:
        self.messages = messages
        """The conversation, which may be edited. Changing what the model has already seen starts a new segment."""
        self.base_url, self.api_key = base_url, api_key
        """With these, any OpenAI client can call the policy."""
        self.answer: str | None = None
        """If it is set, the reward scores this text in place of the model's last turn."""
        self._ask = ask
        self._lock = asyncio.Lock()
        """Makes concurrent calls of `generate` wait for each other, since each one extends `messages`."""

    def add(self, role: str, content: str | PIL.Image.Image | list[Any], **fields: Any) -> None:
        """Append a message: text, an image, or a list of both. The model sees it, and is not trained on it."""
        if not isinstance(content, str | PIL.Image.Image | list):
            raise TypeError(f"A message's content is text, an image or a list, not {type(content).__name__}.")
        self.messages.append(as_sent({"role": role, "content": content, **fields}))

    async def generate(
        self, max_tokens: int | None = None, stop: str | Sequence[str] = (), tools: list[Any] | None = None
    ) -> Reply:
        """Sample the assistant's next turn, and add it to `messages`. `tools` are schemas for the chat template."""
        async with self._lock:
            stops = (stop,) if isinstance(stop, str) else tuple(stop)
            answer = await self._ask(TurnRequest(list(map(as_sent, self.messages)), tools, max_tokens, stops))
            if isinstance(answer, str):  # the rollout worker's reason for refusing the request
                raise ValueError(answer)
            self.messages[:] = answer.messages or self.messages
            return answer.reply


def as_sent(message: Any) -> Any:
    """Return a message with its images as data URLs, so that no pixels travel and any OpenAI client can send it."""
    content = message.get("content") if isinstance(message, dict) else None
    blocks = [content] if isinstance(content, PIL.Image.Image) else content
    if not (isinstance(blocks, list) and any(map(is_image, blocks))):
        return message

    def sent(block: Any) -> Any:
        match block:
            case str():
                return chat_block(block)
            case {"image_url": {"url": str()}}:
                return block
        return chat_block(read_image(block)) if is_image(block) else block

    try:
        return message | {"content": list(map(sent, blocks))}
    except BadImage as error:
        raise ValueError(f"An image in a message cannot be used: {error}") from None
