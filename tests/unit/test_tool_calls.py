import pytest

from verl_ext.core.errors import UserError
from verl_ext.environments.calls import parse_reply, write_call
from verl_ext.environments.tool_loop import shortened
from verl_ext.user_code import UserObject
from verl_ext.user_code.tools import Toolbox

GOOD = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
F = "f", {"x": 1}
TYPES = {"x": "integer", "text": "string", "flag": "boolean", "items": "array"}
SCHEMAS = {"f": {"properties": {name: {"type": kind} for name, kind in TYPES.items()}}}
HARMONY = "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>"


def found(call_format, text, is_cut=False, is_thinking=False):
    reading = parse_reply(call_format, text, SCHEMAS, is_cut, is_thinking)
    return [call.mistake or (call.name, call.arguments) for call in reading.calls], reading.calls_in_thinking


@pytest.mark.parametrize("call_format", ["hermes", "qwen3_coder", "gpt-oss"])
def test_a_call_is_read_back_and_never_run_when_cut(call_format):
    text = write_call(call_format, *F)
    assert found(call_format, text) == found(call_format, text, is_cut=True) == ([F], 0)
    assert found(call_format, text[:-3], is_cut=True) == (["cut_off"], 0)
    assert found(call_format, "It is 42.") == ([], 0)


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
    assert found("qwen3_coder", GOOD) == (["malformed"], 0)


def test_gpt_oss_reads_calls_outside_the_analysis_channel():
    thought = f"<|channel|>analysis<|message|>say to=functions.f<|end|>{HARMONY}"
    assert found("gpt-oss", thought + '{"x": 1}<|call|>') == ([F], 1)
    assert found("gpt-oss", ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}<|call|>') == ([F], 0)
    assert found("gpt-oss", HARMONY + "{x<|call|>") == (["malformed"], 0)
    text = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"
    assert parse_reply("gpt-oss", text, {}, False, False).content == "42"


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
