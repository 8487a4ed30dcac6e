"""Finding the format in which a chat template writes calls, by having it write one."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from verl_ext.data.cells import BadRow
from verl_ext.data.chat_template import ChatTemplate
from verl_ext.environments.calls.base import NAME, Call, CallFormat, RawReply
from verl_ext.environments.calls.declared import DeclaredFormat
from verl_ext.environments.calls.formats import FORMATS
from verl_ext.environments.calls.tagged import TaggedFormat

_QUESTION = {"role": "user", "content": "90817263540981"}
_PROBE = Call("probe", {"x": "Q7probe7Q"})
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": _PROBE.name, "description": "Any", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class TemplateFormats:
    """What is known of the calls that one chat template writes."""

    fitting: list[CallFormat]
    """The formats that read them correctly, the best first."""
    unreadable: str | None = None
    """If it has calls that no format reads, an example of one, or the reason why it would write none."""


def formats_of(template: ChatTemplate) -> TemplateFormats:
    """Try each format on a call that the template writes. If none fits, try the one that the tokenizer declares."""
    function = {"name": _PROBE.name, "arguments": _PROBE.arguments}
    call = {"id": "0" * 9, "type": "function", "function": function}
    reply: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [call]}
    try:
        prompt = template.render([_QUESTION], _TOOLS)
        whole = template.render_closed([_QUESTION, reply], _TOOLS, dummy_turns=1)
    except BadRow as error:
        return _guessed_from(template.source, str(error))
    if _PROBE.arguments["x"] not in whole:
        return _guessed_from(template.source, "It leaves out a call's arguments.")
    after_question = RawReply(whole.rpartition(_QUESTION["content"])[2])
    if fitting := [each for each in FORMATS.values() if _reads_probe(each, after_question)]:
        # Formats that differ only in a tag around the calls read each other's. The one that has the tag goes first.
        return TemplateFormats(sorted(fitting, key=lambda each: _first_line(each) not in whole))
    example = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071 (these are no paths)
    if getattr(template.tokenizer, "response_template", None):
        declared = DeclaredFormat.like(example.removesuffix(template.turn_ends.closing), _PROBE, template.tokenizer)
        if _reads_probe(declared, RawReply(example, before=prompt)):
            return TemplateFormats([declared])
    return TemplateFormats([], unreadable=example)


def _guessed_from(source: str, problem: str) -> TemplateFormats:
    """Go by the tags in the source of a template that would write no call. It may still describe them to the model."""
    tagged = [each for each in FORMATS.values() if isinstance(each, TaggedFormat) and each is not FORMATS["pythonic"]]
    fitting: list[CallFormat] = [each for each in tagged if re.search(each.opening, source)]
    has_calls = re.search(r"\btool_calls\b", source) and re.search(r"\barguments\b", source)
    return TemplateFormats(fitting, unreadable=problem if has_calls and not fitting else None)


def _reads_probe(call_format: CallFormat, reply: RawReply) -> bool:
    return call_format.parse(reply, {_PROBE.name: _PARAMETERS}).calls == [_PROBE]


def _first_line(call_format: CallFormat) -> str:
    return call_format.head.partition(NAME)[0].partition("\n")[0]
