"""A lower bound for every worker: a client that makes only the mandatory requests, and runs no tool."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self
from urllib.parse import urlsplit

from harness import DEFAULT_TIMEOUT
from harness.client import AGENTS_BETA, API_KEY, MEMORY_BETA
from harness.simulator import Claim, Environment


class Connection:
    """A persistent connection to the simulator. The overhead of http.client would exceed the time of a request."""

    def __init__(self, url: str, credential: str = API_KEY, beta: str = AGENTS_BETA) -> None:
        address = urlsplit(url)
        self._socket = socket.create_connection((address.hostname, address.port), DEFAULT_TIMEOUT)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        self._headers = (
            f"host: {address.netloc}\r\nauthorization: Bearer {credential}\r\ncontent-type: application/json\r\n"
            f"anthropic-version: 2026-10-21\r\nanthropic-beta: {beta}\r\n"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._socket.close()

    def request_json(self, method: str, path: str, body: object = None) -> Any:
        payload = "" if body is None else json.dumps(body)
        request = f"{method} {path} HTTP/1.1\r\n{self._headers}content-length: {len(payload)}\r\n\r\n{payload}"
        self._socket.sendall(request.encode())
        status, content_length = int(self._reader.readline().split()[1]), 0
        while (line := self._reader.readline()).strip():
            if line.startswith(b"content-length:"):
                content_length = int(line.removeprefix(b"content-length:"))
        response_body = self._reader.read(content_length)
        if status >= 300:
            raise RuntimeError(f"{method} {path} returned status {status}: {response_body!r}")
        return json.loads(response_body) if response_body else None


def poll_environment(environment: Environment, stop_event: threading.Event) -> None:
    with Connection(environment.api.url, environment.key) as api:
        while not stop_event.is_set():
            if work_item := api.request_json("GET", f"{environment.work_path}/poll?block_ms=999"):
                claim = Claim(environment, work_item["id"], work_item["data"]["id"], work_item["secret"])
                api.request_json("POST", f"{claim.path}/ack")
                serve_session(claim)


def serve_session(claim: Claim) -> None:
    """Answers every tool call until the session is terminated."""
    path = f"/v1/sessions/{claim.session_id}"
    with Connection(claim.environment.api.url, claim.token) as api, ThreadPoolExecutor() as pool:
        store_ids = [resource["memory_store_id"] for resource in api.request_json("GET", path)["resources"]]
        downloads = [pool.submit(_download_store, claim, store_id) for store_id in store_ids]
        api.request_json("POST", f"{claim.path}/heartbeat")

        def post_result(call_id: str) -> None:
            result = {"type": "user.tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "-"}]}
            api.request_json("POST", f"{path}/events", {"events": [result]})

        with claim.create_client().open_event_stream(path) as events:
            # The first turn was sent before the claim, so the newest event lists its pending tool call.
            [newest_event] = api.request_json("GET", f"{path}/events?order=desc&limit=1")["data"]
            for download in downloads:
                download.result()
            post_result(*newest_event["stop_reason"]["event_ids"])
            for event in events:
                if event["type"] == "agent.tool_use":
                    post_result(event["id"])
                elif event["type"] == "session.status_terminated":
                    return


def _download_store(claim: Claim, store_id: str) -> None:
    path = f"/v1/memory_stores/{store_id}/memories?view=full&limit=20"
    with Connection(claim.environment.api.url, claim.token, MEMORY_BETA) as api:
        page = api.request_json("GET", path)
        while page["next_page"]:
            page = api.request_json("GET", f"{path}&page={page['next_page']}")
