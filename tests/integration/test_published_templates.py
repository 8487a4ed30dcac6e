"""Calls, thinking and turn boundaries under the published chat templates that TRL's package ships.

One template of each kind is tried. `ALL_TEMPLATES=1` tries them all, with more calls, which takes minutes.
"""

import asyncio
import functools
import os
import re
from importlib.util import find_spec
from os.path import commonprefix
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.agents import TOOLS
from tests.byte_tokenizer import byte_tokenizer
from tests.integration.test_conversations import QUESTION, Scripted
from tests.plans import tiny_plan
from verl_ext.core.task import Task
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.hosting.chat import ReplyRules, TurnRequest
from verl_ext.environments.preview import preview

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TRIES_ALL = bool(os.environ.get("ALL_TEMPLATES"))
KINDS = (
    *("llama3_1", "mistral_medium_3_5", "glm4moe", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4"),
    *("qwen3", "qwen3_5_think", "gptoss", "lfm2_2_5", "muse_spark", "inkling"),
)
PUBLISHED = [file.stem for file in sorted(FOLDER.glob("*.jinja")) if "training" not in file.stem]  # not TRL's edits
SOURCES = {name: (FOLDER / f"{name}.jinja").read_text() for name in (PUBLISHED if TRIES_ALL else KINDS)}
TEMPLATES = {name: source for name, source in SOURCES.items() if re.search(r"\barguments\b", source)}  # with calls
SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]")
ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eot|>",
    "<turn|>",
    "<|return|>",
    "<|observation|>",
    "</assistant>",
    "<|endoftext|>",
)
ENDS += ("<|content_model_end_sampling|>", "<｜end▁of▁sentence｜>", "<eos>")

TEXT = st.text(st.sampled_from("ab 1é中\n\"'\\{}[](),:=<>/"), max_size=12)
TEXTS = TEXT | st.sampled_from(["40213", "true", "[1]", '{"a": 1}', "</tool_call>", "<think>", " ", "1e5", "\n"])
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["a", "user name", "from", "k-1"])
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
PARAMETERS = {
    "text": ({"type": "string"}, TEXTS | st.sampled_from(["null", "None"])),
    "zip": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, TEXTS | st.none()),
    "from": ({"type": "integer", "nullable": True}, st.integers() | st.none()),
    "share": ({"type": "number"}, NUMBERS),
    "is-on": ({"type": "boolean"}, st.booleans()),
    "rows": ({"type": "array"}, st.lists(JSON, max_size=3)),
    "place": ({"$ref": "#/$defs/Place"}, st.dictionaries(KEYS, JSON, max_size=3)),
}
SCHEMA = {
    "type": "object",
    "properties": {name: schema | {"description": name} for name, (schema, _) in PARAMETERS.items()},
    "$defs": {"Place": {"type": "object"}},
}
NAMES = ("find", "find-all")
OFFERED = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": SCHEMA}} for name in NAMES
]
ARGUMENTS = st.fixed_dictionaries({}, optional={name: values for name, (_, values) in PARAMETERS.items()})


class Model:
    """A model that says what its template would write for a message."""

    def __init__(self, agent_settings, source, **tokenizer_fields):
        self.tokenizer = byte_tokenizer(source, {*SPECIAL.findall(source), *ENDS})
        vars(self.tokenizer).update(tokenizer_fields)
        self.renderer = ChatRenderer(agent_settings, self.tokenizer)
        own_ends = [end for end in (*ENDS, "<|user|>", "<|call|>", "<|tool_response>") if end in source + "<eos>"]
        self.renderer.end_token_ids = tuple(self.tokenizer.convert_tokens_to_ids(own_ends))
        self.prompt, prompt = self.renderer.template.encode([QUESTION], OFFERED)
        tokens = prompt.tokens
        self.task = Task(0, 0, tokens, self.prompt, "", "", {}, [QUESTION], OFFERED)

    def writes(self, *messages):
        """What follows the prompt, up to the token at which a model would stop."""
        whole = self.renderer.template.render_closed([QUESTION, *messages], OFFERED, dummy_turns=1)
        rest = whole[len(commonprefix([self.prompt, whole])) :]  # noqa: RUF071
        if not whole.startswith(self.prompt):  # The prompt opens or closes thinking that a finished turn lacks.
            shared = self.prompt[: len(whole) - len(rest)]
            rest = whole[max(shared.rfind(">"), shared.rfind("\n")) + 1 :]
            is_open = self.prompt.rstrip().endswith("<think>") and "</think>" not in rest
            rest = "</think>" * is_open + rest
        tokens = self.renderer.encode(rest)
        ends = [at for at, token in enumerate(tokens) if token in self.renderer.end_token_ids]
        return self.renderer.decode(tokens[: ends[0] + 1]) if ends else rest + "<|observation|>"

    def start(self, *replies):
        self.conversation = Conversation(self.renderer, self.task, Scripted(self.tokenizer, replies))
        return self

    def ask(self, messages=(QUESTION,), **options):
        return asyncio.run(self.conversation.ask(TurnRequest(list(messages), **options)))


@pytest.fixture(scope="module")
def agent_settings(agent_model):
    return tiny_plan(agent_model, TOOLS, "data.max_prompt_length=9000", "data.max_response_length=9000").agent


@pytest.fixture(scope="module")
def model_of(agent_settings):
    return functools.cache(lambda name: Model(agent_settings, TEMPLATES[name]))


def calling(*calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    tool_calls = [{"id": f"{at:09}", "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


def loses_something(name, arguments):
    """LFM2's templates put strings between quotes, and some escape nothing: two values may then give one text."""
    return name.startswith("lfm2") and any(re.search(r"[\"'\\]", v) for v in arguments.values() if isinstance(v, str))


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40 if TRIES_ALL else 8, deadline=None, derandomize=True, database=None)
@given(calls=st.lists(st.tuples(st.sampled_from(NAMES), ARGUMENTS), min_size=1, max_size=2))
def test_whatever_call_a_template_renders_is_parsed_back(model_of, name, calls):
    calls = [(tool, {} if loses_something(name, arguments) else arguments) for tool, arguments in calls]
    if name.startswith(("llama3", "gptoss")):  # one call a turn
        calls = calls[:1]
    model = model_of(name)
    exchange = model.start(model.writes(calling(*calls))).ask()
    assert [(call.name, call.arguments) for _, call in exchange.calls] == calls
    assert not exchange.content and not model.renderer.format_warning


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_result_follows_a_call_as_in_a_full_rendering(model_of, name):
    model, message = model_of(name), calling(("find", {"text": "Q7"}))
    first = model.start(model.writes(message), "b").ask()
    result = {"role": "tool", "name": "find", "tool_call_id": first.calls[0][0], "content": "481"}
    second = model.ask([*first.messages, result])
    whole = model.renderer.template.render([*first.messages, result], OFFERED)
    context = model.renderer.decode(second.turn.context()[0].tokens)
    context = context.replace("<eos><|im_end|>", "<|im_end|>")  # Olmo's template ends only its last turn with <eos>.
    assert second.parent is first and context.rpartition("Q7")[2] == whole.rpartition("Q7")[2]


@pytest.mark.parametrize(
    "name", [name for name, source in TEMPLATES.items() if re.search("reasoning|thinking", source)]
)
def test_thinking_is_set_apart(model_of, name):
    model, thought = model_of(name), "Perhaps 41"
    text = model.writes({"role": "assistant", "content": "42", "reasoning_content": thought, "thinking": thought})
    reply = model.start(text).ask().reply
    assert (reply.text.strip(), reply.reasoning_content) == ("42", thought if thought in text else "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_demanded_call_begins_as_the_template_writes_it(model_of, name):
    model = model_of(name)
    opening = model.renderer.call_format.call_opening("find")
    rest = model.renderer.call_format.write("find", {"from": 1}).removeprefix(opening)
    if name != "gptoss":  # Its template puts the recipient before the channel, and the model after it.
        assert "".join(opening.split()) in "".join(model.writes(calling(("find", {}))).split())
    exchange = model.start(*[rest + "<eos>"] * 2).ask(rules=ReplyRules(must_call=("find",)))
    assert [(call.name, call.arguments) for call in exchange.reply.tool_calls] == [("find", {"from": 1})]


def test_llamas_own_end_of_a_call_takes_the_place_of_the_templates(model_of):
    model = model_of("llama3_1").start('<|python_tag|>{"name": "find", "parameters": {}}<|eom_id|>', "b")
    model.renderer.end_token_ids += tuple(model.renderer.encode("<|eom_id|>"))
    second = model.ask([*model.ask().messages, {"role": "tool", "content": "481"}])
    assert "{}}<|eom_id|><|start_header_id|>ipython" in model.renderer.decode(second.turn.context()[0].tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_dry_run_shows_a_call_and_its_result(model_of, agent_settings, name):
    model = model_of(name)
    text, _, warning = asyncio.run(preview(agent_settings, model.tokenizer, model.task))
    assert re.search(r"⟦[^⟧]*find[^⟧]*⟧[^⟦]*12345", text) and not warning


STRANGE = (
    "{{ tools | length }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "@@{{ call.function.name }}!{{ call.function.arguments | tojson }}@!{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
DECLARATION = {
    "start_anchor": "assistant:",
    "fields": {
        "tool_calls": {
            "open_pattern": r"@@(?P<name>[\w-]+)!",
            "close": "@!",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<eos>", "content": "text"},
    },
}


def test_a_template_that_fails_on_calls_is_judged_by_its_source(agent_settings):
    failing = STRANGE.replace("@@", "{{ raise_exception('no') }}@@")
    assert "cannot be read" in Model(agent_settings, failing).renderer.format_warning
    model = Model(agent_settings, failing.replace("@@", "[TOOL_CALLS]"))
    assert model.start("[TOOL_CALLS]find[ARGS]{}<eos>").ask().reply.tool_calls and not model.renderer.format_warning


def test_an_unknown_format_is_read_by_the_tokenizers_declaration_or_else_reported(agent_settings):
    assert "cannot be read" in Model(agent_settings, STRANGE).renderer.format_warning
    model = Model(agent_settings, STRANGE, response_template=DECLARATION)
    model.start('So @@find!{"from": 1}@!<eos>', "@@find!{oops@!<eos>", '!{"from": 2}@!<eos>')
    first, broken, demanded = model.ask(), model.ask(), model.ask(rules=ReplyRules(must_call=("find",)))
    assert (first.content, first.reply.tool_calls[0].arguments) == ("So", {"from": 1})
    assert broken.calls[0][1].mistake == "malformed" and demanded.reply.tool_calls[0].arguments == {"from": 2}
    assert not model.renderer.format_warning
