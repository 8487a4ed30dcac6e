"""A multi-turn episode as chat messages.

The caller gives the whole conversation with each request. Where that continues an earlier turn, the turn's sampled
tokens are kept as they are, and only the new messages are tokenised.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from verl_ext.core.episode import Activity, Turn
from verl_ext.core.model_input import ModelInput
from verl_ext.core.seeding import derive_seed
from verl_ext.core.task import Task
from verl_ext.data.cells import without_nulls
from verl_ext.data.chat_template import Message
from verl_ext.environments.base import Policy
from verl_ext.environments.calls import Call
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.hosting.chat import Reply, ToolCall, TurnRequest
from verl_ext.rewards.answers.thinking import with_tags

MOST_TURNS = 256
"""The turn limit of an episode function that is given none. With tools, the token limit is enough."""


@dataclass(eq=False)
class Exchange:
    """One turn as messages: those that the model was asked, and its reply."""

    turn: Turn
    parent: "Exchange | None"
    prompt_messages: list[Message]
    tools: list[Any]
    observed_text: str
    number: int | None
    """Its index among the turns that were requested one after another, or None if it came through the HTTP endpoint."""
    text: str = ""
    content: str = ""
    """The reply as OpenAI's API gives it: without the calls, a prefill, or a requested stop string."""
    messages: list[Message] = field(default_factory=list)
    """The conversation up to and including the reply."""
    digests: list[str] = field(default_factory=list)
    """One digest for each of `messages`, by which a later request is recognised as their continuation."""
    calls: list[tuple[str, Call]] = field(default_factory=list)
    """The reply's tool calls, each with its id."""
    thought_of_a_call: bool = False
    """True if the only calls were inside the model's thinking, and so were not run."""
    request: str = ""
    """The whole request as text, which is equal for identical requests."""
    repeat: int = 0
    """The number of identical requests that came before it."""
    replies_before: int = 0
    """The number of turns that had been answered when it was requested. Concurrent requests have the same."""
    is_delivered: bool = True
    """True if the agent received the reply. A client of the endpoint may give up waiting."""

    @property
    def reply(self) -> Reply:
        calls = [ToolCall(name, call.name, call.arguments) for name, call in self.calls if not call.mistake]
        return Reply(self.text, calls, self.turn.finish_reason)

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


class Conversation:
    """Turns an agent's requests into turns of the policy, within the episode's limits, and finally into the episode."""

    def __init__(self, renderer: ChatRenderer, task: Task, policy: Policy) -> None:
        self._renderer, self._settings, self._task, self._policy = renderer, renderer.settings, task, policy
        self._exchanges: list[Exchange] = []
        self._request_counts: Counter[str] = Counter()
        self._sequential_turns = 0
        self.limit: str | None = None
        """The limit at which a turn was refused, if any: `length` or `max_turns`."""
        self.mistakes: dict[str, str] = {}
        """The kind of each failed call, by the call's id."""

    @property
    def has_turns_left(self) -> bool:
        max_turns = self._settings.max_assistant_turns or (MOST_TURNS if self._settings.episode_function else None)
        return max_turns is None or self._request_counts.total() < max_turns

    @property
    def has_delivered_turn(self) -> bool:
        return any(exchange.is_delivered for exchange in self._exchanges)

    def has_room_after(self, exchange: Exchange) -> bool:
        """Return whether the token limit leaves room for anything after this reply."""
        return self._tokens_left(exchange.turn) > len(exchange.turn.answer.tokens)

    async def ask(self, request: TurnRequest, in_order: bool = True, reads_calls: bool = True) -> Exchange | None:
        """Sample a reply, or return None at a limit. Raise `BadRow` if the messages cannot be rendered.

        Requests that are not `in_order` may arrive in any order, so their seeds are derived from their content.
        """
        if not self.has_turns_left:
            self.limit = "max_turns"
            return None
        exchange, digests = self._new_exchange(request, in_order)
        if not exchange or (room := self._tokens_left(exchange.turn)) <= 0:
            self.limit = "length"
            return None
        turn, caps = exchange.turn, self._settings.max_turn_tokens
        content = json.dumps([digests, exchange.tools, request.max_tokens, request.stop, in_order], default=str)
        if in_order:
            turn.seed = (
                derive_seed(self._policy.seed, "turn", self._sequential_turns)
                if self._sequential_turns
                else self._policy.seed
            )
            self._sequential_turns += 1
        else:
            turn.seed = derive_seed(self._policy.seed, "request", content, self._request_counts[content])
        exchange.request, exchange.repeat, exchange.replies_before = (
            content,
            self._request_counts[content],
            len(self._exchanges),
        )
        exchange.is_delivered = in_order
        self._request_counts[content] += 1
        place = len(exchange.chain) - 1 if exchange.number is None else exchange.number
        turn.max_tokens = min(room, request.max_tokens or room, caps[min(place, len(caps) - 1)] if caps else room)
        await self._policy.sample(turn, goes_on=True)
        self._parse_answer(exchange, digests, reads_calls, () if in_order else request.stop)
        self._exchanges.append(exchange)
        return exchange

    def conclude(
        self, retries: int, seconds: float, has_failed: bool = False, is_judged: bool = True
    ) -> list[Exchange]:
        """Write the turns into the policy's episode, and return the exchanges in that order.

        If a reward function will score the episode (`is_judged`), the turn that was requested last is put at the end.
        """
        if self.has_delivered_turn and not has_failed:  # after a failure, an undelivered turn may be its cause
            seen = {earlier for exchange in self._exchanges if exchange.is_delivered for earlier in exchange.chain}
            self._exchanges = [exchange for exchange in self._exchanges if exchange in seen]
        episode, exchanges, shown = self._policy.episode, self._sorted_exchanges(), []
        if exchanges and is_judged:
            exchanges = _ending_with_last_asked(exchanges)
        for exchange in exchanges:
            shown += self._dump_lines(exchange, segment=episode.add(exchange.turn))
        failures = Counter(self.mistakes.values())
        failures["in_thinking"] = sum(exchange.thought_of_a_call for exchange in exchanges)
        episode.activity = Activity(
            turns=sum(1 + bool(exchange.new_messages) for exchange in exchanges),
            calls=sum(len(exchange.calls) for exchange in exchanges),
            failures=dict(sorted((+failures).items())),
            retries=retries,
            seconds=seconds,
        )
        episode.shown = {"turns": shown}
        if exchanges:
            episode.text, episode.end = exchanges[-1].text, self.limit or exchanges[-1].turn.finish_reason
        return exchanges

    def _new_exchange(self, request: TurnRequest, in_order: bool) -> tuple[Exchange | None, list[str]]:
        """Tokenise a request, continuing the longest earlier turn that it extends. Return the exchange and the
        messages' digests.

        The exchange is None if the messages are so far over the limit that they were not tokenised.
        """
        task, messages, digests = self._task, request.messages, list(map(_message_digest, request.messages))
        tools = task.tools if request.tools is None else request.tools
        known = (
            earlier
            for earlier in self._exchanges
            if earlier.tools == tools and earlier.digests == digests[: len(earlier.digests)]
        )
        parent = max(known, key=lambda earlier: (len(earlier.digests), earlier.turn.seed), default=None)
        continuation, variables = None, task.template_variables
        if parent:
            new_messages, room = (
                messages[len(parent.digests) :],
                self._tokens_left(Turn(ModelInput(), seed=0, parent=parent.turn)),
            )
            continuation = self._renderer.continuation(parent.turn, parent.messages[-1], new_messages, variables, room)
        observed: ModelInput | None
        if continuation:
            text, observed = continuation[0], _as_input(continuation[1])
        elif messages == task.messages and tools == task.tools:
            parent, text, observed = None, task.text, task.model_input
        else:
            parent, room = None, self._settings.prompts.max_prompt_length + self._settings.prompts.max_response_length
            text, tokens = self._renderer.template.encode(messages, tools, variables, room)
            observed = _as_input(tokens)
        if observed is None:
            return None, digests
        turn = Turn(observed, seed=0, parent=parent.turn if parent else None, stop=request.stop + self._renderer.stop)
        return Exchange(turn, parent, messages, tools, text, self._sequential_turns if in_order else None), digests

    def _tokens_left(self, turn: Turn) -> int:
        """Return how many tokens this turn may sample.

        All that follows a context's first prompt counts, whoever wrote it.
        """
        used = 0
        while turn.parent:
            used, turn = used + len(turn.observed) + len(turn.parent.answer.tokens), turn.parent
        excess = max(len(turn.observed) - self._settings.prompts.max_prompt_length, 0)
        return self._settings.prompts.max_response_length - used - excess

    def _parse_answer(
        self, exchange: Exchange, digests: list[str], reads_calls: bool, stop_strings: tuple[str, ...]
    ) -> None:
        turn, earlier, new_messages = exchange.turn, exchange.prompt_messages, exchange.new_messages
        prefill = new_messages[-1]["content"] if new_messages and new_messages[-1]["role"] == "assistant" else None
        before = exchange.observed_text.removesuffix(prefill or "").removesuffix((prefill or "").rstrip())
        parsed = self._renderer.parse(turn, before, prefill or "", exchange.tools)
        exchange.text = self._renderer.text_of(turn)
        message: Message = {"role": "assistant", "content": (prefill or "") + exchange.text}
        if reads_calls:
            ids = (f"{derive_seed(turn.seed, 'call', n) % 16**9:09x}" for n in range(len(parsed.calls)))
            exchange.calls, message["content"] = list(zip(ids, parsed.calls, strict=True)), parsed.content
            exchange.thought_of_a_call = bool(parsed.calls_in_thinking and not parsed.calls)
            self.mistakes |= {name: call.mistake for name, call in exchange.calls if call.mistake}
        exchange.content = message["content"].removeprefix(prefill or "")
        if ends := [at for stop in stop_strings if (at := exchange.content.find(stop)) >= 0]:
            exchange.content = exchange.content[: min(ends)]
            message["content"] = (prefill or "") + exchange.content
        if calls := exchange.reply.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        kept = len(earlier) - (prefill is not None)
        exchange.messages, exchange.digests = [*earlier[:kept], message], [*digests[:kept], _message_digest(message)]

    def _sorted_exchanges(self) -> list[Exchange]:
        """Sort the exchanges so that timing has no effect. The endpoint's come first, in an order that their content
        decides.

        The context with the task's own prompt leads, and one that quotes more of the model's replies comes later.
        """
        replies = [exchange.text.strip() for exchange in self._exchanges if exchange.text.strip()]
        prompt, ranks = list(map(_message_digest, self._task.messages)), {}
        for root in (exchange for exchange in self._exchanges if not exchange.parent):
            text = "\n".join(message["content"] for message in root.prompt_messages)
            quotes = sum(reply in text for reply in replies)
            ranks[root] = root.digests[:-1] != prompt, quotes, len(root.prompt_messages), root.turn.seed

        def sort_key(exchange: Exchange) -> tuple[Any, ...]:
            chain = exchange.chain
            numbered = [earlier.number for earlier in chain if earlier.number is not None]
            return max(numbered, default=-1), ranks[chain[0]], len(chain), exchange.turn.seed

        return sorted(self._exchanges, key=sort_key)

    def _dump_lines(self, exchange: Exchange, segment: int) -> list[dict[str, Any]]:
        """Return an exchange's entries in the dumps.

        The tokens that the model read are counted with the last new message.
        """
        is_prompt = not exchange.parent and exchange.turn.observed == self._task.model_input
        lines = []
        for message in [] if is_prompt else exchange.new_messages:
            marks = {"name": message.get("name"), "error": self.mistakes.get(message.get("tool_call_id", ""))}
            line = {"role": message["role"], "text": message["content"], "trained": False}
            lines.append(line | {name: mark for name, mark in marks.items() if mark})
        if lines:
            lines[-1]["tokens"] = len(exchange.turn.observed)
        tokens = exchange.turn.answer.tokens
        text = with_tags(exchange.text, self._renderer.decode(tokens), "")
        answer_line = {"role": "assistant", "text": text, "trained": True, "tokens": len(tokens)}
        calls = [{"name": call.name, "arguments": call.arguments} for call in exchange.reply.tool_calls]
        return [line | {"segment": segment} for line in [*lines, answer_line | ({"calls": calls} if calls else {})]]


def _as_input(tokens: list[int] | None) -> ModelInput | None:
    return None if tokens is None else ModelInput(tokens)


def _ending_with_last_asked(exchanges: list[Exchange]) -> list[Exchange]:
    """Move the last request's turn to the end.

    Content breaks a tie between concurrent requests; of several choices, the first counts.
    """
    latest = max(exchange.replies_before for exchange in exchanges)
    together = [exchange for exchange in exchanges if exchange.replies_before == latest]
    last = min((twin for twin in together if twin.request == together[-1].request), key=lambda twin: twin.repeat)
    if last is exchanges[-1]:
        return exchanges
    root = last.chain[0]
    return sorted(exchanges, key=lambda exchange: (exchange.chain[0] is root, exchange is last))


def _message_digest(message: Message) -> str:
    """Return the parts that must be equal for a message to count as unchanged.

    Clients add fields, and trim the text.
    """
    functions = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    calls = [
        [function.get("name"), without_nulls(function.get("arguments"))]
        for function in functions
        if isinstance(function, dict)
    ]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True, default=str)
