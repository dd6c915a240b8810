"""An MCP server over streamable HTTP, with one tool that signs text with the key in SIGNING_KEY.

It uses only the standard library, because Pods in the test cluster cannot install packages.
"""

import hmac
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOOL = {"name": "sign", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}


def handle_method(method: str, params: Any) -> dict[str, Any]:
    if method == "initialize":
        server = {"name": "signer", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}}
    if method == "tools/list":
        return {"result": {"tools": [TOOL]}}
    if method == "tools/call":
        signature = hmac.digest(os.environ["SIGNING_KEY"].encode(), params["arguments"]["text"].encode(), "sha256")
        return {"result": {"content": [{"type": "text", "text": signature.hex()}]}}
    return {"error": {"code": -32601, "message": f"unknown method {method}"}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "id" not in request:
            return self.send_json(202)
        response = {"jsonrpc": "2.0", "id": request["id"], **handle_method(request["method"], request.get("params"))}
        return self.send_json(200, json.dumps(response).encode())

    def do_GET(self) -> None:
        self.send_json(405)

    def send_json(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    # PID 1 of a container ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
