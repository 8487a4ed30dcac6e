"""Tools from MCP servers. Only `connection.py` and `stdio.py` import the `mcp` package, which is optional."""
