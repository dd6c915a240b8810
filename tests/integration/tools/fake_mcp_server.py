"""An MCP server with configurable faults. As a program it serves on stdio, in the mode that its argument names."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MODERN_REVISION = "2026-07-28"
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("greet", "oversized")]


def build_response(request: dict[str, Any], mode: str) -> dict[str, Any]:
    """`mode` is legacy, modern for a server that has no `initialize`, or rejecting."""
    method = request["method"]
    capabilities: dict[str, Any] = {"capabilities": {"tools": {}}}
    result: dict[str, Any]
    if (method, mode) == ("initialize", "legacy"):
        result = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "fake", "version": "1"}, **capabilities}
    elif (method, mode) == ("server/discover", "modern"):
        result = {"supportedVersions": [MODERN_REVISION], **capabilities}
    elif method == "tools/list":
        result = {"tools": TOOLS}
    elif method == "tools/call":
        text = "hello" if request["params"]["name"] == "greet" else "x" * 100_000_000
        result = {"content": [{"type": "text", "text": text}]}
    else:
        message = "the licence has expired" if mode == "rejecting" else f"unknown method {method}"
        return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": message}}
    if mode == "modern":
        result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


class HttpServer(ThreadingHTTPServer):
    """Serves at /mcp/, and redirects any other path to `redirect_location`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp/"
        self.mode = "legacy"
        self.redirect_location = "/mcp/"
        self.uses_event_stream = False
        self.error_status: int | None = None
        self.request_count = 0

    def handle_error(self, *_: object) -> None:
        """The client closes the connection during an oversized response."""


class Handler(BaseHTTPRequestHandler):
    server: HttpServer

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_count += 1
        if self.server.error_status:
            return self.send_body(self.server.error_status)
        if not self.path.startswith("/mcp/"):
            return self.send_body(307, Location=self.server.redirect_location)
        if "id" not in request:
            return self.send_body(202)
        body = json.dumps(build_response(request, self.server.mode))
        if self.server.uses_event_stream:
            return self.send_body(200, f"data: {body}\n\n", "text/event-stream")
        return self.send_body(200, body)

    def do_GET(self) -> None:
        self.send_body(405)

    def send_body(self, status: int, body: str = "", content_type: str = "application/json", **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (message := json.loads(line)):
            print(json.dumps(build_response(message, sys.argv[1])), flush=True)
