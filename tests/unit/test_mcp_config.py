import json

import pytest

from verl_ext.core import redaction
from verl_ext.core.errors import UserError
from verl_ext.tools.mcp.config import read_mcp_config


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_known", {})

    def read_one(entry, key="mcpServers"):
        (tmp_path / "mcp.json").write_text(json.dumps({key: {"one": entry, "off": {"disabled": True}}}))
        [server] = read_mcp_config(str(tmp_path / "mcp.json"))
        return server

    return read_one


def test_variables_are_filled_in_and_a_script_is_found_beside_the_file(read, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CITY", "Lisbon")
    (tmp_path / "tool.py").write_text("1")
    arguments = ["tool.py", "${CITY}", "${env:CITY}", "${UNSET_NAME:-x}", 3]
    server = read({"command": "python", "args": arguments, "autoApprove": []}, key="servers")
    assert server.command == ["python", "tool.py", "Lisbon", "Lisbon", "x", "3"] and server.cwd == str(tmp_path)
    assert "no effect: autoApprove" in caplog.text
    assert not server.secrets and "Lisbon" not in redaction.redacted("in Lisbon") + repr(server.identity)
    (tmp_path / "tool.py").write_text("2")
    assert read({"command": "python", "args": arguments}).identity != server.identity


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"BRAVE_API_KEY": "SECRET"}},
        {"command": "x", "env": {"DATABASE": "postgres://me:SECRET@127.0.0.1/db"}},
        {"command": "x", "args": ["--access-token", "SECRET"]},
        {"command": "x", "args": ["--api-key=SECRET"]},
        {"command": "x", "args": ["--header", "Authorization: Bearer SECRET"]},
        {"url": "http://127.0.0.1/mcp?api_key=SECRET"},
        {"serverUrl": "http://127.0.0.1/mcp", "headers": {"Authorization": "Bearer SECRET"}},
    ],
)
def test_a_secret_is_hidden_and_may_be_changed(read, entry):
    one, other = (read(json.loads(json.dumps(entry).replace("SECRET", key))) for key in ("abc123xyz", "def456uvw"))
    assert "abc123xyz" in one.secrets and redaction.redacted("it is abc123xyz") == "it is (hidden)"
    assert one.identity == other.identity and "abc123xyz" not in repr(one)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({}, "either a `command`"),
        ({"type": "stdio", "url": "http://127.0.0.1"}, "either a `command`"),
        ({"command": "x", "args": "--api-key abc123xyz"}, "key args: Input should be a valid list.$"),
        ({"command": "x", "env": {"KEY": "${UNSET_NAME}"}}, "variable UNSET_NAME, which is not set"),
        ({"url": "127.0.0.1:80"}, "must begin with http"),
        ({"disabled": True}, "no server that is enabled"),
        ("x", "lists no MCP servers"),
    ],
)
def test_a_bad_entry_gets_a_message(read, entry, message):
    with pytest.raises(UserError, match=message):
        read(entry)
