"""Fault effects, and a handle on an active fault. Inject one with `RequestScope.fault()`."""

from dataclasses import dataclass
from typing import Any, Self

from harness import wait_until
from harness.client import Client
from harness.records import LoggedRequest

Effect = str | dict[str, Any]

PROXY_404: Effect = "proxy_404"
DROP: Effect = "drop"
LOSE_RESPONSE: Effect = "lose_response"
OUTAGE: Effect = "outage"
SILENCE_STREAM: Effect = "silence_stream"


def status(
    code: int,
    *,
    retry_after: float | str | None = None,
    headers: dict[str, str] | None = None,
    body: str | None = None,
) -> Effect:
    retry_header = {} if retry_after is None else {"retry-after": str(retry_after)}
    return {"status": {"code": code, "headers": {**retry_header, **(headers or {})}, "body": body}}


def redirect(location: str) -> Effect:
    return {"redirect": location}


def latency(seconds: float) -> Effect:
    return {"latency": seconds}


def cut_stream(after_events: int = 0, *, error_frame: bool = False) -> Effect:
    return {"cut_stream": {"after_events": after_events, "error_frame": error_frame}}


@dataclass
class Fault:
    """An injected fault.

    It is active until its count or duration is exhausted, or until `clear()`, which exiting a `with` block calls.
    """

    api: Client
    id: int
    final_hits: int | None = None

    @property
    def hits(self) -> int:
        if self.final_hits is not None:
            return self.final_hits
        return int(self.api.request_json("GET", f"/_sim/faults/{self.id}")["hits"])

    def wait_hits(self, count: int = 1) -> None:
        wait_until(lambda: self.hits >= count, f"the fault to hit {count} requests")

    def clear(self) -> None:
        if self.final_hits is None:
            self.final_hits = self.api.request_json("DELETE", f"/_sim/faults/{self.id}")["hits"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()


class RequestScope:
    """The simulator, an environment or a session, as a filter for faults and for the request log."""

    def __init__(self, api: Client, **selector: str) -> None:
        self.api = api
        self._selector = selector

    def fault(
        self,
        effect: Effect,
        *routes: str,
        method: str | None = None,
        credential: str | None = None,
        skip: int = 0,
        count: int | None = None,
        seconds: float | None = None,
        probability: float | None = None,
        seed: int = 0,
    ) -> Fault:
        """Injects `effect` into requests for `routes`, or for all routes if there are none.

        Requests with the API key, which the harness uses, are exempt unless `credential` is "api_key".
        """
        request_filter = {"routes": routes, "method": method, "credential": credential, **self._selector}
        schedule = {"skip": skip, "count": count, "seconds": seconds, "probability": probability, "seed": seed}
        response = self.api.request_json("POST", "/_sim/faults", {"effect": effect, **request_filter, **schedule})
        return Fault(self.api, response["id"])

    def cut_streams(self) -> int:
        """Disconnects the workers' open event streams, and returns their number."""
        with self.fault(cut_stream(), seconds=0) as fault:
            return fault.hits

    def silence_streams(self) -> int:
        """Stops all output on the workers' open event streams without closing them, and returns their number."""
        with self.fault(SILENCE_STREAM, seconds=0) as fault:
            return fault.hits

    def requests(self, route: str | None = None, *, since: int = 0) -> list[LoggedRequest]:
        """Returns the request log from sequence number `since`.

        It includes the harness's own requests, whose credential is "api_key".
        """
        response = self.api.request_json("GET", "/_sim/log", query={"route": route, "since": since, **self._selector})
        return [LoggedRequest.parse(entry) for entry in response["data"]]
