"""What the real `openai` client gets from the endpoint, for a model whose replies are given."""

import asyncio
import json
import threading
from types import SimpleNamespace

import openai
import pydantic
import pytest

from tests.agents import TEMPLATE, TOOLS, call
from tests.byte_tokenizer import byte_tokenizer
from tests.integration.test_conversations import QUESTION, Scripted
from tests.plans import tiny_plan
from verl_ext.core.task import Task
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.endpoint import Endpoint
from verl_ext.environments.episode_function import _TurnSampler
from verl_ext.environments.hosting.chat import Chat

FUNCTIONS = [{"name": name, "parameters": {"type": "object"}} for name in ("add", "lookup")]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", "strict": True} | function for function in FUNCTIONS]
ADD, LOOKUP = call("add", x=1), call("lookup", user="ann")
THOUGHT = "[THINK]Perhaps 41[/THINK]"
NO_THINKING = TEMPLATE.replace(
    "(m.content.split('</think>')[-1] if loop.index0 < last.question else m.content)", "m.content"
)


class Place(pydantic.BaseModel):
    zip: str


@pytest.fixture(scope="module")
def server(agent_model):
    loop, endpoint = asyncio.new_event_loop(), Endpoint()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)

    wait(endpoint.start())
    settings = tiny_plan(agent_model, TOOLS, "data.max_prompt_length=300", "data.max_response_length=300").agent
    with openai.OpenAI(base_url=endpoint.url, api_key="none", max_retries=0) as client:
        yield SimpleNamespace(endpoint=endpoint, wait=wait, settings=settings, client=client)
    wait(endpoint.close())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def episode(server, request):
    def start(*replies, template=NO_THINKING, specials=("[THINK]", "[/THINK]")):
        tokenizer = byte_tokenizer(template, ["<end>", *specials])
        renderer = ChatRenderer(server.settings, tokenizer)
        renderer.end_token_ids = tuple(renderer.encode("<end>"))
        text, prompt = renderer.template.encode([QUESTION])
        tokens = prompt.tokens
        policy = Scripted(tokenizer, replies)
        conversation = Conversation(renderer, Task(0, 0, tokens, text, "", "", {}, [QUESTION]), policy)
        turns = _TurnSampler(conversation, session=None)
        serving = server.endpoint.serving(turns.for_endpoint)
        client = server.client.with_options(api_key=serving.__enter__())
        request.addfinalizer(lambda: serving.__exit__(None, None, None))

        def ask(messages=(QUESTION,), **options):
            return client.chat.completions.create(model="any", messages=list(messages), **options).choices[0]

        def segments():
            """The episode's text, with the trained tokens between ⟦ and ⟧."""
            conversation.conclude(0, 0)
            marked = [
                "".join(f"⟦{text}⟧" if trained else text for text, trained in pieces(segment))
                for segment in policy.episode.segments
            ]
            return [text.replace("⟧⟦", "") for text in marked]

        def pieces(segment):
            return zip((tokenizer.decode([token]) for token in segment.tokens), segment.trained, strict=True)

        chat = Chat([QUESTION], turns.for_chat, "", "")
        return SimpleNamespace(client=client, ask=ask, segments=segments, chat=chat, record=policy.episode)

    return start


def calls_of(choice):
    return [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]


def refusal(function, *arguments, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        function(*arguments, **options)
    return caught.value


def test_thinking_has_a_field_of_its_own_and_stays_in_the_segment(episode):
    talk = episode(f"{THOUGHT}42<end>", f"{THOUGHT}43<end>")
    message = talk.ask().message
    assert (message.reasoning_content, message.content) == ("Perhaps 41", "42")
    [first, _] = talk.client.chat.completions.create(
        model="any", messages=[QUESTION, {"role": "assistant", "content": "42"}, QUESTION], stream=True
    )
    assert (first.choices[0].delta.reasoning_content, first.choices[0].delta.content) == ("Perhaps 41", "43")
    [segment] = talk.segments()
    assert segment.count(f"⟦{THOUGHT}") == 2


def test_chat_generate_sets_thinking_apart_and_notices_its_removal(episode, server):
    talk = episode(f"{THOUGHT}42<end>", "a<end>", "b<end>")
    reply = server.wait(talk.chat.generate())
    assert (reply.reasoning_content, reply.text) == ("Perhaps 41", "42")
    assert talk.chat.messages[-1] == {"role": "assistant", "content": "42", "reasoning_content": "Perhaps 41"}
    talk.chat.add("user", "more")
    server.wait(talk.chat.generate())
    talk.chat.messages[1] = {"role": "assistant", "content": "42"}
    talk.chat.add("user", "more")
    server.wait(talk.chat.generate())
    assert ["41" in segment for segment in talk.segments()] == [True, False]


def test_tags_that_only_a_prompt_asks_for_stay_in_the_text(episode):
    assert episode("<reasoning>a</reasoning>42<end>").ask().message.content == "<reasoning>a</reasoning>42"


def test_a_required_call_is_begun_for_the_model_and_that_is_not_trained(episode):
    talk = episode('lookup", "arguments": {"user": "ann"}}</tool_call><end>', "481<end>", specials=())
    choice = talk.ask(tools=CHAT_TOOLS, tool_choice="required")
    assert (calls_of(choice), choice.finish_reason) == ([("lookup", '{"user": "ann"}')], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "481"}
    talk.ask([QUESTION, choice.message, result], tools=CHAT_TOOLS)
    [segment] = talk.segments()
    assert 'assistant:<tool_call>\n{"name": "⟦lookup", ' in segment and segment.endswith("assistant:⟦481<end>⟧")


def test_a_required_call_names_an_offered_tool_even_if_the_model_does_not(episode):
    talk = episode('look_up", "arguments": {}}</tool_call><end>', " {oops<end>", "b<end>", specials=())
    choice = talk.ask(tools=CHAT_TOOLS, tool_choice="required")
    assert calls_of(choice) == [("lookup", "{oops")] and choice.message.content is None
    talk.ask([QUESTION, choice.message, {"role": "tool", "content": "bad JSON"}], tools=CHAT_TOOLS)
    [segment] = talk.segments()
    assert '"lookup", "arguments":⟦ {oops' in segment and "look_up" not in segment
    assert talk.record.activity.failures == {"malformed": 1}


@pytest.mark.parametrize("is_opened_by_the_prompt", [False, True])
def test_a_model_thinks_before_a_named_call(episode, is_opened_by_the_prompt):
    replies = ["hm[/THINK]", ' {"x": 1}}</tool_call>' + LOOKUP + ADD + "<end>"]
    if is_opened_by_the_prompt:
        talk = episode(*replies, template=NO_THINKING.replace("assistant:{%", "assistant:[THINK]{%"))
    else:
        talk = episode("[THINK]a trial", *replies)
    choice = talk.ask(tools=CHAT_TOOLS, tool_choice={"type": "function", "function": {"name": "add"}})
    assert (calls_of(choice), choice.message.reasoning_content) == ([("add", '{"x": 1}')], "hm")
    [segment] = talk.segments()
    assert 'assistant:[THINK]⟦hm[/THINK]⟧\n\n<tool_call>\n{"name": "add", "arguments":⟦ {"x"' in segment


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["add", "lookup"]),
        ({"tool_choice": "none"}, []),
        ({"parallel_tool_calls": False}, ["add"]),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT_TOOLS[1:]}}},
            ["lookup"],
        ),
    ],
)
def test_calls_that_the_request_rules_out_are_not_passed_on(episode, options, names):
    assert [name for name, _ in calls_of(episode(f"{ADD}{LOOKUP}<end>").ask(tools=CHAT_TOOLS, **options))] == names


def test_a_response_format_is_met_or_refused(episode):
    talk = episode(
        '"zip": "40213"}<end>', '"zip": 1}<end>', "oops<end>", '```json\n{"zip": "1"}\n```<end>', specials=()
    )
    parse = talk.client.chat.completions.parse
    assert parse(model="any", messages=[QUESTION], response_format=Place).choices[0].message.parsed.zip == "40213"
    error = refusal(talk.client.responses.parse, model="any", input="zip?", text_format=Place)
    assert (error.code, error.body["failed_generation"]) == ("json_validate_failed", '{"zip": 1}')
    assert refusal(talk.ask, response_format={"type": "json_object"}).code == "json_validate_failed"
    with_tools = talk.ask(response_format={"type": "json_object"}, tools=CHAT_TOOLS)
    assert json.loads(with_tools.message.content) == {"zip": "1"}
    segments = talk.segments()
    assert len(segments) == 4 and all("with this schema" in segment for segment in segments)
    assert sum('assistant:{⟦"zip"' in segment for segment in segments) == 2


@pytest.mark.parametrize("words", [150, 100_000])
def test_a_request_that_is_too_long_may_be_shortened(episode, words):
    talk, long = episode("42<end>"), "word " * words
    error = refusal(talk.ask, [{"role": "user", "content": long}])
    assert error.code == "context_length_exceeded" and "maximum context length is 600 tokens" in error.message
    assert refusal(talk.client.responses.create, model="any", input=long).code == "context_length_exceeded"
    assert talk.ask().message.content == "42" and len(talk.segments()) == 1 and talk.record.end == "stop"


def test_a_history_that_outgrows_the_limit_ends_the_episode_there(episode):
    talk = episode("42<end>")
    messages = [QUESTION, talk.ask().message, {"role": "user", "content": "word " * 60}]
    assert refusal(talk.ask, messages).code == "context_length_exceeded"
    assert len(talk.segments()) == 1 and talk.record.end == "length"


@pytest.mark.parametrize("way", ["items", "previous_response_id", "references", "stream"])
def test_the_responses_api_goes_on_in_one_segment(episode, way):
    talk = episode(f"{THOUGHT}So{ADD}{LOOKUP}<end>", "481<end>")

    def respond(**options):
        options |= {"model": "any", "instructions": "be brief", "tools": FLAT_TOOLS}
        if way != "stream":
            response = talk.client.responses.create(**options)
            return type(response).model_validate(response.to_dict())  # The client itself checks no field.
        with talk.client.responses.stream(**options) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert text == stream.get_final_response().output_text
            return stream.get_final_response()

    first = respond(input="code?")
    thinking, _, *calls = first.output
    assert (thinking.content[0].text, first.output_text, first.status) == ("Perhaps 41", "So", "completed")
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [
        ("add", {"x": 1}),
        ("lookup", {"user": "ann"}),
    ]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": each.name} for each in calls]
    if way == "previous_response_id":
        second = respond(input=results, previous_response_id=first.id)
    else:
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        second = respond(input=[QUESTION, *(references if way == "references" else first.output), *results])
    assert second.output_text == "481" and second.usage.output_tokens == 4
    [segment] = talk.segments()
    assert "system:be brief" in segment and segment.endswith("tool:add<end>\ntool:lookup<end>\nassistant:⟦481<end>⟧")


@pytest.mark.parametrize(
    ("api", "options", "param"),
    [
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ("chat", {"tools": CHAT_TOOLS, "tool_choice": "any"}, "tool_choice"),
        ("chat", {"tools": [{"type": "function", "function": {"name": "x", "parameters": 3}}]}, "tools"),
        ("chat", {"functions": FUNCTIONS}, "functions"),
        ("chat", {"response_format": {"type": "grammar"}}, "response_format"),
        (
            "chat",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"input": [{"type": "computer_call"}]}, "input"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, None),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(episode, api, options, param):
    talk = episode()
    if api == "chat":
        assert refusal(talk.ask, **options).param == param
    else:
        assert refusal(talk.client.responses.create, **{"model": "any", "input": "code?"} | options).param == param


def test_an_agent_is_told_once_that_its_tools_are_lost(episode, caplog):
    template = NO_THINKING.replace("'<tool_call>' + {'name'", "'@' + {'tool'").replace("if tools", "if false")
    talk = episode("a<end>", "b<end>", template=template)
    talk.ask(tools=CHAT_TOOLS), talk.ask(tools=CHAT_TOOLS)
    assert caplog.text.count("cannot be read") == caplog.text.count("ignores `tools=`") == 1
