"""The call formats, under the names that verl or vLLM give them. A call is `head`, the arguments, and `tail`."""

from verl_ext.environments.calls.base import CallFormat, Thinking
from verl_ext.environments.calls.channels import HarmonyFormat, InklingFormat, MuseFormat
from verl_ext.environments.calls.json_calls import JsonObjectFormat, NameAndJsonFormat
from verl_ext.environments.calls.literal_calls import GemmaFormat, PythonFormat
from verl_ext.environments.calls.xml_calls import QwenXmlFormat, XmlFormat

_TOOL_NAME = r"\s*([\w.:/-]+)\s*"
_DEEPSEEK_OPENING = r"<｜tool▁calls▁begin｜>\s*(?:<｜tool▁call▁begin｜>)?|<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSING = r"<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?"
_LLAMA_CALL = r'\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)"'
"""The start of `{"name": "add", "parameters": ...`. Llama's calls have no tag, and other JSON is no call."""


def _invoke_format(group: str, prefix: str = "", marks_strings: bool = False) -> XmlFormat:
    """Return a format of `<invoke name="add">` tags within a `group` tag. Their names begin with `prefix`."""
    string_pattern, string_mark = (' string="(true|false)"', ' string="{is_string}"') if marks_strings else ("", "")
    return XmlFormat(
        head=f'<{group}>\n<{prefix}invoke name="{{name}}">\n',
        tail=f"</{prefix}invoke>\n</{group}>",
        opening=rf"<{group}>\s*(?:<{prefix}invoke)?|<{prefix}invoke",
        closing=rf"</{prefix}invoke>(?:\s*</{group}>)?",
        header=r' name="([^"\n]+)">',
        parameter=rf'<{prefix}parameter name="([^"\n]+)"{string_pattern}>',
        value_end=f"</{prefix}parameter>",
        written_parameter=f'<{prefix}parameter name="{{key}}"{string_mark}>{{value}}</{prefix}parameter>\n',
    )


def _qwen_format(tag: str) -> QwenXmlFormat:
    return QwenXmlFormat(
        head=f"<{tag}>\n<function={{name}}>\n",
        tail=f"</function>\n</{tag}>",
        opening=f"<{tag}>",
        closing=f"</{tag}>",
        after_thinking="\n\n",
    )


# The first format that can read a template's call is taken. So the two without any tag come last.
FORMATS: dict[str, CallFormat] = {
    "hermes": JsonObjectFormat(
        head='<tool_call>\n{"name": "{name}", "arguments": ',
        tail="}\n</tool_call>",
        opening="<tool_call>",
        closing="</tool_call>",
        after_thinking="\n\n",
    ),
    "qwen3_coder": _qwen_format("tool_call"),
    "seed": _qwen_format("seed:tool_call"),
    "gpt-oss": HarmonyFormat(
        head="<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        tail="<|call|>",
        stop="<|call|>",
        thinking=Thinking("<|channel|>analysis<|message|>", "<|end|>"),
        after_thinking="<|start|>assistant",
        text_opening="<|channel|>final<|message|>",
        header_end=r"<\|message\|>",
        message_end=r"<\|(?:end|call|return)\|>",
        header_sign=r"<\|(?:channel|start)\|>",
    ),
    "glm": XmlFormat(
        head="<tool_call>{name}",
        tail="</tool_call>",
        opening="<tool_call>",
        closing="</tool_call>",
        header=_TOOL_NAME,
        parameter=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
        value_end="</arg_value>",
        written_parameter="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),
    "mistral": NameAndJsonFormat(
        head="[TOOL_CALLS]{name}[ARGS]",
        opening=r"\[TOOL_CALLS\]",
        header=rf"{_TOOL_NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{{))",  # `add[ARGS]`, or `add[CALL_ID]a1b2[ARGS]`
    ),
    "mistral_v3": JsonObjectFormat(
        head='[TOOL_CALLS][{"name": "{name}", "arguments": ', tail="}]", opening=r"\[TOOL_CALLS\]", is_list=True
    ),
    "deepseek_v3": NameAndJsonFormat(
        head="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        tail="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        opening=_DEEPSEEK_OPENING,
        closing=rf"(?:```\s*)?{_DEEPSEEK_CLOSING}",
        header=f"function<｜tool▁sep｜>{_TOOL_NAME}```(?:json)?",
    ),
    "deepseek_v31": NameAndJsonFormat(
        head="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
        tail="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        opening=_DEEPSEEK_OPENING,
        closing=_DEEPSEEK_CLOSING,
        header=f"{_TOOL_NAME}<｜tool▁sep｜>",
    ),
    "deepseek_v32": _invoke_format("｜DSML｜function_calls", "｜DSML｜", marks_strings=True),
    "deepseek_v4": _invoke_format("｜DSML｜tool_calls", "｜DSML｜", marks_strings=True),
    "deepseek_v41": _invoke_format("｜DSML｜ calls", "｜DSML｜ ", marks_strings=True),
    "gemma4": GemmaFormat(
        head="<|tool_call>call:{name}",
        tail="<tool_call|>",
        opening=r"<\|tool_call>",
        closing=r"<tool_call\|>",
        stop="<|tool_response>",
    ),
    "kimi": NameAndJsonFormat(
        head="<|tool_calls_section_begin|><|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>",
        tail="<|tool_call_end|><|tool_calls_section_end|>",
        opening=r"<\|tool_calls_section_begin\|>\s*(?:<\|tool_call_begin\|>)?|<\|tool_call_begin\|>",
        closing=r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?",
        header=r"\s*(?:functions\.)?([\w.-]+)(?::\d+)?\s*<\|tool_call_argument_begin\|>",  # `functions.add:0<|...|>`
    ),
    "minimax": _invoke_format("minimax:tool_call"),
    "cohere": JsonObjectFormat(
        head='<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "{name}", "parameters": ',
        tail="}\n]<|END_ACTION|>",
        opening=r"<\|START_ACTION\|>",
        closing=r"<\|END_ACTION\|>",
        name_key="tool_name",
        argument_keys=("parameters",),
        is_list=True,
    ),
    "nemotron_json": JsonObjectFormat(
        head='<TOOLCALL>[{"name": "{name}", "arguments": ',
        tail="}]</TOOLCALL>",
        opening="<TOOLCALL>",
        closing="</TOOLCALL>",
        is_list=True,
    ),
    "muse": MuseFormat(
        head=' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n',
        tail="</atem:invoke>\n</atem:function_calls>",
        body_format=_invoke_format("atem:function_calls", "atem:"),
        thinking=Thinking(" to=self<|message|>", "<|eom|>"),
        after_thinking="<|start|>assistant",
        text_opening=" to=user<|message|>",
        header_end=r"<\|message\|>",
        message_end=r"<\|eo[mt]\|>",
        header_sign=r"<\|start\|>|^ to=",
    ),
    "inkling": InklingFormat(
        head='{name}<|content_invoke_tool_json|>{"name":"{name}","args":',
        tail="}<|end_message|>",
        thinking=Thinking("<|content_thinking|>", "<|end_message|>"),
        after_thinking="<|message_model|>",
        text_opening="<|content_text|>",
        header_end=r"<\|content_\w+\|>",
        message_end=r"<\|end_message\|>",
        header_sign=r"<\|message_model\|>",
    ),
    "lfm2": PythonFormat(
        head="<|tool_call_start|>[{name}",
        tail="]<|tool_call_end|>",
        opening=r"<\|tool_call_start\|>",
        closing=r"\]?\s*<\|tool_call_end\|>",
    ),
    "olmo3": PythonFormat(
        head="<function_calls>{name}", tail="</function_calls>", opening="<function_calls>", closing="</function_calls>"
    ),
    "llama3_json": JsonObjectFormat(
        head='{"name": "{name}", "parameters": ',
        tail="}",
        opening=rf"<\|python_tag\|>|(?:;\s*)?(?={_LLAMA_CALL})",
        argument_keys=("parameters", "arguments"),
        stop="<|eom_id|>",
    ),
    "pythonic": PythonFormat(
        head="[{name}",
        tail="]",
        opening=r"(?:(?m:^)|(?<=>))\[(?=[\w.-]+\((?:\w+=|\)))",  # `[add(x=`, first in a line or after a tag
        closing=r"\]",
    ),
}
