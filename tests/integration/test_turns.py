"""What the model reads between its turns: ends of turn, a row's variables, and roles that a template does not know."""

import asyncio

import pytest

from tests.agents import TEMPLATE, TOOLS, call, dumped
from tests.data_files import chat, write
from tests.integration.test_conversations import ONE_STEP, QUESTION, Scripted, result
from tests.integration.test_reward_model import alone, judged_by, save_judge
from tests.plans import tiny_plan
from tests.tiny import tiny_tokenizer
from verl_ext.core.task import Task
from verl_ext.data.cells import BadRow
from verl_ext.environments.calls import FORMATS
from verl_ext.environments.chat_renderer import ChatRenderer
from verl_ext.environments.conversation import Conversation
from verl_ext.environments.hosting.chat import TurnRequest
from verl_ext.environments.preview import preview
from verl_ext.rewards.model import RewardModel

DEVELOPER = {"role": "developer", "content": "be brief"}


def template(end="<end>\n", among="messages", before="", opening=""):
    loop = f"{{% for m in {among} %}}{{{{ m.role + ':' + m.content + {end!r} }}}}{{% endfor %}}"
    return f"{before}{loop}{{% if add_generation_prompt %}}assistant:{opening}{{% endif %}}"


class Talk:
    """An episode whose replies are given."""

    def __init__(self, model, source, *replies, variables=None, settings=()):
        self.tokenizer = tiny_tokenizer(source)
        self.tokenizer.add_tokens(["<a>", "<b>", "z\n", "z?"])
        self.tokenizer.add_tokens(list('<>/_="{},'))
        self.renderer = ChatRenderer(tiny_plan(model, TOOLS, *settings).agent, self.tokenizer)
        text, prompt = self.renderer.template.encode([QUESTION], None, variables)
        tokens = prompt.tokens
        self.task = Task(0, 0, tokens, text, "", "", {}, [QUESTION], template_variables=variables or {})
        self.conversation = Conversation(self.renderer, self.task, Scripted(self.tokenizer, replies))

    def ask(self, messages, **options):
        return asyncio.run(self.conversation.ask(TurnRequest(messages), **options))

    def context(self, exchange):
        return self.tokenizer.decode(exchange.turn.context()[0].tokens)


@pytest.mark.parametrize("parses_calls", [True, False])
@pytest.mark.parametrize("news", [QUESTION, result("7")])
@pytest.mark.parametrize(
    ("end", "sampled"),
    [
        ("<a>\n", "<a>"),
        ("<a>\n", "<a>\n"),
        ("<end>\n", "<end>\n"),
        ("<a><b>\n", "<a>"),
        ("<a><b>\n", "<a><b>"),
        ("<a><end>", "<a><end>"),
        ("\nover\n", "\nover"),
        (" xyz\n\n", " xyz\n"),
        ("\n", "\n"),
    ],
)
def test_a_sampled_end_of_turn_stands_once(agent_model, end, sampled, news, parses_calls):
    talk = Talk(agent_model, template(end), f"42{sampled}", "b", "c")
    first = talk.ask([QUESTION], parses_calls=parses_calls)
    expected = f"user:code?{end}assistant:42{end}{news['role']}:{news['content']}{end}assistant:"
    assert talk.context(talk.ask([*first.messages, news])) == expected
    rewritten = talk.ask([*chat("other"), first.messages[-1], news])
    assert talk.context(rewritten) == expected.replace("code?", "other", 1)
    assert first.reply.text == first.content == "42"


@pytest.mark.parametrize(
    ("end", "sampled", "between"),
    [
        ("<a>\n", "\n", "\n<a>\n"),
        ("<a>\n", "<", "<<a>\n"),
        ("<a>\n", "<eos>", "<eos><a>\n"),
        ("\n<a>\n", "<a>", "<a>\n"),
        ("<a><b>\n", "<b>", "<b>\n"),
        ("xyz\n", "xyz?", "xyz?\n"),
        ("<a>\n", "<a>\nuser:", "<a>\n"),
    ],
)
def test_other_stops_leave_one_whole_end(agent_model, end, sampled, between):
    talk = Talk(agent_model, template(end), f"42{sampled}", "b")
    second = talk.ask([*talk.ask([QUESTION]).messages, QUESTION])
    assert talk.context(second) == f"user:code?{end}assistant:42{between}user:code?{end}assistant:"


@pytest.mark.parametrize("setting", ["rollout.stop=['<a>']", "rollout.stop_token_ids=[45]"])
def test_the_preview_ends_turns_as_the_run_does(agent_model, setting):
    talk = Talk(agent_model, template("<a>\n"), settings=[setting])
    assert talk.tokenizer.encode("<a>") == [45]
    assert "<a>⟧\ntool:12345<a>\n" in asyncio.run(preview(talk.renderer.settings, talk.tokenizer, talk.task)).text


def test_a_rows_variables_hold_in_every_turn_and_context(agent_model):
    source = template(opening="{{ 'quick:' if enable_thinking is false }}")
    talk = Talk(agent_model, source, "a<end>", "b<end>", "c<end>", variables={"enable_thinking": False})
    first = talk.ask([QUESTION])
    for exchange in (first, talk.ask([*first.messages, result("7")]), talk.ask(chat("other"))):
        assert talk.context(exchange).endswith("assistant:quick:")


def test_a_later_developer_message_is_shown_or_refused(agent_model):
    def second(source):
        talk = Talk(agent_model, source, "a<end>", "b")
        exchange = talk.ask([*talk.ask([QUESTION]).messages, DEVELOPER, QUESTION])
        return talk.context(exchange), exchange.parent is not None

    text, may_continue = second(template(among="messages if m.role in ['system', 'user', 'assistant']"))
    assert "a<end>\nsystem:be brief<end>\n" in text and may_continue
    hoisted = "{{ messages | selectattr('role', '==', 'system') | join(' ', 'content') }}"
    text, may_continue = second(template(among="messages if m.role != 'system'", before=hoisted))
    assert text.startswith("be briefuser:") and not may_continue
    with pytest.raises(BadRow, match="system or developer message that is not the first"):
        second(template(among="messages if m.role != 'system'"))


def test_calls_stay_in_a_rewritten_context_whose_template_knows_none(agent_model):
    talk = Talk(agent_model, template(), call("lookup", user="ann") + "<end>", "b")
    second = talk.ask([*chat("other"), talk.ask([QUESTION]).messages[-1], result("7")])
    assert f"assistant:{FORMATS['hermes'].write('lookup', {'user': 'ann'})}<end>\ntool:7" in talk.context(second)


@pytest.mark.parametrize("written", ["qwen3_coder", "hermes"])
def test_calls_are_read_as_the_template_writes_them(agent_model, written):
    as_tags = "'<function=' + call.function.name + '><parameter=x>' + call.function.arguments.x"
    source = TEMPLATE.replace("{'name': call.function.name, 'arguments': call.function.arguments} | tojson", as_tags)
    talk = Talk(agent_model, source, FORMATS[written].write("lookup", {"user": "ann"}) + "<end>")
    assert [(one.name, one.arguments) for one in talk.ask([QUESTION]).reply.tool_calls] == [("lookup", {"user": "ann"})]


def test_a_reward_model_sees_variables_and_every_message(tmp_path):
    def read(source):
        (tokenizer := tiny_tokenizer(source)).save_pretrained(tmp_path)
        judge = RewardModel(tiny_plan("none", *judged_by(tmp_path)).reward_model)
        messages = [DEVELOPER, QUESTION, answer, result("7"), answer]
        return tokenizer.decode(judge.encode(messages, {"tone": "dry ", "add_generation_prompt": True})["input_ids"])

    save_judge(tmp_path)
    answer = {"role": "assistant", "content": "a"}
    assert read(template(" ", before="{{ tone }}")) == "dry system:be brief user:code? assistant:a tool:7 assistant:a "
    dialogue = template(" ", among="messages if m.role in ['user', 'assistant']")
    assert read(dialogue) == "user:be brief\n\ncode? assistant:a user:7 assistant:a "


def test_a_run_gives_a_rows_variables_to_the_reward_model(lab, tmp_path):
    model = save_judge(judge := tmp_path / "judge")
    tiny_tokenizer(template(before="{{ tone }}", end=" ")).save_pretrained(judge)
    rows = [{"question": "go", "answer": "1", "chat_template_kwargs": {"tone": tone}} for tone in ("dry ", "warm ")]
    data = f"data.train_files={write(tmp_path / 'rows.jsonl', rows)}", "data.train_batch_size=2", *ONE_STEP
    lines = dumped(lab.run(*judged_by(judge), *data))
    assert {line["row"] for line in lines} == {0, 1}
    for line in lines:
        text = f"{rows[line['row']]['chat_template_kwargs']['tone']}user:go assistant:{line['response']} "
        assert line["extras"]["reward_model/score"] == pytest.approx(alone(model, text), abs=1e-5)
