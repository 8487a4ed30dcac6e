"""A real MCP server. Files in the folder CONTROL make it hang, die or refuse. With a port, it serves HTTP."""

import base64
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import uvicorn
from mcp import MCPError
from mcp.server.mcpserver import Audio, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import BlobResourceContents, EmbeddedResource
from starlette.responses import Response

CONTROL = Path(os.environ["CONTROL"])
server = MCPServer("test", log_level="ERROR")
total = 0


def is_due(fault):
    with suppress(FileNotFoundError):
        (CONTROL / f"{fault}-once").unlink()
        return True
    return (CONTROL / fault).exists()


@server.tool()
def count(by: int) -> int:
    """Add to the total."""
    global total
    total += by
    return total


@server.tool()
def lookup(user: str):
    """Find a user's code."""
    if is_due("hang"):
        time.sleep(1000)
    if is_due("die"):
        os.write(2, f"giving up with {os.environ.get('SERVICE_TOKEN')}\n".encode())
        os._exit(1)
    if user == "nobody":
        raise ToolError("no such user")
    if user == "refused":
        raise MCPError(-32000, "not today")  # The client has the same code for a closed connection.
    if user == "key":
        return f"{os.environ.get('SERVICE_TOKEN')} {os.environ.get('UNLISTED_API_KEY')}"
    if user == "photo":
        return ["first", Image(data=b"1", format="png"), "x" * 2**21]
    if user == "chart":
        png = (CONTROL / "chart.png").read_bytes()
        blob = BlobResourceContents(uri="file:///chart.png", mime_type="image/png", blob=base64.b64encode(png).decode())
        return ["first", Image(data=png, format="png"), EmbeddedResource(resource=blob), Audio(data=b"1", format="wav")]
    return str(sum(user.encode()))


def guarded(app):
    async def serve(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if (b"authorization", b"Bearer s3cret-header") not in scope["headers"]:
            return await Response(status_code=401)(scope, receive, send)
        if is_due("busy"):
            return await Response(status_code=429, headers={"Retry-After": "7"})(scope, receive, send)
        await app(scope, receive, send)

    return serve


with (CONTROL / "started").open("a") as file:
    print(os.getpid(), file=file)
if sys.argv[1:]:
    app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()
    uvicorn.run(guarded(app), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
else:
    os.write(1, b"a stray line\n")
    server.run()
