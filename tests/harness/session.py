"""A simulated session and its turns, as the application sees them."""

import json
from typing import Any

from harness import DEFAULT_TIMEOUT, wait_until
from harness.client import Client, quote_path_segment
from harness.faults import RequestScope
from harness.records import Run, SessionSnapshot, ToolCall, TurnSnapshot, WorkItem
from harness.script import Step


class Turn:
    """The agent's response to one user message."""

    def __init__(self, api: Client, path: str) -> None:
        self._api, self._path = api, path

    def get_snapshot(self, wait_seconds: float = 0) -> TurnSnapshot:
        fields = self._api.request_json(
            "GET", self._path, query={"wait": wait_seconds}, timeout=wait_seconds + DEFAULT_TIMEOUT
        )
        return TurnSnapshot(**{**fields, "calls": [ToolCall(**call) for call in fields["calls"]]})

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> list[ToolCall]:
        """Waits for the turn to end, and returns its calls with their results."""
        snapshot = self.get_snapshot(wait_seconds=timeout)
        if snapshot.ended_at is None:
            unanswered = [(call.name, call.input) for call in snapshot.calls if call.answered_at is None]
            raise TimeoutError(f"the turn did not end in {timeout:g} s; unanswered: {unanswered}")
        return snapshot.calls

    def wait_call(self, index: int = 0, *, answered: bool = False, timeout: float = DEFAULT_TIMEOUT) -> ToolCall:
        """Waits until the call at `index` is emitted, or has a result if `answered` is set, and returns it."""

        def find_call() -> ToolCall | None:
            calls = self.get_snapshot().calls[index:]
            return calls[0] if calls and (calls[0].answered_at or not answered) else None

        return wait_until(find_call, f"call {index} to be {'answered' if answered else 'emitted'}", timeout)


class Session(RequestScope):
    def __init__(self, api: Client, id: str) -> None:
        super().__init__(api, session=id)
        self.id = id
        self.path = f"/v1/sessions/{quote_path_segment(id)}"
        self._control_path = f"/_sim/sessions/{quote_path_segment(id)}"

    def send(self, *steps: Step) -> Turn:
        """Sends a user message that makes the agent perform `steps`."""
        text = json.dumps({"script": steps})
        message = self.post_event({"type": "user.message", "content": [{"type": "text", "text": text}]})
        return Turn(self.api, f"{self._control_path}/turns/{message['id']}")

    def run_turn(self, *steps: Step, timeout: float = DEFAULT_TIMEOUT) -> list[ToolCall]:
        """Sends `steps`, waits for the turn to end, and returns its calls with their results."""
        return self.send(*steps).wait(timeout)

    def post_event(self, event: dict[str, Any]) -> Any:
        return self.api.request_json("POST", f"{self.path}/events", {"events": [event]})["data"][0]

    def confirm_call(self, call: ToolCall, *, allow: bool = True) -> None:
        result = "allow" if allow else "deny"
        self.post_event({"type": "user.tool_confirmation", "tool_use_id": call.id, "result": result})

    def answer_call(self, call: ToolCall, text: str, *, is_error: bool = False) -> None:
        """Posts a result for `call`, as an application does for its own tools."""
        self.post_event(build_result_event(call, text, is_error=is_error))

    def interrupt(self) -> None:
        self.post_event({"type": "user.interrupt"})

    def archive(self) -> None:
        self.api.request_json("POST", f"{self.path}/archive")

    def delete(self) -> None:
        self.api.request_json("DELETE", self.path)

    def terminate(self) -> None:
        """Ends the session with a session.status_terminated event, which archiving does not send."""
        self.api.request_json("POST", f"{self._control_path}/terminate")

    def requeue(self) -> None:
        """Queues the stopped work item again without emitting an event, even if the session has ended."""
        self.api.request_json("POST", f"{self._control_path}/requeue")

    def revoke_tokens(self) -> None:
        """Makes requests with the current run's tokens fail with 401, without stopping the work item."""
        self.api.request_json("POST", f"{self._control_path}/revoke_tokens")

    def stop_work(self, *, force: bool = False) -> None:
        """Requests a stop of the work item, using the API key."""
        environment_id = self.api.request_json("GET", self.path)["environment_id"]
        self.api.request_json(
            "POST", f"/v1/environments/{environment_id}/work/{quote_path_segment(self.id)}/stop", {"force": force}
        )

    def list_events(self, *types: str) -> list[dict[str, Any]]:
        """Returns the event history, filtered by `types` if any are given."""
        return list(self.api.iterate_pages(f"{self.path}/events", {"types[]": types}))

    def get_snapshot(self) -> SessionSnapshot:
        fields = self.api.request_json("GET", self._control_path)
        fields["work"] = WorkItem.parse(fields["work"])
        fields["turns"] = [TurnSnapshot(**turn) for turn in fields["turns"]]
        fields["calls"] = [ToolCall(**call) for call in fields["calls"]]
        return SessionSnapshot(**fields)

    def get_work_item(self) -> WorkItem:
        return self.get_snapshot().work

    def wait_state(self, state: str, timeout: float = DEFAULT_TIMEOUT) -> Run:
        """Waits until the work item is in `state`, and returns its current run.

        `state` is queued, starting, active, stopping or stopped.
        """

        def find_run() -> Run | None:
            work_item = self.get_work_item()
            return work_item.runs[-1] if work_item.state == state else None

        return wait_until(find_run, f"the work item of {self.id} to be {state}", timeout)

    def wait_stopped(self, timeout: float = DEFAULT_TIMEOUT) -> Run:
        return self.wait_state("stopped", timeout)

    def wait_stream(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Waits until a client has the session's event stream open."""
        wait_until(lambda: self.get_snapshot().open_streams, f"a stream of {self.id}", timeout)


def build_result_event(call: ToolCall, text: str, *, is_error: bool = False) -> dict[str, Any]:
    kind = "custom_tool" if call.custom else "tool"
    return {
        "type": f"user.{kind}_result",
        f"{kind}_use_id": call.id,
        "is_error": is_error,
        "content": [{"type": "text", "text": text}],
    }
