"""A tiny random model that calls tools, because whole calls are among its tokens."""

import json
from pathlib import Path

from tests.tiny import tiny_model, tiny_tokenizer

CODE = Path(__file__).with_name("agent_code")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


WORDS = [
    *(call("lookup", user=user) for user in ("ann", "bob", "cy", "dee", "ed", "flo", "gus", "hal", "nobody")),
    *(call("count", by=by) for by in range(1, 6)),
    call("python", code="print(6 * 7)"),
    call("add", a=1, b=2),
    call("lookup", user=3),
    "<tool_call>{oops}</tool_call>",
    "<tool_call>",
    "<think>",
    "</think>",
]
# Like Qwen3's, it lists the tools, and drops the thinking of turns before the user's last.
TEMPLATE = """
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{{- '<bos>' }}
{%- if tools %}{{ 'tools:' }}{% for tool in tools %} {{ tool.function.name }}{% endfor %}{{ '<end>\\n' }}{% endif %}
{%- for m in messages %}
{{- m.role + ':' + (m.content.split('</think>')[-1] if loop.index0 < last.question else m.content) }}
{%- for call in m.tool_calls or [] %}
{{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}
{%- endfor %}{{ '<end>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}assistant:{% endif %}"""


def save_agent(folder, family="llama", **changes):
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(folder)
    tiny_model(family, vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    return str(folder)


def agent_settings(model, *settings):
    return [
        f"model.path={model}",
        "data.max_prompt_length=80",
        "data.max_response_length=200",
        "rollout.multi_turn.max_turn_tokens=4",
        "rollout.multi_turn.max_assistant_turns=3",
        f"reward.custom_reward_function.path={CODE}/reward.py",
        "algorithm.filter_groups.metric=score",
        *settings,
    ]


TOOLS = f"rollout.multi_turn.function_tool_path={CODE}/tools.py"


def function(name):
    return f"rollout.agent.function={CODE}/functions.py:{name}"


def dumped(run_dir, folder="rollouts"):
    files = sorted(Path(run_dir, folder).glob("*.jsonl"))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def said(lines, role):
    return [turn for line in lines for turn in line["turns"] if turn["role"] == role]
