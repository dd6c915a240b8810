"""A plain HTTP client for the simulator: one attempt per request, no proxy, no redirects."""

import http.client
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from harness import DEFAULT_TIMEOUT

API_KEY = "sk-ant-api03-simulator"
AGENTS_BETA = "managed-agents-2026-04-01"
MEMORY_BETA = "agent-memory-2026-07-22"


def quote_path_segment(name: str) -> str:
    """Percent-encodes `name` as a single segment of a URL path."""
    return quote(name, safe="")


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body) if self.body else None


class HttpError(Exception):
    """The response to `request` had an unexpected status code."""

    def __init__(self, request: str, response: Response) -> None:
        super().__init__(f"{request}: {response.status} {response.body.decode(errors='replace')}")
        self.response = response


@dataclass(frozen=True)
class Client:
    """Sends the version and beta headers that each path requires. It is thread-safe."""

    url: str
    credential: str = API_KEY

    @contextmanager
    def open_response(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str | None] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Iterator[http.client.HTTPResponse]:
        """Yields the response with its body unread. A header or query parameter of None is omitted."""
        default_headers = {
            "authorization": f"Bearer {self.credential}",
            "content-type": "application/json",
            "anthropic-version": "2026-10-21",
            "anthropic-beta": _get_beta_header(path),
        }
        request_headers = {
            name: value for name, value in {**default_headers, **(headers or {})}.items() if value is not None
        }
        if parameters := {name: value for name, value in (query or {}).items() if value is not None}:
            path += "?" + urlencode(parameters, doseq=True)
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=timeout)
        try:
            connection.request(method, path, payload, request_headers)
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()

    def request(self, method: str, path: str, body: object = None, **options: Any) -> Response:
        """Returns the response, whatever its status code."""
        with self.open_response(method, path, body, **options) as response:
            headers = {name.lower(): value for name, value in response.getheaders()}
            return Response(response.status, headers, response.read())

    def request_json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Returns the JSON body of a 2xx response, and raises `HttpError` for any other status code."""
        response = self.request(method, path, body, **options)
        if response.status >= 300:
            raise HttpError(f"{method} {path}", response)
        return response.json()

    def iterate_pages(self, path: str, query: Mapping[str, object] | None = None) -> Iterator[Any]:
        """Yields every entry of the paginated list at `path`."""
        page_cursor = None
        while True:
            body = self.request_json("GET", path, query={**(query or {}), "page": page_cursor})
            yield from body["data"]
            if not (page_cursor := body["next_page"]):
                return

    @contextmanager
    def open_event_stream(self, session_path: str, timeout: float = DEFAULT_TIMEOUT) -> Iterator[Iterator[Any]]:
        """Yields an iterator over the session's server-sent events, including pings."""
        with self.open_response("GET", f"{session_path}/events/stream", timeout=timeout) as response:
            if response.status != 200:
                raise HttpError(f"GET {session_path}/events/stream", Response(response.status, {}, response.read()))
            yield _parse_events(response)


def _parse_events(response: http.client.HTTPResponse) -> Iterator[Any]:
    # Unlike readline, read1 raises an error if the stream was truncated.
    buffer = b""
    while chunk := response.read1():
        *frames, buffer = (buffer + chunk).split(b"\n\n")
        yield from (json.loads(frame.partition(b"\ndata: ")[2]) for frame in frames)


def _get_beta_header(path: str) -> str | None:
    if path.startswith("/v1/skills"):
        return None
    return MEMORY_BETA if path.startswith("/v1/memory_stores") else AGENTS_BETA
