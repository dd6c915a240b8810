"""The parts that compare the runner with the official workers, all on one simulator."""

import itertools
import os
import shlex
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bench import processes
from bench.contenders import BARE_CLIENT, OFFICIAL_WORKERS, run_contender
from bench.inputs import GREP_MATCH_COUNT, GREP_PATTERN, TextGenerator, Workspace, generate_workspace
from bench.plan import LARGE, SMALL, Plan, Size
from bench.results import Row, Samples, TargetKind, select_samples
from bench.timing import (
    FIRST_CALL,
    ResultValidator,
    accept_any_result,
    measure_queue_latency,
    measure_round_trips,
    queue_session,
    verify_calls,
    wait_first_result,
)
from harness import faults, wait_until
from harness.script import Step, bash, edit, glob, grep, pause, read, write
from harness.session import Session
from harness.simulator import Simulator

REQUEST_LATENCY_SECONDS = 0.030
# The minimum that the official workers accept.
SYNC_INTERVAL_SECONDS = 5
MAX_GLOB_RESULTS = 200
RERUN_MEMORY_BYTES = 100_000
# A run that downloads every memory can exceed the harness's default timeout.
RERUN_TIMEOUT_SECONDS = 300

GLOB_CALL = glob("**/*.py", path="src")
GREP_CALL = grep(GREP_PATTERN, path="src")
READER_SOURCE_PATH = Path(__file__).with_name("read_files.c")
LARGE_OUTPUT_CALL = bash("cat build.log")

# Returns the keyword arguments of `Environment.session` for a worker with the given scratch directory.
SessionOptionsFactory = Callable[[Path], dict[str, Any]]


class ShellReference(NamedTuple):
    """A shell command that does the same work as a tool call. Its time is reported in the Floor column."""

    name: str
    command: str


class StartedSession(NamedTuple):
    """A session whose first tool call has been answered."""

    session: Session
    worker_pid: int
    start_milliseconds: float


class SyncUsage(NamedTuple):
    """Cumulative counters of a worker's memory syncs."""

    cpu_seconds: float
    request_count: int
    sync_count: int


@contextmanager
def open_benchmark(plan: Plan, scratch_directory: Path) -> Iterator["RunnerBenchmark"]:
    with Simulator.start() as simulator:
        yield RunnerBenchmark(plan, simulator, scratch_directory)


class RunnerBenchmark:
    def __init__(self, plan: Plan, simulator: Simulator, scratch_directory: Path) -> None:
        self._plan, self._simulator, self._scratch_directory = plan, simulator, scratch_directory
        self._workers = [*(build.name for build in plan.builds), *OFFICIAL_WORKERS]
        self._contenders = [*self._workers, BARE_CLIENT]
        self._counter = itertools.count()
        self._workspaces: dict[Size, Workspace] = {}

    def measure_start(self) -> Iterator[Row]:
        samples = self._sample_start_times(20, lambda _: {})
        title = "Process start to first result"
        yield Row("start", title, "ms", samples, OFFICIAL_WORKERS, target=10, chart_label=title)

    def measure_downloads(self) -> Iterator[Row]:
        for size in self._plan.sizes:
            samples = self._sample_start_times(3, self._create_skills_and_stores(size), REQUEST_LATENCY_SECONDS)
            resources = f"{size.skill_count} skills, {size.store_count} x {size.memories_per_store} memories"
            row = Row("downloads", f"The same with {resources}, 30 ms a request", "ms", samples, OFFICIAL_WORKERS)
            yield _add_target_if_large(row, size, 6, f"... with {resources}")

    def measure_queued(self) -> Iterator[Row]:
        """Runs all pollers concurrently, because each is idle nearly all the time."""
        agent_id = self._simulator.create_agent()

        def sample_poller(index: int, contender: str) -> list[float]:
            environment = self._simulator.create_environment()
            generator = self._plan.create_generator(f"arrivals {index}")
            latencies = []
            with run_contender(contender, self._plan.builds, environment, self._allocate_directory()):
                wait_until(lambda: environment.requests("poll"), f"the first poll of {contender}", interval=0.2)
                for _ in range(1 + self._plan.scale_count(7)):
                    # Work arrives at a random phase of the official workers' 3 s cycle of polling and sleeping.
                    time.sleep(generator.uniform(1, 4) * min(1, self._plan.effort))
                    session, turn = queue_session(environment, agent_id)
                    latencies.append(measure_queue_latency(session, turn))
                    session.terminate()
            # The first sample may overlap with the start of the other processes.
            return latencies[1:]

        pollers = self._contenders * self._plan.scale_count(3)
        samples: Samples = defaultdict(list)
        with ThreadPoolExecutor(len(pollers)) as pool:
            for contender, latencies in zip(pollers, pool.map(sample_poller, itertools.count(), pollers), strict=True):
                samples[contender] += latencies
        label = "Work queued to first result"
        yield Row(
            "queued", f"{label}, idle `poll`", "ms", dict(samples), OFFICIAL_WORKERS, target=20, chart_label=label
        )

    def measure_calls(self) -> Iterator[Row]:
        text_generator = TextGenerator(self._plan.create_generator("calls"))
        call_count = 2 * self._plan.scale_count(20)
        with self._start_sessions(self._contenders) as sessions:
            samples = self._sample_round_trips(sessions, [bash("true")] * call_count)
            title = "Round trip of bash `true`"
            yield Row("calls", title, "ms", samples, OFFICIAL_WORKERS, target=2, chart_label=title.replace("`", ""))
            for size in self._plan.sizes:
                text = text_generator.generate_text(size.file_bytes - 4) + "ONE\n"
                edit_and_revert = [edit("file.txt", "ONE", "TWO"), edit("file.txt", "TWO", "ONE")]
                for tool, steps, expected_text in [
                    ("write", [write("file.txt", text)] * call_count, "wrote"),
                    ("read", [read("file.txt")] * call_count, text.strip()),
                    ("edit", edit_and_revert * (call_count // 2), "edited"),
                ]:
                    samples = self._sample_round_trips(sessions, steps, _expect_substring(expected_text))
                    title = f"Round trip of {tool}, {size.file_bytes / 1000:g} kB"
                    yield Row("calls", title, "ms", samples, OFFICIAL_WORKERS, target=2 if size is SMALL else None)

    def measure_glob(self) -> Iterator[Row]:
        reference = ShellReference("`find`", "find src -name '*.py' -printf '%T@ %p\\n'")
        for size in self._plan.sizes:
            result_count = min(MAX_GLOB_RESULTS, self._ensure_workspace(size).python_file_count)
            samples = self._sample_in_workspace(size, GLOB_CALL, _expect_lines(result_count, "/src/"), reference)
            title = f"glob over {size.tree_file_count:,} files"
            yield _add_target_if_large(Row("glob", title, "ms", samples, OFFICIAL_WORKERS), size, 3, title)

    def measure_grep(self) -> Iterator[Row]:
        ripgrep = ShellReference("`rg` alone", f"exec rg --no-config -n --no-heading '{GREP_PATTERN}' src")
        reader_path = self._scratch_directory / "read_files"
        subprocess.run(["cc", "-O2", "-pthread", "-o", reader_path, READER_SOURCE_PATH], check=True)
        floor = ShellReference("open, read and close", f"exec {shlex.quote(str(reader_path))} src/*/*")
        for size in self._plan.sizes:
            is_valid = _expect_lines(GREP_MATCH_COUNT, "fatal_disk")
            samples = self._sample_in_workspace(size, GREP_CALL, is_valid, floor, ripgrep)
            title = f"grep over {size.tree_file_count:,} files"
            yield _add_target_if_large(Row("grep", title, "ms", samples, OFFICIAL_WORKERS), size, 2, title)
            if size is LARGE:
                title = f"The same, against {ripgrep.name}"
                yield Row("grep", title, "ms", select_samples(samples, ripgrep.name), (ripgrep.name,), target=1)

    def measure_output(self) -> Iterator[Row]:
        reference = ShellReference("`cat` into a pipe", "cat build.log | cat")
        for size in self._plan.sizes:
            with (self._ensure_workspace(size).path / "build.log").open() as log_file:
                is_valid = _expect_substring(log_file.readline())
            samples = self._sample_in_workspace(size, LARGE_OUTPUT_CALL, is_valid, reference)
            title = f"bash with {size.output_bytes / 1e6:g} MB of output"
            yield _add_target_if_large(Row("output", title, "ms", samples, OFFICIAL_WORKERS), size, 1.5, title)

    def measure_history(self) -> Iterator[Row]:
        for size in self._plan.sizes:
            samples = self._sample_start_times(5, _create_history_options(size))
            title = f"Resume with {size.history_event_count:,} events of history"
            yield _add_target_if_large(Row("history", title, "ms", samples, OFFICIAL_WORKERS), size, 3, title)

    def measure_sync(self) -> Iterator[Row]:
        """Runs all workers concurrently, because other load has little effect on CPU time."""
        cases = list(itertools.product(self._plan.sizes, self._workers))
        with ThreadPoolExecutor(len(cases)) as pool:
            futures = {case: pool.submit(self._sample_idle_syncs, *case) for case in cases}
        for size in self._plan.sizes:
            cpu_times: Samples = {}
            request_counts: Samples = {}
            for worker in self._workers:
                cpu_times[worker], request_counts[worker] = futures[size, worker].result()
            title = f"CPU of an idle sync of {size.synced_memory_count:,} memories"
            yield _add_target_if_large(Row("sync", title, "ms", cpu_times, OFFICIAL_WORKERS), size, 3, title)
            row = Row("sync", "Requests of that sync", "", request_counts, OFFICIAL_WORKERS, TargetKind.MAX_RATIO)
            yield _add_target_if_large(row, size, 1)

    def measure_memory(self) -> Iterator[Row]:
        size = self._plan.sizes[-1]
        build_options, workspace = self._create_skills_and_stores(size), self._ensure_workspace(size)
        text = TextGenerator(self._plan.create_generator("memory")).generate_text(size.file_bytes)
        steps = [write("file.txt", text), read("file.txt"), GLOB_CALL, GREP_CALL, LARGE_OUTPUT_CALL]
        idle_rss: Samples = defaultdict(list)
        idle_pss: Samples = defaultdict(list)
        peak_rss: Samples = defaultdict(list)
        for worker in self._shuffle_rounds(self._workers, 2):
            with self._start_session(worker, self._allocate_directory()) as started:
                pids = processes.list_process_tree(started.worker_pid)
                idle_rss[worker].append(processes.read_rss_megabytes(pids))
                idle_pss[worker].append(processes.read_pss_megabytes(pids))
            directory = self._allocate_directory()
            options = {**build_options(directory), "history_events": size.history_event_count}
            with self._start_session(worker, directory, workspace.path, **options) as started:
                verify_calls(started.session.run_turn(*steps))
                pids = processes.list_process_tree(started.worker_pid)
                peak_rss[worker].append(processes.read_peak_rss_megabytes(pids))
        title = "Memory of all processes, idle"
        yield Row("memory", title, "MB", dict(idle_rss), OFFICIAL_WORKERS, target=5, chart_label="Memory, idle")
        title = "The same, with shared pages counted once (PSS)"
        yield Row("memory", title, "MB", dict(idle_pss), OFFICIAL_WORKERS, target=10)
        row = Row("memory", "Memory of all processes, peak", "MB", dict(peak_rss), OFFICIAL_WORKERS)
        yield _add_target_if_large(row, size, 4, "Memory, peak")

    def measure_rerun(self) -> Iterator[Row]:
        """Times a later run of a session whose memory stores have not changed, at the largest size only.

        The runner keeps its files between runs, as in a Pod. An official worker removes them, so that each of its runs
        does the same work, and it is run only once.
        """
        size, builds = self._plan.sizes[-1], [build.name for build in self._plan.builds]
        text_generator = TextGenerator(self._plan.create_generator("rerun"))
        memories = text_generator.generate_memories(size.rerun_memories_per_store, RERUN_MEMORY_BYTES)
        stores = [self._simulator.store(memories, name=f"store-{index}") for index in range(size.rerun_store_count)]
        directories = {worker: self._allocate_directory() for worker in self._workers}
        environments = {worker: self._simulator.create_environment() for worker in self._workers}
        sessions = {
            worker: environments[worker].session(memory=[store.at(directory / "mnt" / store.id) for store in stores])
            for worker, directory in directories.items()
        }

        def verify_file_count(worker: str, expected_count: int) -> None:
            if (file_count := len(list(directories[worker].glob("mnt/**/*.md")))) != expected_count:
                raise RuntimeError(f"contender {worker!r} has {file_count} memory files, not {expected_count}")

        def measure_run(worker: str) -> float:
            flags = ["--supervised", "--max-idle=200ms"] if worker in builds else []
            turn, claim = sessions[worker].send(FIRST_CALL), environments[worker].claim()
            os.sync()  # Otherwise the kernel would flush the previous run's files during this one.
            started_at = time.time()
            with run_contender(worker, self._plan.builds, claim, directories[worker], flags=flags):
                milliseconds = (wait_first_result(turn, RERUN_TIMEOUT_SECONDS) - started_at) * 1000
                verify_file_count(worker, len(stores) * len(memories))
                if worker in OFFICIAL_WORKERS:
                    sessions[worker].terminate()
            return milliseconds

        samples: Samples = defaultdict(list)
        for worker in OFFICIAL_WORKERS:
            samples[worker].append(measure_run(worker))
            verify_file_count(worker, 0)
        for build in builds:
            measure_run(build)
        for build in self._shuffle_rounds(builds, 3):
            samples[build].append(measure_run(build))
        resources = f"{len(stores)} x {len(memories):,} unchanged memories of {RERUN_MEMORY_BYTES // 1000} kB"
        row = Row("rerun", f"Start of a second run with {resources}", "ms", dict(samples), OFFICIAL_WORKERS)
        yield _add_target_if_large(row, size, 10)

    def _shuffle_rounds(self, contenders: Sequence[str], default_rounds: int) -> list[str]:
        return self._plan.shuffle_rounds(contenders, self._plan.scale_count(default_rounds))

    def _allocate_directory(self) -> Path:
        """Returns an unused path in the scratch directory."""
        return self._scratch_directory / str(next(self._counter))

    def _ensure_workspace(self, size: Size) -> Workspace:
        if size not in self._workspaces:
            generator, path = self._plan.create_generator(f"workspace {size.name}"), self._allocate_directory()
            self._workspaces[size] = generate_workspace(path, generator, size.tree_file_count, size.output_bytes)
            os.sync()  # Otherwise the kernel would flush these files during the measurements.
        return self._workspaces[size]

    def _create_skills_and_stores(self, size: Size) -> SessionOptionsFactory:
        text_generator = TextGenerator(self._plan.create_generator(f"downloads {size.name}"))
        skills = [
            self._simulator.skill(f"skill-{index}", text_generator.generate_skill())
            for index in range(size.skill_count)
        ]
        stores = [
            self._simulator.store(text_generator.generate_memories(size.memories_per_store), name=f"store-{index}")
            for index in range(size.store_count)
        ]
        return lambda directory: {
            "skills": skills,
            "memory": [store.at(directory / "mnt" / store.id) for store in stores],
        }

    @contextmanager
    def _start_session(
        self,
        contender: str,
        directory: Path,
        workdir: Path | None = None,
        flags: Sequence[str] = (),
        latency_seconds: float = 0,
        **session_options: Any,
    ) -> Iterator[StartedSession]:
        environment = self._simulator.create_environment()
        session = environment.session(**session_options)
        turn, claim = session.send(FIRST_CALL), environment.claim()
        with ExitStack() as stack:
            if latency_seconds:
                stack.enter_context(self._simulator.fault(faults.latency(latency_seconds)))
            started_at = time.time()
            pid = stack.enter_context(run_contender(contender, self._plan.builds, claim, directory, workdir, flags))
            stack.callback(session.terminate)
            yield StartedSession(session, pid, (wait_first_result(turn) - started_at) * 1000)

    @contextmanager
    def _start_sessions(self, contenders: Sequence[str], workdir: Path | None = None) -> Iterator[dict[str, Session]]:
        with ExitStack() as stack:
            yield {
                contender: stack.enter_context(
                    self._start_session(contender, self._allocate_directory(), workdir)
                ).session
                for contender in contenders
            }

    def _sample_start_times(
        self, default_rounds: int, build_options: SessionOptionsFactory, latency_seconds: float = 0
    ) -> Samples:
        samples: Samples = defaultdict(list)
        for contender in self._shuffle_rounds(self._contenders, default_rounds):
            directory = self._allocate_directory()
            options = build_options(directory)
            with self._start_session(contender, directory, latency_seconds=latency_seconds, **options) as started:
                samples[contender].append(started.start_milliseconds)
                # A worker continues without a skill that it failed to install, which would shorten its start time.
                installed_count = len(list(directory.glob("work/skills/*/SKILL.md")))
                expected_count = len(options.get("skills", []))
                if contender != BARE_CLIENT and installed_count != expected_count:
                    raise RuntimeError(
                        f"contender {contender!r} installed {installed_count} of {expected_count} skills"
                    )
        return dict(samples)

    def _sample_round_trips(
        self, sessions: dict[str, Session], steps: Sequence[Step], is_valid: ResultValidator = accept_any_result
    ) -> Samples:
        samples: Samples = defaultdict(list)
        for contender in self._shuffle_rounds(list(sessions), 5):
            validator = accept_any_result if contender == BARE_CLIENT else is_valid
            samples[contender] += measure_round_trips(sessions[contender], steps, validator)
        return dict(samples)

    def _sample_in_workspace(
        self, size: Size, step: Step, is_valid: ResultValidator, *references: ShellReference
    ) -> Samples:
        """Returns each worker's round-trip times for `step`, and the run times of `references`."""
        commands = dict(references)
        workdir = self._ensure_workspace(size).path
        samples: Samples = defaultdict(list)
        with self._start_sessions(self._workers, workdir) as sessions:
            for contender in self._shuffle_rounds([*self._workers, *commands], 20):
                if command := commands.get(contender):
                    started_at = time.perf_counter()
                    subprocess.run(["sh", "-c", command], cwd=workdir, stdout=subprocess.DEVNULL, check=True)
                    samples[contender].append((time.perf_counter() - started_at) * 1000)
                else:
                    samples[contender] += measure_round_trips(sessions[contender], [step], is_valid)
        return dict(samples)

    def _sample_idle_syncs(self, size: Size, worker: str) -> tuple[list[float], list[float]]:
        """Returns the CPU milliseconds and the memory request counts of syncs that find no change."""
        directory, sample_count = self._allocate_directory(), self._plan.scale_count(4)
        memories = TextGenerator(self._plan.create_generator("sync")).generate_memories(size.synced_memory_count)
        mount = self._simulator.store(memories).at(directory / "mnt/notes")
        flags = ["--memory-sync-interval", f"{SYNC_INTERVAL_SECONDS}s"]
        with self._start_session(worker, directory, flags=flags, memory=[mount]) as (session, pid, _):
            (directory / "work/file.txt").write_text("text")
            pids = processes.list_process_tree(pid)
            first_sequence = session.requests()[-1].sequence + 1

            def count_syncs() -> int:
                list_requests = session.requests("memory_list", since=first_sequence)
                return sum("page" not in request.query for request in list_requests)

            def wait_next_sync() -> SyncUsage:
                previous_count = count_syncs()
                wait_until(lambda: count_syncs() > previous_count, f"the next memory sync of {worker}", interval=0.2)
                time.sleep(SYNC_INTERVAL_SECONDS / 3)
                requests = session.requests(since=first_sequence)
                request_count = sum(request.route.startswith("memory_") for request in requests)
                return SyncUsage(processes.read_cpu_seconds(pids), request_count, count_syncs())

            # The official workers sync only after a tool call, and the runner stops listing memories without calls.
            session.send(*[pause(SYNC_INTERVAL_SECONDS + 0.5), read("file.txt")] * (sample_count + 20))
            snapshots = [wait_next_sync() for _ in range(sample_count + 1)]
        cpu_times, request_counts = [], []
        for before, after in itertools.pairwise(snapshots):
            sync_count = after.sync_count - before.sync_count
            cpu_times.append((after.cpu_seconds - before.cpu_seconds) * 1000 / sync_count)
            request_counts.append((after.request_count - before.request_count) / sync_count)
        return cpu_times, request_counts


def _add_target_if_large(row: Row, size: Size, target: float, chart_label: str | None = None) -> Row:
    return replace(row, target=target, chart_label=chart_label) if size is LARGE else row


def _create_history_options(size: Size) -> SessionOptionsFactory:
    return lambda _: {"history_events": size.history_event_count}


def _expect_substring(substring: str) -> ResultValidator:
    return lambda text: substring in text


def _expect_lines(line_count: int, substring: str) -> ResultValidator:
    """Accepts a result in which exactly `line_count` lines contain `substring`."""
    return lambda text: sum(substring in line for line in text.splitlines()) == line_count
