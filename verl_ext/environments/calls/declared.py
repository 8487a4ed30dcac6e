"""The format that a tokenizer declares in its `response_template`, read by transformers' `parse_response`.

It serves a model whose format is none of ours. It comes second, because it cannot tell a broken call from a whole
reply that is broken, nor which of its calls a limit has cut off.
"""

from dataclasses import dataclass
from typing import Any

from verl_ext.environments.calls.base import (
    CUT_OFF,
    NAME,
    Call,
    CallFormat,
    ParsedReply,
    RawReply,
    Schemas,
    Thinking,
    malformed,
)
from verl_ext.environments.calls.formats import FORMATS
from verl_ext.environments.calls.json_calls import call_from_object


@dataclass(frozen=True, kw_only=True)
class DeclaredFormat(CallFormat):
    """Leaves the parsing to the tokenizer."""

    tokenizer: Any
    example_arguments: str
    """The arguments of a call that the template wrote. The declaration says how to read others, but not to write."""

    @classmethod
    def like(cls, example: str, call: Call, tokenizer: Any) -> "DeclaredFormat":
        """Make the format from `call`, and the `example` text that the chat template writes for it."""
        before_name, _, after_name = example.partition(call.name)
        return cls(head=before_name + NAME, tokenizer=tokenizer, example_arguments=after_name)

    def parse(self, reply: RawReply, schemas: Schemas) -> ParsedReply:
        tools = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]
        try:
            message = self.tokenizer.parse_response(reply.text, prefix=reply.before, tools=tools)
            functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
            calls = [call_from_object(function, ("arguments",)) for function in functions]
        except Exception as error:  # Its parsers raise whatever they like.
            call = CUT_OFF if reply.is_cut else malformed(f"the call cannot be read: {error!s:.200}")
            return ParsedReply(text=reply.text, content=reply.text, calls=[call])
        if reply.is_cut and calls:
            calls[-1] = CUT_OFF
        content = message.get("content") or ""
        reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning") or ""
        return ParsedReply(content if reasoning else reply.text, content, reasoning.strip(), calls)

    def opened_thinking(self, reply: RawReply) -> Thinking | None:
        return FORMATS["hermes"].opened_thinking(reply)  # the usual tags

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return self.example_arguments
