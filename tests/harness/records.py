"""Typed views of the simulator's control API.

Times are seconds since the Unix epoch, with microsecond precision.
"""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class ToolCall:
    id: str
    turn: str
    name: str
    custom: bool
    thread: str | None
    emitted_at: float
    answered_at: float | None
    # One of api_key, environment_key, sessions_token and server.
    answered_by: str | None
    is_error: bool | None
    # The number of results that clients sent, including late and duplicate ones.
    results_received: int
    # `input` and `content` are set in a `TurnSnapshot`'s calls, but not in a `SessionSnapshot`'s.
    input: dict[str, Any] = field(default_factory=dict)
    content: list[dict[str, Any]] | None = None

    @property
    def text(self) -> str:
        """The result's text blocks, joined with newlines."""
        return "\n".join(block["text"] for block in self.content or [] if block["type"] == "text")


@dataclass(frozen=True)
class TurnSnapshot:
    id: str
    sent_at: float
    ended_at: float | None
    stop_reason: str | None
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """One pass of a work item from queued to stopped."""

    queued_at: float
    polled_at: float | None
    deliveries: int
    worker_id: str | None
    acked_at: float | None
    started_at: float | None
    heartbeats: int
    last_heartbeat_at: float | None
    stop_requested_at: float | None
    stopped_at: float | None
    # A credential kind, or one of lease_expiry, token_expiry and server.
    stopped_by: str | None
    stopped_mid_turn: bool
    # The number of calls to built-in tools that had no result when the item stopped.
    open_calls_at_stop: int


@dataclass(frozen=True)
class WorkItem:
    id: str
    type: str | None
    state: str
    runs: list[Run]

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "runs": [Run(**run) for run in fields["runs"]]})


@dataclass(frozen=True)
class SessionSnapshot:
    id: str
    status: str
    open_streams: int
    work: WorkItem
    turns: list[TurnSnapshot]
    calls: list[ToolCall]


@dataclass(frozen=True)
class LoggedRequest:
    sequence: int
    at: float
    finished_at: float | None
    route: str
    method: str
    path: str
    query: dict[str, list[str]]
    # One of api_key, environment_key, sessions_token and unknown.
    credential: str
    environment: str | None
    session: str | None
    body_bytes: int
    workspace_id: str | None
    status: int | None
    fault: str | None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        query: dict[str, list[str]] = {}
        for name, value in fields["query"]:
            query.setdefault(name, []).append(value)
        return cls(**{**fields, "query": query})


@dataclass(frozen=True)
class MemoryChange:
    at: float
    path: str
    # None means that the memory was deleted.
    content: str | None
    session: str | None
