"""A simulated sandbox Pod: its containers are local processes, and the test acts as the operator and the kubelet."""

import json
import tempfile
from pathlib import Path

from harness import find_binary, wait_until
from harness.simulator import Environment
from harness.workers import Variables, Workers


class Pod:
    """Pods created with the same `workers` share the workspace and the state directory, like the Pods of a session."""

    def __init__(self, env: Environment, workers: Workers) -> None:
        self.env, self.workers = env, workers
        self.shared_directory = Path(tempfile.mkdtemp(prefix="", dir=workers.scratch_directory))
        self.secret_directory = self.shared_directory / "secret"
        self.secret_directory.mkdir()
        (self.secret_directory / "assignment.json").symlink_to("..data/assignment.json")
        self.secret_version = 0

    def start_runner(self, *flags: object, env: Variables | None = None) -> None:
        path_flags = {
            "--assignment-file": self.secret_directory / "assignment.json",
            "--state-dir": self.workers.scratch_directory / "state",
            "--sandbox-socket": self.shared_directory / "sock",
            "--report-file": self.shared_directory / "report",
            "--liveness-file": self.shared_directory / "alive",
        }
        command = [
            find_binary("sandbox-runner"),
            "run",
            "--supervised",
            *(f"{flag}={path}" for flag, path in path_flags.items()),
            *flags,
        ]
        self.runner = self.workers.start(command, self.env.api.url, env=env)

    def start_sandbox(self, program: Path | None = None) -> None:
        command = [program or find_binary("sandbox-runner"), "serve-tools", "--socket", self.shared_directory / "sock"]
        self.sandbox = self.workers.start(command, self.env.api.url)

    def start_hooks(self, hooks_config: object, env: Variables | None = None) -> str:
        """Starts the hook server in its own working directory, and returns the runner's `--hooks-socket` flag."""
        command = [find_binary("sandbox-runner"), "serve-hooks", "--socket", self.shared_directory / "hook"]
        variables = {"SANDBOX_RUNNER_HOOKS": json.dumps(hooks_config), **(env or {})}
        self.hooks = self.workers.start(
            command, self.env.api.url, workdir=self.workers.scratch_directory / "hooks", env=variables
        )
        return f"--hooks-socket={self.shared_directory / 'hook'}"

    def start(self, *flags: object, **fields: object) -> None:
        """Claims a work item and sends a heartbeat, as the operator does, then starts the runner and the sandbox."""
        self.claim_work()
        self.write_assignment(**fields)
        self.start_runner(*flags)
        self.start_sandbox()

    def claim_work(self) -> None:
        self.claim = self.env.claim()
        self.claim.send_heartbeat()

    def write_assignment(self, **fields: object) -> None:
        """Updates the assignment file atomically by replacing the `..data` symlink, as the kubelet does."""
        self.secret_version += 1
        version_directory = self.secret_directory / f"..{self.secret_version}"
        version_directory.mkdir()
        ids = {"environmentId": self.env.id, "workId": self.claim.work_id, "sessionId": self.claim.session_id}
        (version_directory / "assignment.json").write_text(json.dumps({**ids, "secret": self.claim.secret, **fields}))
        (self.secret_directory / "..new").symlink_to(version_directory.name)
        (self.secret_directory / "..new").rename(self.secret_directory / "..data")

    def wait_report(self) -> tuple[str, set[str]]:
        """Waits for the runner to exit, and returns the report's outcome and the names of its true boolean fields."""
        assert self.runner.wait() == 0
        report = json.loads((self.shared_directory / "report").read_text())
        self.report_message = report["message"]
        self.problems = {problem["reason"]: problem["message"] for problem in report["problems"]}
        return report["outcome"], {name for name, value in report.items() if value is True}

    def wait_file(self, name: str) -> None:
        wait_until((self.workers.workdir / name).exists, f"the file {name}")
