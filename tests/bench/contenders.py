"""Starts any contender: a build of the runner, an official worker, or the bare client."""

import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from bench import bare_client
from bench.builds import Build
from bench.results import PYTHON, TYPESCRIPT
from harness import ROOT
from harness.simulator import Claim, Environment
from harness.workers import Workers

BARE_CLIENT = "bare client"
OFFICIAL_WORKERS = (PYTHON, TYPESCRIPT)
TYPESCRIPT_DIRECTORY = ROOT / "tests/bench/typescript"


@contextmanager
def run_contender(
    contender: str,
    builds: Sequence[Build],
    work_source: Claim | Environment,
    scratch_directory: Path,
    workdir: Path | None = None,
    flags: Sequence[str] = (),
) -> Iterator[int]:
    """Serves a claimed work item, or polls an environment. Yields the worker's PID, or 0 for the bare client.

    The caller must terminate the sessions before it exits the `with` block.
    """
    if contender == BARE_CLIENT:
        with _run_bare_client(work_source):
            yield 0
        return

    variables: dict[str, str | None]
    if isinstance(work_source, Claim):
        mode, environment = "run", work_source.environment
        variables = {
            "ANTHROPIC_WORK_ID": work_source.work_id,
            "ANTHROPIC_SESSION_ID": work_source.session_id,
            "ANTHROPIC_WORK_SECRET": work_source.secret,
        }
    else:
        mode, environment = "poll", work_source
        variables = {"ANTHROPIC_ENVIRONMENT_KEY": environment.key}
    variables["ANTHROPIC_ENVIRONMENT_ID"] = environment.id
    with Workers(scratch_directory, quiet=True) as workers:
        command = [*_get_command(contender, builds), mode, "--workdir", workdir or workers.workdir, *flags]
        worker = workers.start(command, environment.api.url, workdir=workdir, env=variables)
        try:
            yield worker.process.pid
            if mode == "run":
                worker.wait()
        except Exception as error:
            error.add_note(f"output of contender {contender!r}:\n{worker.read_output()[-3000:]}")
            raise


@contextmanager
def _run_bare_client(work_source: Claim | Environment) -> Iterator[None]:
    stop_event = threading.Event()
    with ThreadPoolExecutor() as pool:
        if isinstance(work_source, Claim):
            future = pool.submit(bare_client.serve_session, work_source)
        else:
            future = pool.submit(bare_client.poll_environment, work_source, stop_event)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


def _get_command(contender: str, builds: Sequence[Build]) -> list[object]:
    if contender == PYTHON:
        return [sys.executable, "-P", ROOT / "tests/harness/official_worker.py"]
    if contender == TYPESCRIPT:
        if not (TYPESCRIPT_DIRECTORY / "node_modules").exists():
            raise FileNotFoundError(f"{TYPESCRIPT_DIRECTORY}/node_modules is missing: run `make setup`")
        return ["node", TYPESCRIPT_DIRECTORY / "worker.mjs"]
    [build] = [build for build in builds if build.name == contender]
    return [build.binary_directory / "sandbox-runner"]
