"""One request of an agent and the model's reply to it, as messages and as tokens."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from verl_ext.core.episode import Turn
from verl_ext.data.cells import parse_serialised, without_nulls
from verl_ext.data.chat_template import Message
from verl_ext.data.routing import tool_name
from verl_ext.environments.calls import Call
from verl_ext.environments.hosting.chat import Reply, ReplyRules, ToolCall


class ReplyPart(NamedTuple):
    """A stretch of a reply: text that was written for the model, if any, and the turn in which it went on."""

    opening: str
    turn: Turn


@dataclass(eq=False)
class Exchange:
    """One turn as messages: those that the model was asked, and its reply."""

    parts: list[ReplyPart]
    """The reply. It has one part, or two if its rules made the model stop after its thinking."""
    parent: "Exchange | None"
    prompt_messages: list[Message]
    tools: list[Any]
    observed_text: str
    """What the model read between its parent's reply and `turn`'s answer, or all before that answer."""
    number: int | None
    """Its index among the turns that were requested in order, or None if it came through the HTTP endpoint."""
    rules: ReplyRules = field(default_factory=ReplyRules)
    content_with_thinking: str | None = None
    """The content of the reply's message as a reward sees it, if thinking was taken out of that for the agent."""
    has_task_prompt: bool = False
    """True if the model read the task's prompt and nothing else."""
    text: str = ""
    """The last part, decoded, with any thinking and calls. A reward gets this."""
    text_without_thinking: str = ""
    content: str = ""
    """The reply as OpenAI's API gives it: without thinking, calls, a prefill, or a requested stop string."""
    reasoning: str = ""
    messages: list[Message] = field(default_factory=list)
    """The conversation up to and including the reply."""
    digests: list[str] = field(default_factory=list)
    """One digest for each of `messages`, by which a later request is recognised as their continuation."""
    calls: list[tuple[str, Call]] = field(default_factory=list)
    """The reply's tool calls, each with its id."""
    has_calls_only_in_thinking: bool = False
    """True if the only calls were inside the model's thinking, and so were not run."""
    json_problem: str | None = None
    """Why the reply is not the JSON that its rules demand."""
    request: str = ""
    """The whole request as text, which is equal for identical requests."""
    repeat: int = 0
    """The number of identical requests that came before it."""
    replies_before: int = 0
    """The number of turns that had been answered when it was requested. Concurrent requests share it."""
    is_delivered: bool = True
    """True if the agent received the reply. A client of the endpoint may give up waiting."""

    @property
    def turn(self) -> Turn:
        """The turn with which the reply ends, and which a later request continues."""
        return self.parts[-1].turn

    @property
    def reply(self) -> Reply:
        calls = [ToolCall(call_id, call.name, call.arguments) for call_id, call in self.calls if not call.mistake]
        return Reply(self.text_without_thinking, calls, self.turn.finish_reason, self.reasoning)

    @property
    def is_cut_short(self) -> bool:
        """Whether a limit on tokens ended the reply before it had a whole call."""
        return self.turn.finish_reason == "length" and not self.reply.tool_calls

    @property
    def is_faulty(self) -> bool:
        """Whether the reply is cut short, lacks the format asked for, or has a broken or unknown call."""
        offered = set(map(tool_name, self.tools))
        has_bad_call = any(call.mistake or call.name not in offered for _, call in self.calls)
        return self.is_cut_short or bool(self.json_problem) or has_bad_call

    @property
    def has_prefill(self) -> bool:
        """Whether the request ends with an assistant's message, which the model then continues."""
        return bool(self.new_messages) and self.new_messages[-1]["role"] == "assistant"

    @property
    def prompt_tokens(self) -> int:
        return len(self.parts[0].turn.context()[0])

    @property
    def sampled_tokens(self) -> int:
        return sum(len(part.turn.answer.tokens) for part in self.parts)

    @property
    def chain(self) -> "list[Exchange]":
        """The exchanges of its context, from the first to this one."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain[::-1]

    @property
    def new_messages(self) -> list[Message]:
        """The messages that the request added after its parent's reply."""
        return self.prompt_messages[len(self.parent.messages) if self.parent else 0 :]


def message_digest(message: Message) -> str:
    """Return, as JSON, the parts that must be equal for a message to count as unchanged.

    Whole messages cannot be compared, because clients add fields to a reply, drop its thinking and trim its text before
    they send it back.
    """
    functions = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    calls = [
        [function.get("name"), without_nulls(_parsed(function.get("arguments")))]
        for function in functions
        if isinstance(function, dict)
    ]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True, default=str)


def _parsed(arguments: Any) -> Any:
    """Read arguments that are text as those of an incoming message are read."""
    return parse_serialised(arguments or {}) if isinstance(arguments, str) else arguments
