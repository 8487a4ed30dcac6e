"""The harness of a taskset that brings none: a chat in which the model may call the taskset's tools, and no others.

verifiers' `null` harness does the same, but installs packages on its first use and starts a Python for each episode.
This one runs in the episode's process.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf
from openai import APIStatusError, AsyncOpenAI, omit
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.compaction import bound_tool_message, is_context_overflow
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

__all__ = ["ChatHarness"]  # verifiers looks for a module's harness here.


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """Asks the model, and runs its calls, until it answers without one."""

    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: dict[str, str], data: Any
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            client = AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, max_retries=0)
            await stack.enter_async_context(client)
            try:
                await _chat(client, ctx.model, messages, *await connect_mcp({"mcpServers": servers}, stack))
            except APIStatusError as error:  # That is also how verifiers ends an episode at one of its own limits.
                if not is_context_overflow(error):
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=str(error))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def _chat(client: Any, model: str, messages: list[Any], tools: list[Any], owners: Any, connections: Any) -> None:
    while True:
        completion = await client.chat.completions.create(model=model, messages=messages, tools=tools or omit)
        reply = completion.choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not reply.tool_calls:
            return
        for call in reply.tool_calls:
            name = call.function.name
            if name in owners:  # The policy's endpoint passes on only calls whose arguments are a JSON object.
                content = await call_mcp(connections, owners, name, json.loads(call.function.arguments))
            else:
                content = f"Error: there is no tool '{name}'."
            result = {"role": "tool", "tool_call_id": call.id, "name": name, "content": content}
            messages.append(bound_tool_message(result))
