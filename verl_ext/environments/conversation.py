"""A multi-turn episode as chat messages.

The caller gives the whole conversation with each request. Where that continues an earlier turn, the turn's sampled
tokens are kept as they are, and only the new messages are tokenised.

A request is *in order* if it comes from the tool loop or `chat.generate`, which wait for each reply before they ask
again. Requests through the HTTP endpoint may overlap. Each waits only for the policy, and their seeds and their order
in the episode are derived from their content, so that timing has no effect.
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

DEFAULT_MAX_TURNS = 256
"""The turn limit of an episode function that is given none. With tools, the token limit is enough."""


@dataclass(eq=False)
class Exchange:
    """One turn as messages: those that the model was asked, and its reply."""

    turn: Turn
    parent: "Exchange | None"
    prompt_messages: list[Message]
    tools: list[Any]
    observed_text: str
    """The text of `turn.observed`: what the model read after its parent's reply, or the whole prompt."""
    number: int | None
    """Its index among the turns that were requested in order, or None if it came through the HTTP endpoint."""
    text: str = ""
    """The sampled tokens, decoded, with any calls."""
    content: str = ""
    """The reply as OpenAI's API gives it: without the calls, a prefill, or a requested stop string."""
    messages: list[Message] = field(default_factory=list)
    """The conversation up to and including the reply."""
    digests: list[str] = field(default_factory=list)
    """One digest for each of `messages`, by which a later request is recognised as their continuation."""
    calls: list[tuple[str, Call]] = field(default_factory=list)
    """The reply's tool calls, each with its id."""
    has_calls_only_in_thinking: bool = False
    """True if the only calls were inside the model's thinking, and so were not run."""
    request: str = ""
    """The whole request as text, which is equal for identical requests."""
    repeat: int = 0
    """The number of identical requests that came before it."""
    replies_before: int = 0
    """The number of turns that had been answered when it was requested. Concurrent requests share it."""
    is_delivered: bool = True
    """True if the agent received the reply. A client of the endpoint may give up waiting."""

    @property
    def reply(self) -> Reply:
        calls = [ToolCall(call_id, call.name, call.arguments) for call_id, call in self.calls if not call.mistake]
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
        max_turns = self._settings.max_assistant_turns or (
            DEFAULT_MAX_TURNS if self._settings.episode_function else None
        )
        return max_turns is None or self._request_counts.total() < max_turns

    @property
    def has_delivered_turn(self) -> bool:
        return any(exchange.is_delivered for exchange in self._exchanges)

    def has_room_after(self, exchange: Exchange) -> bool:
        """Return whether the token limit leaves room for anything after this reply."""
        return self._tokens_left(exchange.turn) > len(exchange.turn.answer.tokens)

    async def ask(self, request: TurnRequest, in_order: bool = True, parses_calls: bool = True) -> Exchange | None:
        """Sample a reply, or return None at a limit. Raise `BadRow` if the messages cannot be rendered.

        Without `parses_calls`, the reply is taken as plain text, even if it has tool calls.
        """
        if not self.has_turns_left:
            self.limit = "max_turns"
            return None
        exchange, digests = self._new_exchange(request, in_order)
        if not exchange or (room := self._tokens_left(exchange.turn)) <= 0:
            self.limit = "length"
            return None
        turn = exchange.turn
        content = json.dumps([digests, exchange.tools, request.max_tokens, request.stop, in_order], default=str)
        exchange.request = content
        exchange.repeat = self._request_counts[content]
        exchange.replies_before = len(self._exchanges)
        exchange.is_delivered = in_order  # The endpoint marks its own, once the client has the reply.
        turn.seed = self._turn_seed(exchange)
        if in_order:
            self._sequential_turns += 1
        self._request_counts[content] += 1
        turn.max_tokens = min(room, request.max_tokens or room)
        if caps := self._settings.max_turn_tokens:  # one for each turn; the last holds for all later turns
            place = len(exchange.chain) - 1 if exchange.number is None else exchange.number
            turn.max_tokens = min(turn.max_tokens, caps[min(place, len(caps) - 1)])
        await self._policy.sample(turn, may_continue=True)
        self._parse_answer(exchange, digests, parses_calls, () if in_order else request.stop)
        self._exchanges.append(exchange)
        return exchange

    def conclude(
        self, retries: int, seconds: float, has_failed: bool = False, needs_scorer: bool = True
    ) -> list[Exchange]:
        """Write the turns into the policy's episode, and return the exchanges in that order.

        `retries` and `seconds` go into its `Activity`. With `needs_scorer`, the turn that was requested last is put at
        the end, since a reward function takes the last turn for the answer.
        """
        # Drop the turns that the agent never received, except after a failure, which one of them may have caused.
        if self.has_delivered_turn and not has_failed:
            seen = {earlier for exchange in self._exchanges if exchange.is_delivered for earlier in exchange.chain}
            self._exchanges = [exchange for exchange in self._exchanges if exchange in seen]
        episode = self._policy.episode
        exchanges = self._sorted_exchanges()
        if exchanges and needs_scorer:
            exchanges = _ending_with_last_asked(exchanges)
        dump_lines = []
        for exchange in exchanges:
            segment = episode.add(exchange.turn)
            dump_lines += self._dump_lines(exchange, segment)
        failures = Counter(self.mistakes.values())
        failures["in_thinking"] = sum(exchange.has_calls_only_in_thinking for exchange in exchanges)
        episode.activity = Activity(
            turns=sum(2 if exchange.new_messages else 1 for exchange in exchanges),  # any new messages, and the reply
            calls=sum(len(exchange.calls) for exchange in exchanges),
            failures={kind: count for kind, count in sorted(failures.items()) if count},
            retries=retries,
            seconds=seconds,
        )
        episode.dump_fields = {"turns": dump_lines}
        if exchanges:
            episode.text = exchanges[-1].text
            episode.end = self.limit or exchanges[-1].turn.finish_reason
        return exchanges

    def _turn_seed(self, exchange: Exchange) -> int:
        if exchange.number is None:
            return derive_seed(self._policy.seed, "request", exchange.request, exchange.repeat)
        if exchange.number == 0:  # the seed that a single answer to the prompt has too
            return self._policy.seed
        return derive_seed(self._policy.seed, "turn", exchange.number)

    def _new_exchange(self, request: TurnRequest, in_order: bool) -> tuple[Exchange | None, list[str]]:
        """Tokenise a request, continuing the longest earlier turn that it extends.

        Returns the exchange and the messages' digests. The exchange is None if the messages are so far over the limit
        that they were not tokenised.
        """
        task, messages = self._task, request.messages
        digests = list(map(_message_digest, messages))
        tools = task.tools if request.tools is None else request.tools
        extended = (
            earlier
            for earlier in self._exchanges
            if earlier.tools == tools and earlier.digests == digests[: len(earlier.digests)]
        )
        parent = max(extended, key=lambda earlier: (len(earlier.digests), earlier.turn.seed), default=None)
        variables = task.template_variables
        continuation = None
        if parent:
            new_messages = messages[len(parent.digests) :]
            room = self._tokens_left(Turn(ModelInput(), seed=0, parent=parent.turn))  # before the new messages
            continuation = self._renderer.continuation(parent.turn, parent.messages[-1], new_messages, variables, room)
        observed: ModelInput | None
        if continuation:
            text, tokens = continuation
            observed = _as_input(tokens)
        elif messages == task.messages and tools == task.tools:  # the task's prompt, which is already tokenised
            parent = None
            text, observed = task.text, task.model_input
        else:  # a new or rewritten conversation, which is rendered whole
            parent = None
            room = self._settings.prompts.max_prompt_length + self._settings.prompts.max_response_length
            text, tokens = self._renderer.template.encode(messages, tools, variables, room)
            observed = _as_input(tokens)
        if observed is None:
            return None, digests
        turn = Turn(observed, seed=0, parent=parent.turn if parent else None, stop=request.stop + self._renderer.stop)
        return Exchange(turn, parent, messages, tools, text, self._sequential_turns if in_order else None), digests

    def _tokens_left(self, turn: Turn) -> int:
        """Return how many tokens this turn may sample.

        All that follows a context's first prompt counts against `max_response_length`, whoever wrote it. So does any
        part of that prompt beyond `max_prompt_length`.
        """
        used = 0
        while turn.parent:
            used += len(turn.observed) + len(turn.parent.answer.tokens)
            turn = turn.parent
        excess = max(len(turn.observed) - self._settings.prompts.max_prompt_length, 0)
        return self._settings.prompts.max_response_length - used - excess

    def _parse_answer(
        self, exchange: Exchange, digests: list[str], parses_calls: bool, stop_strings: tuple[str, ...]
    ) -> None:
        """Fill in the exchange's text, calls, content and messages from its sampled tokens."""
        turn, new_messages = exchange.turn, exchange.new_messages
        # A request that ends with an assistant's message has the model continue that message, which is the prefill.
        has_prefill = bool(new_messages) and new_messages[-1]["role"] == "assistant"
        prefill = new_messages[-1]["content"] if has_prefill else ""
        before = exchange.observed_text.removesuffix(prefill).removesuffix(prefill.rstrip())  # templates may trim it
        parsed = self._renderer.parse(turn, before, prefill, exchange.tools)
        exchange.text = self._renderer.text_of(turn)
        message: Message = {"role": "assistant", "content": prefill + exchange.text}
        if parses_calls:
            exchange.calls = [(_call_id(turn, number), call) for number, call in enumerate(parsed.calls)]
            message["content"] = parsed.content
            exchange.has_calls_only_in_thinking = bool(parsed.calls_in_thinking and not parsed.calls)
            self.mistakes |= {call_id: call.mistake for call_id, call in exchange.calls if call.mistake}
        exchange.content = message["content"].removeprefix(prefill)
        if stop_positions := [at for stop in stop_strings if (at := exchange.content.find(stop)) >= 0]:
            exchange.content = exchange.content[: min(stop_positions)]
            message["content"] = prefill + exchange.content
        if calls := exchange.reply.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        earlier = exchange.prompt_messages[:-1] if has_prefill else exchange.prompt_messages
        exchange.messages = [*earlier, message]
        exchange.digests = [*digests[: len(earlier)], _message_digest(message)]

    def _sorted_exchanges(self) -> list[Exchange]:
        """Sort the exchanges so that timing has no effect.

        Those requested in order keep that order, and one from the endpoint follows any of them that it continues.
        The endpoint's other contexts come first. Of those, the one with the task's own prompt leads, and one whose
        prompt quotes more of the model's replies comes later, since it must have been written after them.
        """
        replies = [exchange.text.strip() for exchange in self._exchanges if exchange.text.strip()]
        task_digests = list(map(_message_digest, self._task.messages))
        ranks = {}
        for root in (exchange for exchange in self._exchanges if not exchange.parent):
            text = "\n".join(message["content"] for message in root.prompt_messages)
            quotes = sum(reply in text for reply in replies)
            has_other_prompt = root.digests[:-1] != task_digests
            ranks[root] = has_other_prompt, quotes, len(root.prompt_messages), root.turn.seed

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
            optional = {"name": message.get("name"), "error": self.mistakes.get(message.get("tool_call_id", ""))}
            line = {"role": message["role"], "text": message["content"], "trained": False}
            lines.append(line | {name: value for name, value in optional.items() if value})
        if lines:
            lines[-1]["tokens"] = len(exchange.turn.observed)
        tokens = exchange.turn.answer.tokens
        text = with_tags(exchange.text, self._renderer.decode(tokens), "")
        answer_line: dict[str, Any] = {"role": "assistant", "text": text, "trained": True, "tokens": len(tokens)}
        if calls := exchange.reply.tool_calls:
            answer_line["calls"] = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return [line | {"segment": segment} for line in [*lines, answer_line]]


def _call_id(turn: Turn, number: int) -> str:
    """Return a reproducible id of nine hex digits, which is the length that Mistral's templates demand."""
    return f"{derive_seed(turn.seed, 'call', number) % 16**9:09x}"


def _as_input(tokens: list[int] | None) -> ModelInput | None:
    return None if tokens is None else ModelInput(tokens)


def _ending_with_last_asked(exchanges: list[Exchange]) -> list[Exchange]:
    """Move the turn that was requested last to the end, and the rest of its context just before it.

    Of concurrent requests, the last in `exchanges` counts. Of identical ones, as with `n` above 1, the first counts.
    """
    latest = max(exchange.replies_before for exchange in exchanges)
    concurrent = [exchange for exchange in exchanges if exchange.replies_before == latest]
    identical = [exchange for exchange in concurrent if exchange.request == concurrent[-1].request]
    last = min(identical, key=lambda exchange: exchange.repeat)
    if last is exchanges[-1]:
        return exchanges
    root = last.chain[0]
    return sorted(exchanges, key=lambda exchange: (exchange.chain[0] is root, exchange is last))


def _message_digest(message: Message) -> str:
    """Return, as JSON, the parts that must be equal for a message to count as unchanged.

    Whole messages cannot be compared, because clients add fields to a reply and trim its text before they send it back.
    """
    functions = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    calls = [
        [function.get("name"), without_nulls(function.get("arguments"))]
        for function in functions
        if isinstance(function, dict)
    ]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True, default=str)
