from typing import get_args

import pytest

from verl_ext.config.schema.rollout import CallFormatName
from verl_ext.core.errors import UserError
from verl_ext.environments.calls import FORMATS, RawReply
from verl_ext.environments.tool_loop import shortened
from verl_ext.user_code import UserObject
from verl_ext.user_code.tools import Toolbox

GOOD = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
F = "f", {"x": 1}
TYPES = {"x": "integer", "text": "string", "flag": "boolean", "items": "array"}
SCHEMAS = {"f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}}
HARMONY = "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


def write_call(call_format, name, arguments):
    return FORMATS[call_format].write(name, arguments)


def parse(call_format, text, is_cut=False, is_thinking=False, schemas=SCHEMAS):
    reply = RawReply(text, "<think>" if is_thinking else "", is_cut, frozenset({"</think>", "[/THINK]"}))
    return FORMATS[call_format].parse(reply, schemas)


def found(*arguments, **options):
    parsed = parse(*arguments, **options)
    return [call.mistake or (call.name, call.arguments) for call in parsed.calls], parsed.calls_in_thinking


def test_the_setting_names_every_format():
    assert set(get_args(CallFormatName)) == {"auto", *FORMATS}


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_call_is_read_back_and_never_run_when_cut(call_format):
    arguments = {"x": -1, "text": 'a "b", <think> é\n)}]', "flag": False, "items": [{"k": None}, "7"]}
    text = write_call(call_format, "f", arguments)
    assert found(call_format, text) == ([("f", arguments)], 0) and not parse(call_format, text).content.strip()
    assert found(call_format, write_call(call_format, "get-it", {})) == ([("get-it", {})], 0)
    assert found(call_format, text[: text.index("<think>")], is_cut=True) == (["cut_off"], 0)
    for end in range(len(text)):
        assert found(call_format, text[:end], is_cut=True)[0] in ([], ["cut_off"], [("f", arguments)])
    assert found(call_format, 'It is [f] or {"name": "Tom"}.') == ([], 0)


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_call_with_a_piece_missing_never_raises_or_hangs(call_format):
    text = write_call(call_format, "f", {"x": 1, "items": ["a"]})
    for start in range(0, len(text), 3):
        assert len(parse(call_format, (text[:start] + text[start + 4 :]) * 2).calls) <= 4


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("llama3_json", '<|python_tag|>{"name": "f", "parameters": {"x": 1}}; {"name": "f", "parameters": {"x": 1}}'),
        ("llama3_json", '{"type": "function", "name": "f", "parameters": {"x": 1}}\n' * 2),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": 1}[TOOL_CALLS]f{"x": 1}'),
        ("mistral_v3", '[TOOL_CALLS] [{"name": "f", "arguments": {"x": 1}}, {"arguments": {"x": 1}, "name": "f"}]'),
        ("pythonic", "[f(x=1), f(x = 1,)]"),
        ("gemma4", '<|tool_call>call:f{x: 1}<tool_call|><|tool_call>call:f{<|"|>x<|"|>:1}<tool_call|>'),
    ],
    ids=range(6),
)
def test_spellings_that_models_use_beside_their_templates(call_format, text):
    assert found(call_format, text) == ([F, F], 0) and not parse(call_format, text).content.strip()


def test_pythonic_calls_run_nothing():
    assert found("pythonic", "[f(x=print(1))]") == found("lfm2", "<|tool_call_start|>[f(1)]") == (["malformed"], 0)


@pytest.mark.parametrize(
    ("text", "is_thinking", "reasoning", "content"),
    [
        ("[THINK]Perhaps 41[/THINK]42", False, "Perhaps 41", "42"),
        ("So <think>\nhm\n</think>42", False, "hm", "So 42"),
        ("hm</think>\n\n42", True, "hm", "42"),
        ("hm</think>42", False, "hm", "42"),
        ("cut off", True, "cut off", ""),
        ("<think>a</reasoning>b</think><reasoning>c</reasoning>", False, "a</reasoning>b", "<reasoning>c</reasoning>"),
    ],
)
def test_only_the_models_own_thinking_is_set_apart(text, is_thinking, reasoning, content):
    parsed = parse("mistral", text, is_thinking=is_thinking)
    assert (parsed.reasoning, parsed.content, parsed.text) == (reasoning, content, content)


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
DEFINITIONS = {
    "Place": {"type": "object"},
    "Zip": {"type": "string"},
    "Tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "integer"}]},
}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (OPTIONAL_TEXT, "40213", "40213"),
        (OPTIONAL_TEXT, "None", None),
        (OPTIONAL_TEXT, '"a"', '"a"'),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [{"type": "integer", "minimum": 10}, {"type": "string"}]}, "5", "5"),
        ({"oneOf": [{"type": "integer", "minimum": 10}, {"type": "string"}]}, "15", 15),
        ({"type": ["integer", "string"]}, "1.5", "1.5"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "TRUE", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "a"]}, "1", 1),
        ({"const": "None"}, "None", "None"),
        ({"$ref": "#/$defs/Place"}, '{"zip": "1"}', {"zip": "1"}),
        ({"allOf": [{"$ref": "#/$defs/Place"}]}, "{'a': None}", {"a": None}),
        ({"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "null"}]}, "40213", "40213"),
        ({"$ref": "#/$defs/Tree"}, "3", 3),
        ({"$ref": "#/$defs/Missing"}, "3", 3),
        ({}, "[1]", [1]),
        ({"type": "string"}, "a</parameter>b</tool_call><parameter=x>", "a</parameter>b</tool_call><parameter=x>"),
    ],
)
def test_xml_values_take_the_reading_that_the_schema_allows(schema, text, value):
    schemas = {"f": {"$defs": DEFINITIONS, "properties": {"x": schema}}}
    [call] = parse("qwen3_coder", write_call("qwen3_coder", "f", {"x": text}), schemas=schemas).calls
    assert repr(call.arguments) == repr({"x": value})


@pytest.mark.parametrize(
    ("text", "calls", "in_thinking"),
    [
        (f"So: {GOOD}\n{GOOD}", [F, F], 0),
        (f"<think>{GOOD}</think>42", [], 1),
        (f"<think>{GOOD}", [], 1),
        (f"{GOOD}</think>{GOOD}", [F], 1),
        (f"<think><tool_call></think>{GOOD}", [F], 1),
        (GOOD.replace("1", '"<think></tool_call>"'), [("f", {"x": "<think></tool_call>"})], 0),
        ('<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>', [F], 0),
        (f"<tool_call>{{oops{GOOD}", ["malformed", F], 0),
        (GOOD.removesuffix("</tool_call>"), ["malformed"], 0),
        (GOOD.replace("1", "NaN"), ["malformed"], 0),
        (GOOD.replace("1", "9" * 5000), ["malformed"], 0),
        (GOOD.replace("1", "[" * 5000), ["malformed"], 0),
        ('<tool_call>{"name": "f"}</tool_call><tool_call>[]</tool_call>', ["malformed"] * 2, 0),
    ],
    ids=range(13),
)
def test_hermes(text, calls, in_thinking):
    assert found("hermes", text) == (calls, in_thinking)


def test_thinking_that_the_prompt_opened_hides_calls():
    assert found("hermes", GOOD, is_thinking=True) == ([], 1)
    assert found("hermes", f"hm</think>{GOOD}", is_thinking=True) == ([F], 0)


def test_qwen3_coder_converts_by_the_schema_and_lets_unclosed_tags_pass():
    values = {"x": "one", "text": "\n 12\n", "flag": "True", "items": "[1, 2]", "other": "null"}
    expected = {"x": "one", "text": "\n 12\n", "flag": True, "items": [1, 2], "other": None}
    assert found("qwen3_coder", write_call("qwen3_coder", "f", values)) == ([("f", expected)], 0)
    assert found("qwen3_coder", "<tool_call><function=f><parameter=x>1") == ([F], 0)
    unclosed = "<tool_call><function=f><parameter=text>a<parameter=x>1</function></tool_call>"
    assert found("qwen3_coder", unclosed * 2) == ([("f", {"text": "a", "x": 1})] * 2, 0)
    assert found("qwen3_coder", GOOD) == (["malformed"], 0)


def test_gpt_oss_reads_a_call_on_any_channel_but_not_one_that_is_only_mentioned():
    thought = f"<|channel|>analysis<|message|>say to=functions.f<|end|>{HARMONY}"
    assert found("gpt-oss", thought + '{"x": 1}<|call|>') == ([F], 1)
    assert found("gpt-oss", ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}<|call|>') == ([F], 0)
    assert found("gpt-oss", HARMONY + "{x<|call|>") == (["malformed"], 0)
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"
    assert (parse("gpt-oss", text).reasoning, parse("gpt-oss", text).content) == ("hm", "42")
    assert found("gpt-oss", HARMONY.replace("commentary", "analysis") + '{"x": 1}<|call|>') == ([F], 0)


def test_results_are_shortened_as_in_verl():
    cuts = [shortened("abcdefgh", 5, side) for side in ("left", "right", "middle")]
    assert cuts == ["(truncated)...defgh", "abcde...(truncated)", "ab...(truncated)...gh"]
    assert shortened("abcde", 5, "left") == "abcde"


def test_schemas_come_from_hints_and_docstrings():
    def search(query: str, pages: list[int] | None = None):
        """Search the web.

        Args:
            query: What for.
        """

    def vague(query):
        pass

    [tool] = Toolbox((UserObject(search),)).describe()
    function = tool.schema["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Search the web.", ["query"])
    assert function["parameters"]["properties"]["pages"]["items"] == {"type": "integer"}
    for functions, message in (([vague], "no type hint"), ([search, search], "Two tools"), ([lambda: 0], "lambda")):
        with pytest.raises(UserError, match=message):
            Toolbox(tuple(map(UserObject, functions))).describe()
