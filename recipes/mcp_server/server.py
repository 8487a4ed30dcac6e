"""An MCP server with the tool that the tasks of `builtin://lookup` need."""

from mcp.server.mcpserver import MCPServer

from verl_ext.core.seeding import derive_seed

server = MCPServer("directory")


@server.tool()
def lookup(user: str) -> str:
    """Find a user's code."""
    return str(100 + derive_seed("code", user) % 900)


if __name__ == "__main__":
    server.run()
