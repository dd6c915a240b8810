"""Turns that many end-to-end tests use."""

import re
from collections.abc import Mapping, Sequence

from harness.records import ToolCall
from harness.script import bash, with_confirmation
from harness.session import Session
from harness.simulator import Environment

# A turn may have to wait for a Pod on a loaded node.
TURN_TIMEOUT = 120.0


def remove_shell_note(text: str) -> str:
    """Removes the note that ends the first `bash` result of a session's next Pod."""
    return re.sub(r"\s*\[This is a new shell[^\]]*\]", "", text)


def get_result_texts(calls: Sequence[ToolCall]) -> list[str]:
    """Asserts that all `calls` succeeded, and returns their stripped result texts, without the note of a new shell."""
    error_texts = [call.text for call in calls if call.is_error]
    assert not error_texts, error_texts
    return [remove_shell_note(call.text).strip() for call in calls]


def run_command(session: Session, command: str) -> str:
    """Runs a turn with one `bash` call, asserts that it succeeded, and returns its output."""
    return get_result_texts(session.run_turn(bash(command), timeout=TURN_TIMEOUT))[0]


def is_unclaimed(session: Session) -> bool:
    return session.get_work_item().runs[-1].polled_at is None


class BlockedSession:
    """A session whose `bash` call awaits a confirmation, so that it keeps its Pod."""

    def __init__(
        self, environment: Environment, command: str = "echo $HOSTNAME", metadata: Mapping[str, str] | None = None
    ) -> None:
        self.session = environment.session(metadata=metadata)
        self.turn = self.session.send(with_confirmation(bash(command)))

    def confirm_and_wait(self) -> str:
        self.session.confirm_call(self.turn.wait_call())
        return get_result_texts(self.turn.wait(TURN_TIMEOUT))[0]
