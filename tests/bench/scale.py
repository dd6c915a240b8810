"""The parts that need only an API server: a burst of work items, and a large fleet of sessions."""

import hashlib
import json
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from bench import manifests, processes
from bench.bare_client import Connection
from bench.builds import Build
from bench.control_plane import (
    NAMESPACE,
    DirectApiConnection,
    FakeKubelet,
    count_api_writes,
    format_timestamp,
    run_operator,
)
from bench.plan import LARGE, Plan
from bench.results import OURS, Row, Samples, TargetKind
from harness import ROOT
from harness.cluster import ENVIRONMENT_KIND, ENVIRONMENT_LABEL, KEY_ENTRY, PVC_KIND, SESSION_KIND, SESSION_LABEL
from harness.cluster_api import JsonObject, KubeClient, get_field, run_program, wait_until
from harness.simulator import Environment, Simulator

API_VERSION = "sandbox-operator.dev/v1alpha1"
# It equals the number of work items that the operator claims concurrently.
CONNECTION_COUNT = 32
DEFAULT_POLLS_PER_MINUTE = 600
SECONDS_PER_DAY = 86_400
PLAIN_CLIENT, EMPTY_CLUSTER = "plain client", "empty cluster"
STORAGE_CLASS = {
    "apiVersion": "storage.k8s.io/v1",
    "kind": "StorageClass",
    "metadata": {"name": "unbound", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
    "provisioner": "kubernetes.io/no-provisioner",
    "volumeBindingMode": "WaitForFirstConsumer",
}


class IdleUsage(NamedTuple):
    cpu_percent: float
    kubernetes_write_count: int
    api_requests_per_minute: float


class FleetMeasurement(NamedTuple):
    idle: IdleUsage
    claim_latencies: list[float]
    rss_megabytes: float
    peak_rss_megabytes: float


@contextmanager
def open_benchmark(plan: Plan, scratch_directory: Path) -> Iterator["ScaleBenchmark"]:
    run_program("kubectl", "apply", "--server-side", "--filename", str(ROOT / "crds"))
    run_program("kubectl", "wait", "--for=condition=Established", "crd", "--all")
    kube = KubeClient(DirectApiConnection(), NAMESPACE)
    kube.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    kube.apply(STORAGE_CLASS)
    kube.wait_object("ServiceAccount", "default")
    with Simulator.start() as simulator:
        yield ScaleBenchmark(plan, kube, simulator, scratch_directory)


class ScaleBenchmark:
    """Both parts use only the plan's largest size."""

    def __init__(self, plan: Plan, kube: KubeClient, simulator: Simulator, scratch_directory: Path) -> None:
        self._plan, self._kube, self._simulator, self._scratch_directory = plan, kube, simulator, scratch_directory
        self._size = plan.sizes[-1]
        self._agent_id = simulator.create_agent()

    def measure_burst(self) -> Iterator[Row]:
        samples: Samples = defaultdict(list)
        for build, round_count in self._plan.split_into_blocks(self._plan.scale_count(2)):
            for _ in range(round_count):
                environment = self._simulator.create_environment(
                    work_requests_per_minute=None, lease_ttl_seconds=SECONDS_PER_DAY
                )
                samples[build.name].append(self._measure_operator_burst(build, environment))
                session_objects = self._read_session_objects(environment)
                self._delete_all_objects()
                if build.name == OURS:
                    samples[PLAIN_CLIENT].append(self._measure_plain_client_burst(session_objects))
                    self._delete_all_objects()
        title = f"A burst of {self._size.burst_item_count} items, to the last Pod"
        row = Row("burst", title, "s", dict(samples), (PLAIN_CLIENT,), TargetKind.MAX_RATIO)
        # Reaching 80% of the plain client's rate equals taking 1.25 times its time.
        yield self._add_target_if_large(row, 1.25)

    def measure_fleet(self) -> Iterator[Row]:
        """Creates the fleet once, because that takes minutes, and then starts each build's operator on it."""
        size = self._size
        environments = [
            self._simulator.create_environment(lease_ttl_seconds=SECONDS_PER_DAY) for _ in range(size.environment_count)
        ]
        with self._run_operator(self._plan.builds[0]):
            claim_latencies = {EMPTY_CLUSTER: self._sample_claim_latencies(environments[0])}
            self._start_live_sessions(environments)
        # No operator runs during these steps, so the measurements include its start on a full cluster.
        for environment in environments:
            self._acquire_leases(environment, environment.list_work_items())
        self._create_sleeping_sessions(environments)
        # The sleeping sessions' PVCs have the first release's form. The baseline goes first, as before an upgrade.
        builds = reversed(self._plan.builds)
        measurements = {build.name: self._measure_operator_on_fleet(build, environments) for build in builds}

        fleet = f"{size.environment_count} environments, {size.live_session_count:,} live"
        fleet += f" and {size.sleeping_session_count:,} sleeping sessions"
        for title, unit, attribute, limit in [
            (f"{fleet}: the operator's memory", "MB", "rss_megabytes", 200),
            ("The operator's peak memory", "MB", "peak_rss_megabytes", 200),
            ("The operator's idle CPU", "% of a core", "idle.cpu_percent", 2),
            ("Idle writes, apart from the leader's Lease", "", "idle.kubernetes_write_count", 0),
            ("Polls and session checks", "a minute", "idle.api_requests_per_minute", DEFAULT_POLLS_PER_MINUTE),
        ]:
            samples = {name: [attrgetter(attribute)(measurement)] for name, measurement in measurements.items()}
            yield self._add_target_if_large(Row("fleet", title, unit, samples, target_kind=TargetKind.MAX_VALUE), limit)
        claim_latencies |= {name: measurement.claim_latencies for name, measurement in measurements.items()}
        title = "Poll response to Pod creation"
        row = Row("fleet", title, "ms", claim_latencies, (EMPTY_CLUSTER,), TargetKind.MAX_RATIO)
        yield self._add_target_if_large(row, 2)

    def _measure_operator_burst(self, build: Build, environment: Environment) -> float:
        """Returns the seconds from the operator's first poll of a full queue to the creation of the last Pod."""
        item_count = self._size.burst_item_count
        with self._run_operator(build), FakeKubelet(self._kube).run() as kubelet:
            self._queue_sessions(environment, item_count)
            self._apply_environment(environment)
            kubelet.wait_for_pods(item_count)
            elapsed_seconds = max(kubelet.pod_observed_at.values()) - environment.requests("poll")[0].at
            self._wait_sessions_running([environment], item_count)
        return elapsed_seconds

    def _measure_plain_client_burst(self, session_objects: list[JsonObject]) -> float:
        """Returns the seconds that it takes to create a copy of `session_objects` for each work item of a burst."""
        original_name, template = session_objects[0]["metadata"]["name"], json.dumps(session_objects)

        def create_copy(index: int) -> None:
            self._create_with_dependents(json.loads(template.replace(original_name, f"plain-{index}")))

        with FakeKubelet(self._kube).run() as kubelet:
            started_at = time.time()
            with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
                list(pool.map(create_copy, range(self._size.burst_item_count)))
            kubelet.wait_for_pods(self._size.burst_item_count)
            return max(kubelet.pod_observed_at.values()) - started_at

    def _measure_operator_on_fleet(self, build: Build, environments: Sequence[Environment]) -> FleetMeasurement:
        self._reset_sleeping_counts()
        expected_count = self._size.sleeping_session_count
        with self._run_operator(build) as pid:
            wait_until(
                lambda: self._count_sessions(environments, "sleeping") == expected_count,
                f"the environments' statuses to count {expected_count} sleeping sessions",
            )
            self._wait_for_pvc_migration()
            time.sleep(self._plan.scale_count(10))
            idle_usage = self._measure_idle_usage(pid, duration_seconds=self._plan.scale_count(30))
            earlier_work_ids = set(environments[0].list_work_items())
            claim_latencies = self._sample_claim_latencies(environments[0])
            rss, peak_rss = processes.read_rss_megabytes([pid]), processes.read_peak_rss_megabytes([pid])
        # The next build must find the sessions that were just claimed in the same state as the other live sessions.
        self._acquire_leases(environments[0], set(environments[0].list_work_items()) - earlier_work_ids)
        return FleetMeasurement(idle_usage, claim_latencies, rss, peak_rss)

    def _wait_for_pvc_migration(self) -> None:
        """An operator patches each PVC that another release wrote, once."""

        def has_stopped_writing() -> bool:
            initial_write_count = count_api_writes(self._kube)
            time.sleep(2)
            return count_api_writes(self._kube) == initial_write_count

        wait_until(has_stopped_writing, "the operator to finish patching PVCs", timeout=600)

    def _add_target_if_large(self, row: Row, target: float) -> Row:
        return replace(row, target=target) if self._size is LARGE else row

    def _run_operator(self, build: Build) -> AbstractContextManager[int]:
        return run_operator(build, self._simulator.url, self._scratch_directory)

    def _queue_sessions(self, environment: Environment, count: int) -> list[str]:
        """Creates `count` sessions, and returns their IDs."""
        body = {"agent": self._agent_id, "environment_id": environment.id}
        with Connection(self._simulator.url) as api:
            return [api.request_json("POST", "/v1/sessions", body)["id"] for _ in range(count)]

    def _acquire_leases(self, environment: Environment, work_ids: Iterable[str]) -> None:
        """Sends the first heartbeat of each work item, as its runner would on a cluster with a node."""
        with Connection(self._simulator.url, environment.key) as api:
            for work_id in work_ids:
                api.request_json("POST", f"{environment.work_path}/{work_id}/heartbeat")

    def _apply_environment(self, environment: Environment) -> None:
        metadata = {"name": _to_slug(environment.id)}
        spec = {
            "environmentId": environment.id,
            "environmentKeySecretRef": metadata,
            "baseUrl": self._simulator.url,
            "maxSessions": 1000,
            "network": {"enforcement": "Unchecked"},
        }
        secret_data = {KEY_ENTRY: environment.key}
        self._kube.apply({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": secret_data})
        self._kube.apply({"apiVersion": API_VERSION, "kind": ENVIRONMENT_KIND, "metadata": metadata, "spec": spec})

    def _count_sessions(self, environments: Sequence[Environment], phase: str) -> int:
        environment_ids = {environment.id for environment in environments}
        return sum(
            get_field(resource, f"status.sessions.{phase}") or 0
            for resource in self._kube.list(ENVIRONMENT_KIND)
            if resource["spec"]["environmentId"] in environment_ids
        )

    def _reset_sleeping_counts(self) -> None:
        """Zeroes the counts that a previous operator wrote, since a correct count signals that a start is complete."""
        for resource in self._kube.list(ENVIRONMENT_KIND):
            if get_field(resource, "status.sessions.sleeping"):
                subresource = f"{resource['metadata']['name']}/status"
                self._kube.patch(ENVIRONMENT_KIND, subresource, {"status": {"sessions": {"sleeping": 0}}})

    def _wait_sessions_running(self, environments: Sequence[Environment], count: int) -> None:
        wait_until(lambda: self._count_sessions(environments, "running") >= count, f"{count} sessions to be Running")

    def _read_session_objects(self, environment: Environment) -> list[JsonObject]:
        """Returns one session's SandboxSession, Secret, PVC and Pod, without the fields that the server sets."""
        sandbox_session = self._kube.list(SESSION_KIND, f"{ENVIRONMENT_LABEL}={environment.id}")[0]
        status_fields = {"Secret": "secret", PVC_KIND: "volumeClaim", "Pod": "pod"}
        dependents = [self._kube.get(kind, sandbox_session["status"][field]) for kind, field in status_fields.items()]
        for dependent in dependents:
            dependent.pop("status", None)
        resources, retained_keys = [sandbox_session, *dependents], ("name", "labels", "annotations", "ownerReferences")
        for resource in resources:
            resource["metadata"] = {key: value for key, value in resource["metadata"].items() if key in retained_keys}
        return resources

    def _create_with_dependents(self, resources: list[JsonObject]) -> None:
        """Creates the first of `resources`, and then the others, whose owner references point to it."""

        def create_resource(resource: JsonObject) -> str:
            return self._kube.proxy.request("POST", self._kube.build_path(resource["kind"]), resource)

        owner, *dependents = resources
        owner_uid = json.loads(create_resource(owner))["metadata"]["uid"]
        for dependent in dependents:
            for reference in dependent["metadata"].get("ownerReferences", []):
                reference["uid"] = owner_uid
            create_resource(dependent)

    def _delete_all_objects(self) -> None:
        """Deletes dependents before owners, so that the garbage collector is idle during the next measurement."""
        kinds = ["Pod", PVC_KIND, "Secret", SESSION_KIND, "NetworkPolicy", ENVIRONMENT_KIND]
        for kind in kinds:
            self._kube.proxy.request("DELETE", self._kube.build_path(kind))
        wait_until(lambda: not any(self._kube.list(kind) for kind in kinds), f"namespace {NAMESPACE} to be empty")

    def _sample_claim_latencies(self, environment: Environment) -> list[float]:
        """Returns the milliseconds from a poll's response until the work item's Pod appears on a watch."""
        self._apply_environment(environment)
        latencies = []
        with FakeKubelet(self._kube).run() as kubelet:
            for pod_count in range(1, 2 + self._plan.scale_count(20)):
                [session_id] = self._queue_sessions(environment, 1)
                kubelet.wait_for_pods(pod_count)
                polled_at = environment.list_work_items()[session_id].runs[-1].polled_at
                assert polled_at
                latencies.append((max(kubelet.pod_observed_at.values()) - polled_at) * 1000)
        # The first sample includes opening connections.
        return latencies[1:]

    def _start_live_sessions(self, environments: Sequence[Environment]) -> None:
        sessions_per_environment = self._size.live_session_count // len(environments)
        with FakeKubelet(self._kube).run() as kubelet:
            for environment in environments:
                self._queue_sessions(environment, sessions_per_environment)
                self._apply_environment(environment)
            kubelet.wait_for_pods(sessions_per_environment * len(environments))
        work_item_count = sum(len(environment.list_work_items()) for environment in environments)
        self._wait_sessions_running(environments, work_item_count)

    def _create_sleeping_sessions(self, environments: Sequence[Environment]) -> None:
        """Creates each one's stopped work item, SandboxSession and PVC directly. Running them would take too long."""
        generator = self._plan.create_generator("sleeping sessions")
        sessions_per_environment = self._size.sleeping_session_count // len(environments)
        session_objects = []
        with Connection(self._simulator.url) as api:
            for environment in environments:
                for session_id in self._queue_sessions(environment, sessions_per_environment):
                    api.request_json("POST", f"{environment.work_path}/{session_id}/stop", {"force": True})
                    sleeping_since = time.time() - generator.uniform(0, 30 * SECONDS_PER_DAY)
                    session_objects.append(_build_sleeping_session(environment.id, session_id, sleeping_since))
        with ThreadPoolExecutor(CONNECTION_COUNT) as pool:
            list(pool.map(self._create_with_dependents, session_objects))

    def _measure_idle_usage(self, pid: int, duration_seconds: float) -> IdleUsage:
        initial_write_count = count_api_writes(self._kube)
        # This request marks the current position in the simulator's request log.
        self._simulator.api.request_json("GET", f"/v1/environments/{self._simulator.create_environment().id}")
        first_sequence = self._simulator.requests("environment_retrieve")[-1].sequence
        initial_cpu_seconds, started_at = processes.read_cpu_seconds([pid]), time.time()
        time.sleep(duration_seconds)
        cpu_seconds, ended_at = processes.read_cpu_seconds([pid]) - initial_cpu_seconds, time.time()
        requests = self._simulator.requests(since=first_sequence)
        request_count = sum(started_at <= request.at < ended_at for request in requests)
        return IdleUsage(
            cpu_percent=100 * cpu_seconds / (ended_at - started_at),
            kubernetes_write_count=count_api_writes(self._kube) - initial_write_count,
            api_requests_per_minute=request_count * 60 / (ended_at - started_at),
        )


def _to_slug(identifier: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", identifier.lower()))[:32].rstrip("-")


def _build_sleeping_session(environment_id: str, session_id: str, sleeping_since: float) -> list[JsonObject]:
    """Returns a SandboxSession in the Sleeping phase, and its PVC."""
    # The operator ignores a SandboxSession whose name is not derived from its IDs in this way.
    name = f"{_to_slug(session_id)}-{hashlib.sha256(f'{environment_id}/{session_id}'.encode()).hexdigest()[:16]}"
    labels = {"app.kubernetes.io/managed-by": "sandbox-operator", ENVIRONMENT_LABEL: environment_id}
    since = format_timestamp(sleeping_since)
    sandbox_session = {
        "apiVersion": API_VERSION,
        "kind": SESSION_KIND,
        "metadata": {"name": name, "labels": labels},
        "spec": {"environmentId": environment_id, "sessionId": session_id},
        "status": {"phase": "Sleeping", "since": since, "runs": 1, "volumeClaim": name, "workspace": "Used"},
    }
    pvc = manifests.build_pvc(name)
    pvc["metadata"] |= {
        "labels": {**labels, SESSION_LABEL: name, "sandbox-operator.dev/role": "session"},
        "ownerReferences": [{"apiVersion": API_VERSION, "kind": SESSION_KIND, "name": name, "controller": True}],
    }
    return [sandbox_session, pvc]
