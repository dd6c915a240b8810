"""Runs sandbox-runner or the official Python worker as a process against a simulator."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from harness import DEFAULT_TIMEOUT, ROOT, find_binary, wait_until
from harness.simulator import Claim, Environment

Program = Literal["ours", "official"]
Variables = Mapping[str, str | None]


class Worker:
    """A worker process. Its stdout and stderr go to one log file."""

    def __init__(self, process: "subprocess.Popen[bytes]", workdir: Path, log_path: Path) -> None:
        self.process, self.workdir, self._log_path = process, workdir, log_path

    def read_output(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait_output(self, text: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        wait_until(lambda: text in self.read_output(), f"the worker to log {text!r}", timeout)

    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> int:
        """Waits for the process to exit, and returns its exit code."""
        return self.process.wait(timeout)

    def terminate(self, timeout: float = DEFAULT_TIMEOUT) -> int:
        """Sends SIGTERM, waits for the process to exit, and returns its exit code."""
        self.process.terminate()
        return self.wait(timeout)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Workers:
    """Starts workers under `scratch_directory`. Exiting the `with` block stops them and prints their logs.

    Like workers on one machine, they share HOME and TMPDIR, and `workdir` unless it is overridden.
    """

    def __init__(self, scratch_directory: Path, program: Program = "ours", *, quiet: bool = False) -> None:
        self.scratch_directory, self.program, self._quiet = scratch_directory, program, quiet
        self.workdir = scratch_directory / "work"
        self._workers: list[Worker] = []
        for name in ("work", "home", "tmp"):
            (scratch_directory / name).mkdir(parents=True, exist_ok=True)

    def poll(
        self,
        environment: Environment,
        *flags: object,
        workdir: Path | None = None,
        env: Variables | None = None,
    ) -> Worker:
        """Starts the `poll` command with the environment key."""
        variables = {"ANTHROPIC_ENVIRONMENT_KEY": environment.key, **(env or {})}
        return self._start_worker("poll", environment, flags, workdir, variables)

    def run(self, claim: Claim, *flags: object, workdir: Path | None = None, env: Variables | None = None) -> Worker:
        """Starts the `run` command with the work secret, or with the environment key if `claim` has no secret."""
        variables = {
            "ANTHROPIC_WORK_ID": claim.work_id,
            "ANTHROPIC_SESSION_ID": claim.session_id,
            "ANTHROPIC_WORK_SECRET": claim.secret,
            "ANTHROPIC_ENVIRONMENT_KEY": None if claim.secret else claim.environment.key,
            **(env or {}),
        }
        return self._start_worker("run", claim.environment, flags, workdir, variables)

    def _start_worker(
        self,
        mode: str,
        environment: Environment,
        flags: Sequence[object],
        workdir: Path | None,
        env: Variables,
    ) -> Worker:
        program: list[object] = (
            [find_binary("sandbox-runner")]
            if self.program == "ours"
            else [sys.executable, "-P", ROOT / "tests/harness/official_worker.py"]
        )
        command = [*program, mode, "--workdir", workdir or self.workdir, *flags]
        variables = {"ANTHROPIC_ENVIRONMENT_ID": environment.id, **env}
        return self.start(command, environment.api.url, workdir=workdir, env=variables)

    def start(
        self,
        command: Sequence[object],
        url: str,
        *,
        workdir: Path | None = None,
        env: Variables | None = None,
    ) -> Worker:
        """Starts `command` with ANTHROPIC_BASE_URL set to `url`. A variable whose value in `env` is None is unset."""
        workdir = workdir or self.workdir
        workdir.mkdir(parents=True, exist_ok=True)
        # Tests must not inherit a developer's real credentials or proxy settings.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("ANTHROPIC_") and not name.lower().endswith("_proxy")
        }
        shared_directories = {
            "HOME": str(self.scratch_directory / "home"),
            "TMPDIR": str(self.scratch_directory / "tmp"),
        }
        variables = {**inherited, **shared_directories, "ANTHROPIC_BASE_URL": url, **(env or {})}
        log_path = self.scratch_directory / f"worker-{len(self._workers)}.log"
        with log_path.open("wb") as log_file:
            process = subprocess.Popen(
                [str(part) for part in command],
                cwd=workdir,
                env={name: value for name, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self._workers.append(Worker(process, workdir, log_path))
        return self._workers[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for index, worker in enumerate(self._workers):
            try:
                # A fault that is still active can delay a graceful exit.
                worker.terminate(timeout=3)
            except subprocess.TimeoutExpired:
                worker.kill()
            if not self._quiet:
                print(f"--- {self.program} worker {index}, exit code {worker.process.returncode}")
                print(worker.read_output())
