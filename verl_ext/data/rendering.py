"""Applies a chat template and makes sure that no message is lost. Templates silently skip what they do not know."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import date
from itertools import takewhile
from typing import Any

from verl_ext.core.images import Images
from verl_ext.data.cells import BadRow
from verl_ext.data.content_blocks import ContentBlocks, Message, with_text

WriteCall = Callable[[str, Any], str]
"""Writes a tool call as text, from the tool's name and arguments."""
SYSTEM_ROLES = ("system", "developer")

_MARK = "Q7{}7Q"
_MARKS = re.compile(r"Q7((?:text|call)\d+x\d+)7Q", re.IGNORECASE)
"""Finds the marks of `_require_all`: `Q7text3x07Q` is message 3's text, and `Q7call3x17Q` its tool call 1."""
_OTHER_TEMPLATE = "or give a template that shows it in actor_rollout_ref.model.custom_chat_template."


class Renderer:
    """Renders messages with a tokenizer's chat template, or joins their texts if none is used."""

    def __init__(
        self, tokenizer: Any, uses_template: bool, write_call: WriteCall | None = None, day: date | None = None
    ) -> None:
        """`write_call` writes tool calls that the template would drop into their message's text.

        `day` is the date that the template gets if it asks for today's.
        """
        self._clock = _fixed_clock(day) if day else ""
        self._tokenizer, self._uses_template, self._write_call = tokenizer, uses_template, write_call

    @property
    def source(self) -> str:
        """The template's source. If the tokenizer has several named templates, that of them all."""
        source = self._tokenizer.chat_template if self._uses_template else ""
        return "\n".join(source.values()) if isinstance(source, dict) else source

    def mentions(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.source))

    def render(
        self,
        messages: list[Message],
        options: dict[str, Any],
        dummy_turns: int = 0,
        images: Images | None = None,
        image_token: str = "",
    ) -> str:
        """Render the first variant of the messages that the template shows in full, or raise `BadRow`.

        The first `dummy_turns` messages are only context, and may be left out. The template writes `image_token` for
        each of the `images`, and the result has their marks in those places.
        """
        problems = []
        takes_blocks = bool(images) or self.mentions(r"""["']image["']""")
        ways = [ContentBlocks(images or {}, image_token, for_text_too) for for_text_too in (False, True)]
        ways = ways if takes_blocks else ways[:1]
        for blocks, variant in ((way, variant) for way in ways for variant in self._variants(messages, dummy_turns)):
            try:
                text = self._apply(variant, options, blocks)
                self._require_all(variant, options, blocks, dummy_turns)
                return text
            except BadRow as problem:
                problems.append(problem)
        raise problems[0]

    def _variants(self, messages: list[Message], dummy_turns: int) -> Iterator[list[Message]]:
        """Yield equivalent forms of the messages for a template to try, the least changed first."""
        roles = [message["role"] for message in messages]
        variants = [messages]
        if "developer" in roles:
            renamed = [
                message | {"role": "system"} if message["role"] == "developer" else message for message in messages
            ]
            variants = [messages, renamed] if self.mentions(r"""["']developer["']""") else [renamed]
        leading = len(list(takewhile(lambda role: role in SYSTEM_ROLES, roles)))
        if leading > 1:  # merge the opening system messages, for a template that shows only one
            joined = "\n\n".join(message["content"] for message in messages[:leading])
            variants.append([variants[-1][0] | {"content": joined}, *variants[-1][leading:]])
        yield from variants
        if any(message.get("tool_calls") for message in messages):
            # DeepSeek's templates take calls only as OpenAI's API has them.
            yield from ([_as_in_openai_api(message) for message in variant] for variant in variants)
        if (write := self._write_call) and any(message.get("tool_calls") for message in messages[dummy_turns:]):
            yield from (
                [*variant[:dummy_turns], *(with_calls_as_text(message, write) for message in variant[dummy_turns:])]
                for variant in variants
            )

    def _apply(self, messages: list[Message], options: dict[str, Any], blocks: ContentBlocks) -> str:
        if not self._uses_template:
            return "\n\n".join(message["content"] or "" for message in messages)
        try:
            source = self._tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
            source = self._clock + source if "strftime_now" in source else source
            options = options | {"chat_template": source, "tokenize": False}
            return blocks.render(self._tokenizer.apply_chat_template, messages, options)
        except BadRow:
            raise
        except Exception as error:  # templates raise whatever they like
            raise BadRow(f"the chat template fails: {error!s:.300}. Fix the messages or the template.") from None

    def _require_all(
        self, messages: list[Message], options: dict[str, Any], blocks: ContentBlocks, dummy_turns: int
    ) -> None:
        """Raise `BadRow` if the template leaves a message out.

        The messages are rendered with unique marks in place of their texts, since a template may trim or escape real
        text, and may contain it by chance.
        """
        marked = list(messages)
        expected: dict[str, int] = {}  # by mark, the number of its message
        for number, message in enumerate(messages[dummy_turns:], dummy_turns):
            if calls := message.get("tool_calls"):  # many templates drop the text beside a call on purpose
                names = [f"call{number}x{at}" for at in range(len(calls))]
                marked[number] = message | {"tool_calls": list(map(_marked_call, calls, names))}
                expected |= dict.fromkeys(names, number)
            elif message["content"].strip():
                name = f"text{number}x0"
                marked[number] = with_text(message, _MARK.format(name), blocks.images)
                expected[name] = number
        try:
            found = set(map(str.lower, _MARKS.findall(self._apply(marked, options, blocks))))
        except BadRow:  # the template inspects the real texts, so it does not skip them
            return
        if omitted := [number for name, number in expected.items() if name not in found]:
            raise BadRow(self._describe_omission(messages, omitted[0]))

    def _describe_omission(self, messages: list[Message], number: int) -> str:
        role = messages[number]["role"]
        who = "the chat template" if self._uses_template else "a prompt without a chat template"
        if messages[number].get("tool_calls"):
            return f"{who} leaves out a message's 'tool_calls'. Write them in its content, {_OTHER_TEMPLATE}"
        if role in SYSTEM_ROLES and any(message["role"] not in SYSTEM_ROLES for message in messages[:number]):
            return (
                f"{who} leaves out a system or developer message that is not the first. Put its text into the first "
                f"message or a user's, {_OTHER_TEMPLATE}"
            )
        advice = "Put it after the call that it answers" if role == "tool" else "Put its text into another message"
        return f"{who} leaves out messages of the role '{role:.80}'. {advice}, {_OTHER_TEMPLATE}"


def with_calls_as_text(message: Message, write_call: WriteCall) -> Message:
    """Move a message's tool calls into its content."""
    if not (calls := message.get("tool_calls")):
        return message
    texts = [
        write_call(function.get("name", ""), function.get("arguments") or {}) for function in map(_function, calls)
    ]
    content = "\n".join(filter(None, [message["content"], *texts]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _function(call: Any) -> dict[str, Any]:
    """Return the function of a tool call, which is in OpenAI's form or the bare function."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def _as_in_openai_api(message: Message) -> Message:
    """Give a message with calls their arguments as JSON text, and null in place of an empty content."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _function(call).get("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(_with_function(call, _function(call) | {"arguments": text}))
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _marked_call(call: Any, name: str) -> Any:
    arguments: Any = {"text": _MARK.format(name)}
    if isinstance(_function(call).get("arguments"), str):
        arguments = json.dumps(arguments)
    return _with_function(call, _function(call) | {"name": _MARK.format(name), "arguments": arguments})


def _with_function(call: Any, function: dict[str, Any]) -> Any:
    return call | {"function": function} if isinstance(call, dict) and "function" in call else function


def _fixed_clock(day: date) -> str:
    """Return a Jinja macro that replaces transformers' `strftime_now` with a fixed day.

    It is a macro because a template can be given data, but no functions.
    """
    codes = [f"%{flag}{letter}" for letter in "aAbBcCdDeFgGhHIjklmMnprRStTuUVwWxXyYzZ" for flag in ("", "-")]
    # NUL stands in for a literal `%%` while the codes are replaced.
    replacements = [("%%", "\0"), *((code, day.strftime(code)) for code in codes), ("\0", "%")]
    return (
        "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
        f"{{% for code, value in {json.dumps(replacements)} %}}"
        "{% set result.text = result.text.replace(code, value) %}{% endfor %}{{ result.text }}{% endmacro %}"
    )
