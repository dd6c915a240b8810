"""An MCP server built on the official SDK. It serves stdio, or HTTP on the socket descriptor in `sys.argv[1]`."""

import os
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
def get_variable(key: str) -> str:
    return os.environ.get(key, "unset")


@server.tool()
def get_image(path: str) -> Image:
    return Image(data=Path(path).read_bytes(), format="png")


@server.tool()
def get_long_text() -> str:
    return "head\n" + "line\n" * 100_000 + "tail"


@server.tool()
def raise_error() -> str:
    raise ToolError("deliberate failure")


@server.tool()
def crash(log_path: str) -> str:
    with Path(log_path).open("a") as log_file:
        log_file.write("ran\n")
    print("fatal error", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
async def hang(marker_directory: str) -> str:
    Path(marker_directory, "started").touch()
    try:
        await anyio.sleep_forever()
    finally:
        Path(marker_directory, "cancelled").touch()
    return "unreachable"


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="warning")
    else:
        server.run("stdio")
