"""Asking a run's tool servers for their tools, before any worker starts."""

import asyncio
import logging
from collections.abc import Sequence

from verl_ext.core.errors import UserError
from verl_ext.core.outages import Failure
from verl_ext.system.concurrency import run_sync, together
from verl_ext.tools.base import ToolServer
from verl_ext.user_code.tools import ToolDescription

logger = logging.getLogger(__name__)
_SILENT_S = 5.0


def discover_tools(servers: Sequence[ToolServer], user_tools: list[ToolDescription]) -> list[ToolDescription]:
    """Return the user's own tools, and then the servers'. A server that fails, or a name in use, is a `UserError`."""
    if servers:
        run_sync(together(map(_discover, servers)))
    owners = {tool.name: "Your code" for tool in user_tools}
    for server in servers:
        for tool in server.tools:
            if tool.name in owners:
                raise UserError(
                    f"Two tools are named '{tool.name}'. {owners[tool.name]} has one. {server.name} has the other. "
                    "Rename one, or list the MCP tools to offer, as in "
                    "'actor_rollout_ref.rollout.agent.mcp_tools=[SERVER/TOOL,OTHER_SERVER/*]'."
                )
            owners[tool.name] = server.name
    return user_tools + [tool for server in servers for tool in server.tools]


async def _discover(server: ToolServer) -> None:
    notice = asyncio.get_running_loop().call_later(_SILENT_S, logger.info, "%s has not answered yet.", server.name)
    try:
        await server.discover()
    except Failure as failure:
        raise UserError(
            f"{failure.message}\nThe run needs that server. Check that it works, and its settings."
        ) from None
    finally:
        notice.cancel()
