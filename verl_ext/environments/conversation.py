"""An episode as messages. Whoever asks for a turn gives the whole conversation, and sampled tokens are kept."""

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
from verl_ext.environments.dialect import Dialect
from verl_ext.environments.hosting.chat import Question, Reply, ToolCall
from verl_ext.rewards.answers.thinking import with_tags

MOST_TURNS = 256
"""Of an episode function that is given no limit. With tools, the tokens run out."""


@dataclass(eq=False)
class Exchange:
    """A turn, with the messages that it answers."""

    turn: Turn
    parent: "Exchange | None"
    asked: list[Message]
    tools: list[Any]
    observed_text: str
    number: int | None
    """Its place among the turns that are asked for one after another. None if it came through the endpoint."""
    text: str = ""
    content: str = ""
    """As OpenAI gives it: without the calls, a prefill, or the stop string that was asked for."""
    messages: list[Message] = field(default_factory=list)
    """With its own."""
    gists: list[str] = field(default_factory=list)
    calls: list[tuple[str, Call]] = field(default_factory=list)
    """With their ids."""
    thought_of_a_call: bool = False
    request: str = ""
    """All that was asked. Identical requests have the same."""
    repeat: int = 0
    """How many identical requests came before it."""
    replies_before: int = 0
    """How many turns had been answered when it was asked. Requests that are sent together have the same."""
    is_delivered: bool = True
    """Whether the agent got it. A client of the endpoint may give up waiting."""

    @property
    def reply(self) -> Reply:
        calls = [ToolCall(name, call.name, call.arguments) for name, call in self.calls if not call.mistake]
        return Reply(self.text, calls, self.turn.finish_reason)

    @property
    def chain(self) -> "list[Exchange]":
        """From the first turn of its context to itself."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain[::-1]

    @property
    def news(self) -> list[Message]:
        return self.asked[len(self.parent.messages) if self.parent else 0 :]


class Conversation:
    def __init__(self, dialect: Dialect, task: Task, policy: Policy) -> None:
        self._dialect, self._settings, self._task, self._policy = dialect, dialect.settings, task, policy
        self._exchanges: list[Exchange] = []
        self._asked: Counter[str] = Counter()
        self._numbered = 0
        self.limit: str | None = None
        """The one that refused a turn: `length` or `max_turns`."""
        self.mistakes: dict[str, str] = {}
        """By a call's id, their kinds."""

    @property
    def has_turns_left(self) -> bool:
        most = self._settings.max_assistant_turns or (MOST_TURNS if self._settings.episode_function else None)
        return most is None or self._asked.total() < most

    @property
    def has_delivered_turn(self) -> bool:
        return any(exchange.is_delivered for exchange in self._exchanges)

    def has_room_after(self, exchange: Exchange) -> bool:
        return self._room(exchange.turn) > len(exchange.turn.answer.tokens)

    async def ask(self, question: Question, in_order: bool = True, reads_calls: bool = True) -> Exchange | None:
        """None at a limit. Turns that may come in any order are seeded by their content. Raises `BadRow`."""
        if not self.has_turns_left:
            self.limit = "max_turns"
            return None
        exchange, gists = self._opened(question, in_order)
        if not exchange or (room := self._room(exchange.turn)) <= 0:
            self.limit = "length"
            return None
        turn, caps = exchange.turn, self._settings.max_turn_tokens
        content = json.dumps([gists, exchange.tools, question.max_tokens, question.stop, in_order], default=str)
        if in_order:
            turn.seed = derive_seed(self._policy.seed, "turn", self._numbered) if self._numbered else self._policy.seed
            self._numbered += 1
        else:
            turn.seed = derive_seed(self._policy.seed, "request", content, self._asked[content])
        exchange.request, exchange.repeat, exchange.replies_before = content, self._asked[content], len(self._exchanges)
        exchange.is_delivered = in_order
        self._asked[content] += 1
        place = len(exchange.chain) - 1 if exchange.number is None else exchange.number
        turn.max_tokens = min(room, question.max_tokens or room, caps[min(place, len(caps) - 1)] if caps else room)
        await self._policy.sample(turn, goes_on=True)
        self._read(exchange, gists, reads_calls, () if in_order else question.stop)
        self._exchanges.append(exchange)
        return exchange

    def conclude(
        self, retries: int, seconds: float, has_failed: bool = False, is_judged: bool = True
    ) -> list[Exchange]:
        """Write the episode, and return the exchanges in its order. If a reward judges it, the last asked ends it."""
        if self.has_delivered_turn and not has_failed:  # otherwise the turn that never arrived may be to blame
            seen = {earlier for exchange in self._exchanges if exchange.is_delivered for earlier in exchange.chain}
            self._exchanges = [exchange for exchange in self._exchanges if exchange in seen]
        episode, exchanges, shown = self._policy.episode, self._in_order(), []
        if exchanges and is_judged:
            exchanges = _ending_with_last_asked(exchanges)
        for exchange in exchanges:
            shown += self._shown(exchange, segment=episode.add(exchange.turn))
        failures = Counter(self.mistakes.values())
        failures["in_thinking"] = sum(exchange.thought_of_a_call for exchange in exchanges)
        episode.activity = Activity(
            turns=sum(1 + bool(exchange.news) for exchange in exchanges),
            calls=sum(len(exchange.calls) for exchange in exchanges),
            failures=dict(sorted((+failures).items())),
            retries=retries,
            seconds=seconds,
        )
        episode.shown = {"turns": shown}
        if exchanges:
            episode.text, episode.end = exchanges[-1].text, self.limit or exchanges[-1].turn.finish_reason
        return exchanges

    def _opened(self, question: Question, in_order: bool) -> tuple[Exchange | None, list[str]]:
        """No exchange if the messages are so long that they were not worth tokenising."""
        task, messages, gists = self._task, question.messages, list(map(_gist, question.messages))
        tools = task.tools if question.tools is None else question.tools
        known = (own for own in self._exchanges if own.tools == tools and own.gists == gists[: len(own.gists)])
        parent = max(known, key=lambda own: (len(own.gists), own.turn.seed), default=None)
        sequel, variables = None, task.template_variables
        if parent:
            news, room = messages[len(parent.gists) :], self._room(Turn(ModelInput(), seed=0, parent=parent.turn))
            sequel = self._dialect.sequel(parent.turn, parent.messages[-1], news, variables, room)
        observed: ModelInput | None
        if sequel:
            text, observed = sequel[0], _as_input(sequel[1])
        elif messages == task.messages and tools == task.tools:
            parent, text, observed = None, task.text, task.model_input
        else:
            parent, room = None, self._settings.prompts.max_prompt_length + self._settings.prompts.max_response_length
            text, tokens = self._dialect.template.encode(messages, tools, variables, room)
            observed = _as_input(tokens)
        if observed is None:
            return None, gists
        turn = Turn(observed, seed=0, parent=parent.turn if parent else None, stop=question.stop + self._dialect.stop)
        return Exchange(turn, parent, messages, tools, text, self._numbered if in_order else None), gists

    def _room(self, turn: Turn) -> int:
        """All that follows a context's first prompt counts against the response's length, whoever wrote it."""
        used = 0
        while turn.parent:
            used, turn = used + len(turn.observed) + len(turn.parent.answer.tokens), turn.parent
        excess = max(len(turn.observed) - self._settings.prompts.max_prompt_length, 0)
        return self._settings.prompts.max_response_length - used - excess

    def _read(self, exchange: Exchange, gists: list[str], reads_calls: bool, left_off: tuple[str, ...]) -> None:
        turn, earlier, news = exchange.turn, exchange.asked, exchange.news
        prefill = news[-1]["content"] if news and news[-1]["role"] == "assistant" else None
        before = exchange.observed_text.removesuffix(prefill or "").removesuffix((prefill or "").rstrip())
        reading = self._dialect.read(turn, before, prefill or "", exchange.tools)
        exchange.text = self._dialect.text_of(turn)
        message: Message = {"role": "assistant", "content": (prefill or "") + exchange.text}
        if reads_calls:
            ids = (f"{derive_seed(turn.seed, 'call', n) % 16**9:09x}" for n in range(len(reading.calls)))
            exchange.calls, message["content"] = list(zip(ids, reading.calls, strict=True)), reading.content
            exchange.thought_of_a_call = bool(reading.calls_in_thinking and not reading.calls)
            self.mistakes |= {name: call.mistake for name, call in exchange.calls if call.mistake}
        exchange.content = message["content"].removeprefix(prefill or "")
        if ends := [at for stop in left_off if (at := exchange.content.find(stop)) >= 0]:
            exchange.content = exchange.content[: min(ends)]
            message["content"] = (prefill or "") + exchange.content
        if calls := exchange.reply.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        kept = len(earlier) - (prefill is not None)
        exchange.messages, exchange.gists = [*earlier[:kept], message], [*gists[:kept], _gist(message)]

    def _in_order(self) -> list[Exchange]:
        """The endpoint's turns come first, in an order that their content alone decides.

        The task's own prompt leads, and a context that quotes more of the model's replies comes later.
        """
        replies = [own.text.strip() for own in self._exchanges if own.text.strip()]
        prompt, ranks = list(map(_gist, self._task.messages)), {}
        for root in (own for own in self._exchanges if not own.parent):
            text = "\n".join(message["content"] for message in root.asked)
            quotes = sum(reply in text for reply in replies)
            ranks[root] = root.gists[:-1] != prompt, quotes, len(root.asked), root.turn.seed

        def place(own: Exchange) -> tuple[Any, ...]:
            chain = own.chain
            numbered = [earlier.number for earlier in chain if earlier.number is not None]
            return max(numbered, default=-1), ranks[chain[0]], len(chain), own.turn.seed

        return sorted(self._exchanges, key=place)

    def _shown(self, exchange: Exchange, segment: int) -> list[dict[str, Any]]:
        """Its lines in the dumps. The tokens that it read are counted with the last message before it."""
        is_prompt = not exchange.parent and exchange.turn.observed == self._task.model_input
        lines = []
        for message in [] if is_prompt else exchange.news:
            marks = {"name": message.get("name"), "error": self.mistakes.get(message.get("tool_call_id", ""))}
            line = {"role": message["role"], "text": message["content"], "trained": False}
            lines.append(line | {name: mark for name, mark in marks.items() if mark})
        if lines:
            lines[-1]["tokens"] = len(exchange.turn.observed)
        tokens = exchange.turn.answer.tokens
        text = with_tags(exchange.text, self._dialect.decode(tokens), "")
        own = {"role": "assistant", "text": text, "trained": True, "tokens": len(tokens)}
        calls = [{"name": call.name, "arguments": call.arguments} for call in exchange.reply.tool_calls]
        return [line | {"segment": segment} for line in [*lines, own | ({"calls": calls} if calls else {})]]


def _as_input(tokens: list[int] | None) -> ModelInput | None:
    return None if tokens is None else ModelInput(tokens)


def _ending_with_last_asked(exchanges: list[Exchange]) -> list[Exchange]:
    """Among requests that were sent together the content decides, and among one request's choices the first counts."""
    latest = max(exchange.replies_before for exchange in exchanges)
    together = [exchange for exchange in exchanges if exchange.replies_before == latest]
    last = min((twin for twin in together if twin.request == together[-1].request), key=lambda twin: twin.repeat)
    if last is exchanges[-1]:
        return exchanges
    root = last.chain[0]
    return sorted(exchanges, key=lambda exchange: (exchange.chain[0] is root, exchange is last))


def _gist(message: Message) -> str:
    """What must be the same for a message to count as unchanged. Clients add fields, and trim the text."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    calls = [[own.get("name"), without_nulls(own.get("arguments"))] for own in functions if isinstance(own, dict)]
    content = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return json.dumps([message["role"], content, calls], sort_keys=True, default=str)
