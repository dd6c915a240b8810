"""The parts that need a node: the time to a Pod's first result, compared with the latency of Kubernetes itself."""

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from bench import images, manifests
from bench.builds import Build
from bench.contenders import run_contender
from bench.plan import Plan
from bench.results import BASELINE, OURS, PYTHON, Row, Samples, TargetKind, select_samples
from bench.timing import FIRST_CALL, measure_queue_latency, measure_round_trips, queue_session, wait_first_result
from harness import simulator
from harness.cluster import ENVIRONMENT_KIND, SESSION_LABEL, Cluster, Environment, Namespace
from harness.cluster_api import ApiError, wait_until
from harness.cluster_install import PLAIN_IMAGE
from harness.workers import Workers

# The kubelet syncs a Pod again only after it next lists the containers, which it does once a second.
KUBELET_RELIST_DELAY_SECONDS = 1.5

SECRET_REFRESH, SECRET_REFRESH_WITHOUT_VOLUME = "Secret refresh", "Secret refresh, no volume"
BARE_POD, STANDALONE_RUNNER = "bare Pod", "runner alone"
DEFAULT_IMAGE = "default image"
UNCHECKED = "no canary"

# Prints the Secret's value and the time whenever the value changes. `read` on an empty pipe sleeps without a fork.
WATCH_SECRET_SCRIPT = """
exec 3<> <(:)
while true; do
  read -r value </workspace/value
  [[ $value == "$previous_value" ]] || echo "$value $EPOCHREALTIME"
  previous_value=$value
  read -rt 0.002 -u 3
done
"""


@contextmanager
def open_benchmark(plan: Plan, scratch_directory: Path) -> Iterator["NodeBenchmark"]:
    for build in plan.builds:
        if build.revision:
            images.load_baseline(build.revision, build.profile)
    with Cluster() as cluster:
        cluster.install()
        namespace = cluster.create_unique_namespace("bench")
        try:
            yield NodeBenchmark(plan, namespace, scratch_directory)
        finally:
            namespace.delete_namespace()


class NodeBenchmark:
    def __init__(self, plan: Plan, namespace: Namespace, scratch_directory: Path) -> None:
        self._plan, self._namespace, self._scratch_directory = plan, namespace, scratch_directory
        self._agent_id = namespace.cluster.simulator.create_agent()
        self._generator = plan.create_generator("node")
        self._counter = itertools.count()
        self._installed_build = plan.builds[0]

    def measure_warm(self) -> Iterator[Row]:
        [samples] = self._measure_in_blocks(60, self._measure_warm_block)
        title, row_samples = "Warm: work queued to first result", select_samples(samples, SECRET_REFRESH)
        row = Row("warm", title, "ms", row_samples, (SECRET_REFRESH,), TargetKind.MAX_RATIO, 1.25)
        yield row
        yield replace(row, title="The same, p95", target=2, statistic="p95")
        title, reference = "The same, against a Pod with no workspace", SECRET_REFRESH_WITHOUT_VOLUME
        yield Row("warm", title, "ms", select_samples(samples, reference), (reference,), TargetKind.MAX_RATIO)

    def measure_cold(self) -> Iterator[Row]:
        cold_starts, resumes = self._measure_in_blocks(11, self._measure_cold_block)
        # The official worker cannot resume from a volume, so both of its rows use its cold start.
        resumes[PYTHON] = cold_starts[PYTHON]
        for title, samples, chart_label in [
            ("Cold: work queued to first result", cold_starts, "Kubernetes: work queued to first result, new Pod"),
            ("Resume from a volume", resumes, None),
        ]:
            yield Row("cold", title, "ms", select_samples(samples, BARE_POD), (BARE_POD,), TargetKind.MAX_RATIO, 1.3)
            title = "The same, against the official poller and Pod"
            yield Row(
                "cold", title, "ms", select_samples(samples, PYTHON), (PYTHON,), target=2, chart_label=chart_label
            )

    def measure_canary(self) -> Iterator[Row]:
        [samples] = self._measure_in_blocks(10, self._measure_canary_block)
        title = "Cold start with the network canary"
        yield Row("canary", title, "ms", samples, (UNCHECKED,), TargetKind.MAX_RATIO)

    def measure_seed(self) -> Iterator[Row]:
        """Measures no baseline, because a revision that copies nothing from the image does not do the same work."""
        self._install_build(self._plan.builds[0])
        small, large = "another image", "an image with 180 MB in 10,000 files in its home"
        image_names = {DEFAULT_IMAGE: None, small: PLAIN_IMAGE, large: images.LARGE_HOME_IMAGE}
        cold_starts: Samples = defaultdict(list)
        resumes: Samples = defaultdict(list)
        with ExitStack() as stack:
            environments = {
                contender: stack.enter_context(self._create_environment(maxIdle="200ms", image=image))
                for contender, image in image_names.items()
            }
            for contender in self._plan.shuffle_rounds(list(environments), self._plan.scale_count(7)):
                cold_start, resume = self._measure_cold_start_and_resume(environments[contender])
                cold_starts[contender].append(cold_start)
                resumes[contender].append(resume)
        for contender in (small, large):
            for title, samples in [(f"Cold start from {contender}", cold_starts), ("Its resume", resumes)]:
                row_samples = {OURS: samples[contender], DEFAULT_IMAGE: samples[DEFAULT_IMAGE]}
                yield Row("seed", title, "ms", row_samples, (DEFAULT_IMAGE,), TargetKind.MAX_RATIO)

    def measure_containers(self) -> Iterator[Row]:
        [samples] = self._measure_in_blocks(10, self._measure_containers_block)
        title = "Round trip of bash `true` through the two containers"
        yield Row("containers", title, "ms", samples, (STANDALONE_RUNNER,), TargetKind.MAX_RATIO, 1.5)

    def _measure_in_blocks(self, default_rounds: int, measure_block: Callable[[int], list[Samples]]) -> list[Samples]:
        """Calls `measure_block(round_count)` with each build installed, and merges the samples of each quantity.

        `measure_block` stores the installed build's samples under OURS. The baseline's blocks also run the references,
        so that both builds get the same load, but those reference samples are discarded.
        """
        merged: defaultdict[int, Samples] = defaultdict(dict)
        for build, round_count in self._plan.split_into_blocks(self._plan.scale_count(default_rounds)):
            self._install_build(build)
            for index, samples in enumerate(measure_block(round_count)):
                retained_samples = samples if build.name == OURS else {build.name: samples[OURS]}
                for contender, values in retained_samples.items():
                    merged[index].setdefault(contender, []).extend(values)
        return list(merged.values())

    def _install_build(self, build: Build) -> None:
        """Upgrades the Helm release to the chart and image of `build`, and waits until its operator is the leader."""
        if build == self._installed_build:
            return
        operator = self._namespace.cluster.operator
        if build.name == BASELINE:
            operator.install_baseline()
        else:
            operator.ensure_installed()
        operator.wait_leader()
        self._installed_build = build

    def _measure_warm_block(self, round_count: int) -> list[Samples]:
        """Interleaves the contenders, because the kubelet's state spreads the samples of each over 200 ms."""
        samples: Samples = defaultdict(list)
        with self._create_environment(warmPool={"size": 1}) as environment:
            watcher_pods = {
                SECRET_REFRESH: self._start_secret_watcher(has_volume=True),
                SECRET_REFRESH_WITHOUT_VOLUME: self._start_secret_watcher(has_volume=False),
            }
            for _ in range(round_count):
                wait_until(lambda: _has_only_a_warm_pod(environment), "a warm Pod")
                self._sleep_with_jitter(KUBELET_RELIST_DELAY_SECONDS)
                for contender in self._generator.sample(list(watcher_pods), len(watcher_pods)):
                    samples[contender] += self._measure_secret_refresh(watcher_pods[contender])
                    self._sleep_with_jitter(0)
                samples[OURS].append(self._measure_warm_start(environment))
        return [samples]

    def _measure_cold_block(self, round_count: int) -> list[Samples]:
        """Returns the samples of cold starts and of resumes."""
        cold_starts: Samples = defaultdict(list)
        resumes: Samples = defaultdict(list)
        with (
            self._create_environment(maxIdle="200ms") as environment,
            self._run_official_poller() as official_environment,
        ):
            for contender in self._plan.shuffle_rounds([OURS, BARE_POD, PYTHON], round_count):
                if contender == OURS:
                    cold_start, resume = self._measure_cold_start_and_resume(environment)
                    cold_starts[contender].append(cold_start)
                    resumes[contender].append(resume)
                elif contender == BARE_POD:
                    pvc_name = f"bare-{next(self._counter)}"
                    cold_starts[contender].append(self._measure_bare_pod_start(pvc_name, create_pvc=True))
                    resumes[contender].append(self._measure_bare_pod_start(pvc_name, create_pvc=False))
                else:
                    self._sleep_with_jitter()
                    session, turn = queue_session(official_environment, self._agent_id)
                    cold_starts[contender].append(measure_queue_latency(session, turn))
                    session.terminate()
                    self._delete_pods()
        return [cold_starts, resumes]

    def _measure_canary_block(self, round_count: int) -> list[Samples]:
        samples: Samples = defaultdict(list)
        with (
            self._create_environment("Required", maxIdle="200ms") as checked,
            self._create_environment(maxIdle="200ms") as unchecked,
        ):
            environments = {OURS: checked, UNCHECKED: unchecked}
            for contender in self._plan.shuffle_rounds(list(environments), round_count):
                self._sleep_with_jitter()
                session, turn = queue_session(environments[contender], self._agent_id)
                samples[contender].append(measure_queue_latency(session, turn))
                environments[contender].wait_sleeping(session)
        return [samples]

    def _measure_cold_start_and_resume(self, environment: Environment) -> tuple[float, float]:
        self._sleep_with_jitter()
        session, turn = queue_session(environment, self._agent_id)
        cold_start = measure_queue_latency(session, turn)
        environment.wait_sleeping(session)
        self._sleep_with_jitter()
        resume = measure_queue_latency(session, session.send(FIRST_CALL))
        environment.wait_sleeping(session)
        return cold_start, resume

    def _measure_containers_block(self, round_count: int) -> list[Samples]:
        samples: Samples = defaultdict(list)
        steps = [FIRST_CALL] * self._plan.scale_count(40)
        standalone_environment = self._namespace.cluster.simulator.create_environment()
        with self._create_environment() as environment:
            pod_session, turn = queue_session(environment, self._agent_id)
            standalone_session, _ = queue_session(standalone_environment, self._agent_id)
            sessions = {OURS: pod_session, STANDALONE_RUNNER: standalone_session}
            wait_first_result(turn)
            claim = standalone_environment.claim()
            with run_contender(self._installed_build.name, self._plan.builds, claim, self._scratch_directory):
                self._sleep_with_jitter()
                for contender in self._plan.shuffle_rounds(list(sessions), round_count):
                    samples[contender] += measure_round_trips(sessions[contender], steps)
                standalone_session.terminate()
            pod_session.terminate()
        return [samples]

    def _sleep_with_jitter(self, seconds: float = 0.4) -> None:
        """Lets the kubelet finish with the previous Pod. The jitter randomizes the phase of its 100 ms loops."""
        time.sleep(seconds + self._generator.uniform(0, 0.2))

    @contextmanager
    def _create_environment(self, enforcement: str = "Unchecked", **spec: object) -> Iterator[Environment]:
        """The references verify no NetworkPolicy, so only the `canary` part waits for the CNI."""
        spec["network"] = {"enforcement": enforcement}
        # podTemplate=None selects the default resource requests and limits instead of the tests' small ones.
        environment = self._namespace.create_environment(name=None, switches=None, podTemplate=None, **spec)
        environment.wait_ready()
        yield environment
        self._namespace.delete(ENVIRONMENT_KIND, environment.name)
        self._delete_pods()

    def _delete_pods(self) -> None:
        for pod in self._namespace.list("Pod"):
            self._namespace.delete("Pod", pod["metadata"]["name"])
        wait_until(lambda: not self._namespace.list("Pod"), "all Pods to be deleted")

    def _wait_logged_time(self, pod_name: str, label: str, timeout: float = 120) -> float:
        """Waits until the Pod logs a line `LABEL TIMESTAMP`, and returns the timestamp."""

        def find_logged_time() -> float | None:
            with suppress(ApiError):  # The container has not started.
                lines = (line.split() for line in self._namespace.get_logs(pod_name).splitlines())
                return next((float(words[1]) for words in lines if words[0] == label), None)
            return None

        # Reading the log earlier or more often would slow the operation that is being timed.
        time.sleep(0.3)
        return wait_until(find_logged_time, f"Pod {pod_name} to log {label!r}", timeout, interval=0.3)

    def _measure_bare_pod_start(self, pvc_name: str, *, create_pvc: bool) -> float:
        """Returns the milliseconds from the first create request to the Pod's first command."""
        pod_name, command = f"bare-{next(self._counter)}", ["/bin/bash", "-c", "echo started $EPOCHREALTIME"]
        self._sleep_with_jitter()
        started_at = time.time()
        if create_pvc:
            self._namespace.create(manifests.build_pvc(pvc_name))
        self._namespace.create(
            manifests.build_pod(pod_name, command, {"persistentVolumeClaim": {"claimName": pvc_name}})
        )
        elapsed_seconds = self._wait_logged_time(pod_name, "started") - started_at
        self._delete_pods()
        return elapsed_seconds * 1000

    def _measure_warm_start(self, environment: Environment) -> float:
        session, turn = queue_session(environment, self._agent_id)
        milliseconds = measure_queue_latency(session, turn)
        pod_name = environment.wait_pod(session)["metadata"]["name"]
        if not pod_name.startswith("warm-"):
            raise RuntimeError(f"session {session.id} runs in Pod {pod_name}, which is not a warm Pod")
        session.terminate()
        return milliseconds

    def _start_secret_watcher(self, *, has_volume: bool) -> str:
        """Starts a Pod that runs WATCH_SECRET_SCRIPT, and returns the name that the Pod and its Secret share."""
        name = f"secret-watcher-{next(self._counter)}"
        self._namespace.apply_secret(name, {"value": "start"})
        pod = manifests.build_pod(name, ["/bin/bash", "-c", WATCH_SECRET_SCRIPT], {"secret": {"secretName": name}})
        if has_volume:
            self._namespace.create(manifests.build_pvc(name))
            pod["spec"]["volumes"].append({"name": "data", "persistentVolumeClaim": {"claimName": name}})
            pod["spec"]["containers"][0]["volumeMounts"].append({"name": "data", "mountPath": "/data"})
        self._namespace.create(pod)
        self._wait_logged_time(name, "start")
        return name

    def _measure_secret_refresh(self, watcher_name: str) -> list[float]:
        """Patches a Secret and its Pod, and returns the milliseconds until the Pod reads the new value, if it does."""
        value, started_at = str(next(self._counter)), time.time()
        self._namespace.patch("Secret", watcher_name, {"stringData": {"value": value}})
        self._namespace.patch("Pod", watcher_name, {"metadata": {"annotations": {"refresh": value}}})
        # The kubelet may sync the Pod before its cache has the new Secret. Such a sample is not a lower bound, so it is
        # discarded.
        with suppress(TimeoutError):
            return [(self._wait_logged_time(watcher_name, value, timeout=5) - started_at) * 1000]
        return []

    @contextmanager
    def _run_official_poller(self) -> Iterator[simulator.Environment]:
        environment = self._namespace.cluster.simulator.create_environment()
        command = [sys.executable, "-P", images.OFFICIAL_POD_DIRECTORY / "poller.py", self._namespace.name]
        variables = {"ANTHROPIC_ENVIRONMENT_ID": environment.id, "ANTHROPIC_ENVIRONMENT_KEY": environment.key}
        with Workers(self._scratch_directory) as workers:
            poller = workers.start(command, environment.api.url, env=variables)
            try:
                wait_until(lambda: environment.requests("poll"), "the official poller's first poll")
                yield environment
            finally:
                poller.terminate()


def _has_only_a_warm_pod(environment: Environment) -> bool:
    # This lists the Pods because the environment's status may still count the Pod that the previous session took.
    pods = environment.list_objects("Pod")
    return (
        len(pods) == 1
        and SESSION_LABEL not in pods[0]["metadata"]["labels"]
        and pods[0]["status"]["phase"] == "Running"
    )
