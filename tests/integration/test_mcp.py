"""Tools from real MCP servers, which really hang and die."""

import asyncio
import json
import os
import re
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.agents import CODE, TOOLS, agent_settings, dumped, said
from tests.commands import assert_identical
from tests.plans import tiny_plan
from tests.servers import free_port, opened, request, serving, started
from tests.task import metrics_of
from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure
from verl_ext.processes.tree import is_alive
from verl_ext.tools.mcp.provider import mcp_servers

SERVER = CODE / "mcp_server.py"
SECRET = "s3cret-in-the-file"
FEW = "data.train_batch_size=1", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"


def write_config(folder, **servers):
    (path := folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return str(path)


def stdio_config(folder):
    env = {"CONTROL": str(folder), "SERVICE_TOKEN": SECRET}
    return write_config(folder, local={"command": "python", "args": [str(SERVER)], "env": env})


@contextmanager
def http_server(folder, kind="mcp"):
    port = free_port()
    entry = {"url": f"http://127.0.0.1:{port}/{kind}", "headers": {"Authorization": "Bearer s3cret-header"}}
    with serving([sys.executable, SERVER, port, kind], port, env=os.environ | {"CONTROL": str(folder)}) as process:
        yield process, entry


def server_processes(folder):
    """Return how many were started, and those that still run."""
    pids = list(map(int, (folder / "started").read_text().split()))
    return len(pids), [pid for pid in pids if psutil.pid_exists(pid) and is_alive(psutil.Process(pid))]


def test_each_episode_has_its_own_server_and_a_record_replays_without_any(lab, agent_model, tmp_path):
    config = stdio_config(tmp_path)
    chosen = f"rollout.agent.mcp_config={config}", "rollout.agent.mcp_tools=[local/c*]", "rollout.n=6"
    settings = agent_settings(agent_model, *chosen, *FEW, "trainer.record_episodes=true", "trainer.seed=0")
    first = lab.run(*settings)
    lines, callers = dumped(first), 0
    assert len(metrics_of(first)) == 2 and "tools: count<end>" in lines[0]["prompt"]
    for line in lines:
        calls = [call for turn in said([line], "assistant")[:-1] for call in turn.get("calls", ())]
        amounts = [call["arguments"]["by"] for call in calls if call["name"] == "count"]
        totals = [int(turn["text"]) for turn in said([line], "tool") if "error" not in turn]
        assert totals == [sum(amounts[: number + 1]) for number in range(len(amounts))]
        callers += bool(totals)
    assert callers > 1 and server_processes(tmp_path)[0] == 1 + callers
    assert not any(SECRET.encode() in file.read_bytes() for file in first.rglob("*") if file.is_file())
    (tmp_path / "mcp.json").unlink()
    assert_identical(first, lab.run(*settings, f"trainer.replay_episodes={first}"))
    assert server_processes(tmp_path) == (1 + callers, [])


def test_the_key_mcp_stateless_has_episodes_share_a_server(lab, agent_model, tmp_path):
    keys = f"rollout.agent.mcp_config={stdio_config(tmp_path)}", "rollout.agent.mcp_stateless=local", "rollout.n=12"
    one_at_a_time = "rollout.agent.max_concurrency=1", "trainer.total_training_steps=1"
    lines = dumped(lab.run(*agent_settings(agent_model, *keys, *one_at_a_time, *FEW)))
    callers = [line for line in lines if any("error" not in turn for turn in said([line], "tool"))]
    assert len(callers) > 1 and server_processes(tmp_path)[0] == 2  # The first is asked only for its tools.


def test_a_stateless_server_is_reused_and_replaced_when_it_hangs_or_dies(tmp_path, monkeypatch):
    monkeypatch.setenv("UNLISTED_API_KEY", "not-for-the-server")
    [provider] = mcp_servers(stdio_config(tmp_path), [], ["local"], timeout_s=1.0)

    async def lookup(user):
        async with opened(provider) as session:
            assert session.can_repeat(request("lookup"))
            return await session.call(request("lookup", user=user))

    async def scenario():
        async with started(provider):
            assert [(await lookup("a" * n)).text for n in range(1, 21)] == [str(97 * n) for n in range(1, 21)]
            assert server_processes(tmp_path)[0] == 2
            assert (await lookup("key")).text == "(hidden) None"
            assert (await lookup("photo")).text == "first\n[image that cannot be shown]\n" + "x" * 2**21
            assert (await lookup("\ud800")).text == str(ord("?"))
            assert "not today" in (await lookup("refused")).text
            error = await lookup("nobody")
            assert (error.text, error.mistake) == ("Error executing tool 'lookup': no such user", "tool_error")
            for fault, message in (("hang", "took more than 1 s"), ("die", r"giving up with \(hidden\)")):
                (tmp_path / f"{fault}-once").touch()
                with pytest.raises(Failure) as caught:
                    await lookup("a")
                assert caught.value.retryable and not caught.value.outage
                assert re.search(message, caught.value.message) and not server_processes(tmp_path)[1]
            assert {result.text for result in await asyncio.gather(*map(lookup, "a" * 30))} == {"97"}

    asyncio.run(scenario())
    count, alive = server_processes(tmp_path)
    assert count <= 6 and not alive


@pytest.mark.parametrize("kind", ["mcp", "sse"])
def test_over_http_a_busy_or_dead_server_is_an_outage(tmp_path, kind, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")

    async def failure_of(provider, before_call=lambda: None):
        with pytest.raises(Failure) as caught:
            async with opened(provider) as session:
                before_call()
                await session.call(request("lookup", user="a"))
        return caught.value

    async def scenario(entry):
        [provider] = mcp_servers(write_config(tmp_path, web=entry), [], [], timeout_s=10)
        [stranger] = mcp_servers(write_config(tmp_path, web=entry | {"headers": {}}), [], [], timeout_s=10)
        refused = await failure_of(stranger)
        assert "401" in refused.message and not refused.outage
        async with started(provider):
            async with opened(provider) as session:
                assert (await session.call(request("lookup", user="a"))).text == "97"
                assert (await session.call(request("lookup"))).mistake == "tool_error"
            busy = await failure_of(provider, (tmp_path / "busy-once").touch)
            assert busy.outage and busy.retryable and busy.retry_after_s == 7
            assert (await failure_of(provider, (tmp_path / "die").touch)).outage
            assert (await failure_of(provider)).outage

    with http_server(tmp_path, kind) as (_, entry):
        asyncio.run(scenario(entry))


def test_servers_and_functions_combine_unless_their_names_clash(lab, agent_model, tmp_path):
    (tool := tmp_path / "my_tools.py").write_text("def count(by: int):\n    return -by\n")
    with http_server(tmp_path) as (_, entry):
        config = f"rollout.agent.mcp_config={write_config(tmp_path, web=entry)}"
        with pytest.raises(UserError, match=r"Two tools are named '\w+'. Your code has one. The MCP server 'web'"):
            tiny_plan(agent_model, config, TOOLS).agent  # noqa: B018
        with pytest.raises(UserError, match=r"has no tool 'find'.*It has: count, lookup"):
            tiny_plan(agent_model, config, "rollout.agent.mcp_tools=[web/find]").agent  # noqa: B018
        both = config, "rollout.agent.mcp_tools=[web/lookup]", f"rollout.multi_turn.function_tool_path={tool}"
        few = *FEW, "rollout.n=12", "trainer.total_training_steps=1", "rollout.agent.max_processes=2"
        results = said(dumped(lab.run(*agent_settings(agent_model, *both, *few))), "tool")
    signs = {(turn["name"], int(turn["text"]) > 0) for turn in results if "error" not in turn}
    assert signs == {("count", False), ("lookup", True)}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"command": "no-such-command"}, "'bad' cannot be started.*no-such-command"),
        ({"command": "sh", "args": ["-c", "echo no $DB_PASS >&2"], "env": {"DB_PASS": SECRET}}, r"\nno \(hidden\)"),
        ({"url": "http://me:s3cret-login@127.0.0.1:PORT/mcp"}, "'bad' is down"),
    ],
)
def test_a_server_that_does_not_work_is_refused_at_the_start(tmp_path, entry, message):
    entry = json.loads(json.dumps(entry).replace("PORT", str(free_port())))
    with pytest.raises(UserError, match=message) as caught:
        tiny_plan("model", f"rollout.agent.mcp_config={write_config(tmp_path, bad=entry)}").agent  # noqa: B018
    assert "s3cret" not in str(caught.value)
