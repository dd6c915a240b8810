"""Runs one scenario against sandbox-runner and against the official worker.

A scenario states one expected value for both workers, so they agree if both pass. It marks an intended difference with
`comparison.differs(difference_id, ...)`, where `difference_id` is a row of docs/differences.md.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from harness.records import ToolCall
from harness.script import Step
from harness.session import Session
from harness.simulator import Environment
from harness.workers import Variables, Worker, Workers

T = TypeVar("T")

NO_OUTPUT = "(no output)"


@dataclass(frozen=True, eq=False)
class Matches:
    """Compares equal to any string that the regular expression `pattern` fully matches."""

    pattern: str

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Matches):
            return self.pattern == other.pattern
        return isinstance(other, str) and re.fullmatch(self.pattern, other, re.DOTALL) is not None


def error_matching(pattern: str = "") -> Matches:
    """Matches an error result that contains `pattern`. The API does not parse results, so wording may differ."""
    return Matches(f"ERROR .*(?:{pattern}).*")


def format_media(media_type: str, data: bytes) -> str:
    return f"{media_type} {hashlib.sha256(data).hexdigest()}"


def is_running(pid_file: Path) -> bool:
    try:
        stat = Path(f"/proc/{pid_file.read_text().strip()}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        assert pid_file.exists()
        return False
    return stat.rpartition(") ")[2][0] != "Z"


class ComparisonFixture:
    def __init__(self, environment: Environment, workers: Workers) -> None:
        self.environment, self.workers = environment, workers
        self.workdir = workers.workdir
        self.is_ours = workers.program == "ours"

    def differs(self, difference_id: str, *, ours: T, official: T) -> T:
        """Returns the value for the worker under test. docs/differences.md must have a row for `difference_id`."""
        assert ours != official, f"difference {difference_id!r} has the same value for both workers: {ours!r}"
        return ours if self.is_ours else official

    def start_worker(self, *flags: object, max_idle: str = "300ms", env: Variables | None = None) -> Worker:
        """Claims the next work item and starts the `run` command for it."""
        return self.workers.run(self.environment.claim(), "--max-idle", max_idle, *flags, env=env)

    def write_files(self, files: Mapping[str, str | bytes]) -> None:
        for name, content in files.items():
            path = self.workdir / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    def format_result(self, call: ToolCall) -> str:
        """Returns the result of `call` as one string, with the workdir's path replaced by `~`."""
        parts = [
            block["text"]
            if block["type"] == "text"
            else format_media(block["source"]["media_type"], base64.b64decode(block["source"]["data"]))
            for block in call.content or []
        ]
        return ("ERROR " if call.is_error else "") + "\n".join(parts).replace(str(self.workdir), "~")

    def assert_results(
        self, *cases: tuple[Step, object], session: Session | None = None, env: Variables | None = None
    ) -> Worker:
        """Makes the calls of `cases` in one turn, and asserts that each gets exactly one result, the expected one."""
        turn = (session or self.environment.session()).send(*(step for step, _ in cases))
        worker = self.start_worker(env=env)
        mismatches = [
            f"{call.name} {_format_truncated(call.input)}\n"
            f"    expected {_format_truncated(expected)}\n"
            f"    actual   {_format_truncated(actual)}"
            for call, (_, expected) in zip(turn.wait(), cases, strict=True)
            if expected != (actual := self.format_result(call)) or call.results_received != 1
        ]
        assert not mismatches, "\n".join(["", *mismatches])
        return worker


def _format_truncated(value: object) -> str:
    text = repr(value)
    return text if len(text) < 700 else f"{text[:300]} ... {text[-300:]} ({len(text)} characters)"
