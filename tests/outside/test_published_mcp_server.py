"""mcp-server-time, which the makers of MCP publish, over stdio."""

import json

from tests.agents import TEMPLATE, agent_settings, call, dumped, said
from tests.task import metrics_of
from tests.tiny import tiny_model, tiny_tokenizer


def test_its_tool_trains_two_steps(lab, tmp_path):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    tokenizer = tiny_tokenizer(TEMPLATE)
    tokenizer.add_tokens([call("convert_time", time=f"{hour}:00", **zones) for hour in range(10, 30)])
    tokenizer.save_pretrained(model := tmp_path / "model")
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(model)
    server = {"command": "mcp-server-time", "args": ["--local-timezone", "UTC"]}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"time": server}}))
    keys = f"rollout.agent.mcp_config={config}", "rollout.agent.mcp_stateless=time", "data.max_response_length=900"
    few = "data.train_batch_size=2", "algorithm.filter_groups.enable=false", "data.val_max_samples=0"
    run_dir = lab.run(*agent_settings(model, *keys, *few, "rollout.multi_turn.max_assistant_turns=2"))
    lines = dumped(run_dir)
    assert len(metrics_of(run_dir)) == 2 and "tools: convert_time get_current_time<end>" in lines[0]["prompt"]
    results = said(lines, "tool")
    assert {json.loads(turn["text"])["time_difference"] for turn in results if "error" not in turn} == {"+9.0h"}
    assert any("Invalid time format" in turn["text"] for turn in results)
