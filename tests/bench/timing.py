"""Times tool calls with the simulator's clock. A call with an incorrect result raises an error."""

import json
from collections.abc import Callable, Sequence

from harness import DEFAULT_TIMEOUT
from harness.records import ToolCall
from harness.script import Step, bash
from harness.session import Session, Turn
from harness.simulator import Environment

FIRST_CALL = bash("true")

# Returns whether the text of a tool result is correct.
ResultValidator = Callable[[str], bool]


def accept_any_result(_text: str) -> bool:
    return True


def verify_calls(calls: Sequence[ToolCall], is_valid: ResultValidator = accept_any_result) -> Sequence[ToolCall]:
    """Returns `calls`, unless one failed, was not answered by the worker, or has a result that `is_valid` rejects."""
    for call in calls:
        if call.is_error or call.answered_by == "server" or not is_valid(call.text):
            raise RuntimeError(f"tool {call.name} returned an incorrect result: {call.text[:500]!r}")
    return calls


def measure_round_trips(
    session: Session, steps: Sequence[Step], is_valid: ResultValidator = accept_any_result
) -> list[float]:
    """Runs `steps` as one turn, and returns the milliseconds from each tool call's event to its result."""
    calls = verify_calls(session.run_turn(*steps), is_valid)
    return [(_get_result_time(call) - call.emitted_at) * 1000 for call in calls]


def wait_first_result(turn: Turn, timeout: float = DEFAULT_TIMEOUT) -> float:
    """Waits for `turn` to end, and returns the Unix time of its first tool result."""
    return _get_result_time(verify_calls(turn.wait(timeout))[0])


def queue_session(environment: Environment, agent_id: str) -> tuple[Session, Turn]:
    """Creates a session whose first tool call is already pending when its work item is queued."""
    text = json.dumps({"script": [FIRST_CALL]})
    message = {"type": "user.message", "content": [{"type": "text", "text": text}]}
    body = {"agent": agent_id, "environment_id": environment.id, "initial_events": [message]}
    session = Session(environment.api, environment.api.request_json("POST", "/v1/sessions", body)["id"])
    turn_id = session.get_snapshot().turns[0].id
    return session, Turn(session.api, f"/_sim/sessions/{session.id}/turns/{turn_id}")


def measure_queue_latency(session: Session, turn: Turn) -> float:
    """Returns the milliseconds from the queueing of the session's latest run to the first result of `turn`."""
    return (wait_first_result(turn) - session.get_work_item().runs[-1].queued_at) * 1000


def _get_result_time(call: ToolCall) -> float:
    assert call.answered_at
    return call.answered_at
