"""Turning a reply's sampled tokens into what the agent gets: thinking, text, calls, and the message that holds them."""

from dataclasses import replace

from verl_ext.core.seeding import derive_seed
from verl_ext.data.chat_template import Message
from verl_ext.environments.calls import ParsedReply, RawReply
from verl_ext.environments.calls.base import CUT_OFF, malformed
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.exchange import Exchange, message_digest
from verl_ext.environments.steering import json_problem, named_tool, without_code_fence


def read_reply(
    renderer: ChatRenderer, exchange: Exchange, digests: list[str], parses_calls: bool, stop_strings: tuple[str, ...]
) -> None:
    """Fill in the exchange from its sampled parts. `digests` are those of the request's messages."""
    prefill = exchange.prompt_messages[-1]["content"] if exchange.has_prefill else ""
    before = exchange.observed_text.removesuffix(prefill).removesuffix(prefill.rstrip())  # templates may trim it
    *earlier_parts, last = exchange.parts
    opening = "".join(part.opening + renderer.decode(part.turn.answer.tokens) for part in earlier_parts) + last.opening
    parsed = renderer.parse(last.turn, before, prefill + opening, exchange.tools)
    whole_prefill = prefill
    if prefill:  # The agent already has the prefill, but the message needs it, less its thinking.
        as_reply = RawReply(prefill, before, thinking_ends=renderer.thinking_ends)
        prefill = renderer.without_special_tokens(renderer.call_format.parse(as_reply, {}).text)

    exchange.observed_text += opening
    exchange.text = renderer.without_special_tokens(last.opening).lstrip() + renderer.text_of(last.turn)
    exchange.text_without_thinking = parsed.text.removeprefix(prefill)
    exchange.reasoning = _up_to_stop(parsed.reasoning, stop_strings)
    tool_calls = _read_calls(renderer, exchange, parsed) if parses_calls else []
    content = parsed.content if parses_calls else parsed.text
    if exchange.rules.must_call:  # Anything else in the reply is the rest of a broken call.
        content = ""
    prefill = prefill if content.startswith(prefill) else ""
    exchange.content = _up_to_stop(content.removeprefix(prefill), stop_strings)
    if (schema := exchange.rules.json_schema) is not None and not tool_calls:
        exchange.content = without_code_fence(exchange.content)
        exchange.json_problem = json_problem(prefill + exchange.content, schema)

    if parsed.content_with_thinking is not None and not earlier_parts:
        exchange.content_with_thinking = parsed.content_with_thinking if parses_calls else whole_prefill + exchange.text

    message: Message = {"role": "assistant", "content": prefill + exchange.content}
    if exchange.reasoning:
        message["reasoning_content"] = exchange.reasoning
    if tool_calls:
        message["tool_calls"] = tool_calls
    earlier = exchange.prompt_messages[:-1] if exchange.has_prefill else exchange.prompt_messages
    exchange.messages = [*earlier, message]
    exchange.digests = [*digests[: len(earlier)], message_digest(message)]


def _read_calls(renderer: ChatRenderer, exchange: Exchange, parsed: ParsedReply) -> list[Message]:
    """Fill in the exchange's calls, and return those that the agent gets, in the form of a message's `tool_calls`."""
    rules, calls = exchange.rules, list(parsed.calls)
    exchange.has_calls_only_in_thinking = bool(parsed.calls_in_thinking and not calls)
    functions: dict[int, Message] = {}  # by the call's number
    is_first_broken = rules.must_call and not (calls and calls[0].name in rules.must_call)
    if is_first_broken and (named := named_tool(renderer, exchange.parts[-1], rules.must_call)):
        # The agent demanded a call, so it gets one. As in OpenAI's API, the arguments need not be valid JSON.
        functions[0] = {"name": named[0], "arguments": named[1]}
        calls[:1] = [CUT_OFF if exchange.turn.finish_reason == "length" else malformed("its arguments are broken")]
    for number, call in enumerate(calls):
        if call.mistake:
            continue
        if rules.may_call is not None and call.name not in rules.may_call:
            calls[number] = replace(call, mistake="unknown_tool")
        elif rules.max_calls is not None and len(functions) >= rules.max_calls:
            calls[number] = replace(call, mistake="surplus")
        else:
            functions[number] = {"name": call.name, "arguments": call.arguments}
    exchange.calls = [(_call_id(exchange, number), call) for number, call in enumerate(calls)]
    return [
        {"id": _call_id(exchange, number), "type": "function", "function": function}
        for number, function in functions.items()
    ]


def _call_id(exchange: Exchange, number: int) -> str:
    """Return a reproducible id of nine hex digits, which is the length that Mistral's templates demand."""
    return f"{derive_seed(exchange.turn.seed, 'call', number) % 16**9:09x}"


def _up_to_stop(text: str, stop_strings: tuple[str, ...]) -> str:
    return text[: min((at for stop in stop_strings if (at := text.find(stop)) >= 0), default=None)]
