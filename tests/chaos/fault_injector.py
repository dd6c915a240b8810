"""Injects the faults of a chaos run."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from chaos.audit import IDENTITY_LABELS
from harness import faults
from harness.cluster import PVC_KIND, ROLE_LABEL, SESSION_KIND, SESSION_LABEL, Environment
from harness.cluster_admission import AdmissionWebhook
from harness.cluster_api import ApiError, JsonObject, wait_until
from harness.cluster_install import OPERATOR
from harness.cluster_node import signal_container

SESSION_FAULT_INTERVAL_SECONDS = (1, 4)
# A failover takes 10 s, during which no work item is claimed.
LEADER_FAULT_INTERVAL_SECONDS = (8, 30)
OBJECT_FAULT_INTERVAL_SECONDS = (2, 6)
DELAY_FAULT_INTERVAL_SECONDS = (8, 20)
# Each of these faults can block a session until its start deadline. A short run ends before the first one.
STUCK_VOLUME_INTERVAL_SECONDS = (120, 180)

ADMISSION_DELAY_SECONDS = 3
SLOW_ADMISSION_DURATION_SECONDS = 7
MOUNT_DELAY_SECONDS = 5
NEW_POD_TIMEOUT = 60


class FaultInjector:
    def __init__(
        self, environment: Environment, webhook: AdmissionWebhook, unfinished_session_ids: Container[str], seed: int
    ) -> None:
        """`unfinished_session_ids` has the sessions that will send another message, and changes during the run."""
        self.counts: Counter[str] = Counter()
        self._webhook, self._unfinished_session_ids = webhook, unfinished_session_ids
        self._stop_requested = threading.Event()
        self._environment, self._random = environment, random.Random(seed)
        self._namespace, self._operator = environment.namespace, environment.namespace.cluster.operator

    @contextmanager
    def run(self) -> Iterator[None]:
        """Injects each group of faults from its own thread during the block."""
        groups = [
            self._inject_session_faults,
            self._inject_leader_faults,
            self._inject_object_faults,
            self._inject_delays,
            self._inject_stuck_volumes,
        ]
        with ThreadPoolExecutor(len(groups)) as pool:
            futures = [pool.submit(inject_group) for inject_group in groups]
            try:
                yield
            finally:
                self._stop_requested.set()
            for future in futures:
                future.result()

    def _inject_session_faults(self) -> None:
        environment, namespace = self._environment, self._namespace
        self._inject_until_stopped(
            SESSION_FAULT_INTERVAL_SECONDS,
            {
                "Pod evicted": lambda: namespace.evict_pod(self._choose_running_pod()["metadata"]["name"]),
                "Pod deleted": lambda: namespace.delete("Pod", self._choose_running_pod()["metadata"]["name"]),
                "Pod force-deleted": lambda: namespace.delete(
                    "Pod", self._choose_running_pod()["metadata"]["name"], grace_period_seconds=0
                ),
                "runner killed": lambda: signal_container(self._choose_running_pod(), "runner", "KILL"),
                "sandbox killed": lambda: signal_container(self._choose_running_pod(), "sandbox", "KILL"),
                "streams cut": environment.cut_streams,
                "responses lost": lambda: environment.fault(faults.LOSE_RESPONSE, probability=0.3, seconds=3),
                "API errors": lambda: environment.fault(faults.status(503), probability=0.3, seconds=3),
                "API rate limit": lambda: environment.fault(faults.status(429, retry_after=1), count=2),
                "API outage": lambda: environment.fault(faults.OUTAGE, seconds=2),
            },
        )

    def _inject_leader_faults(self) -> None:
        self._inject_until_stopped(
            LEADER_FAULT_INTERVAL_SECONDS,
            {
                "leader killed": lambda: self._replace_leader(lambda _: None),
                "leader frozen and resumed": lambda: self._replace_leader(self._resume_after_failover),
                "leader shut down": lambda: self._operator.kube.delete("Pod", self._operator.wait_leader()),
            },
        )

    def _inject_object_faults(self) -> None:
        self._inject_until_stopped(
            OBJECT_FAULT_INTERVAL_SECONDS,
            {
                "SandboxSession deleted": lambda: self._namespace.delete(
                    SESSION_KIND, self._choose_sandbox_session()["metadata"]["name"]
                ),
                "SandboxSession restored without status": self._restore_without_status,
                "Pod label removed": lambda: self._remove_label("Pod", self._environment.selector),
                "Secret label removed": lambda: self._remove_label("Secret", self._environment.selector),
                "PVC label removed": lambda: self._remove_label(
                    PVC_KIND, f"{SESSION_LABEL}={self._choose_sandbox_session()['metadata']['name']}"
                ),
            },
        )

    def _inject_delays(self) -> None:
        self._inject_until_stopped(
            DELAY_FAULT_INTERVAL_SECONDS,
            {"admission delayed": self._delay_admission, "volume mount delayed": self._delay_volume_mount},
        )

    def _inject_stuck_volumes(self) -> None:
        self._inject_until_stopped(
            STUCK_VOLUME_INTERVAL_SECONDS,
            {
                "session volume stuck": lambda: self._block_next_pod({ROLE_LABEL: "session"}),
                "warm volume stuck": lambda: self._block_next_pod({ROLE_LABEL: "warm"}),
            },
        )

    def _inject_until_stopped(
        self, interval_range: tuple[float, float], injections: dict[str, Callable[[], object]]
    ) -> None:
        # The report also lists the faults that were never injected.
        for name in injections:
            self.counts[name] = 0
        while True:
            for name in self._random.sample(list(injections), len(injections)):
                if self._stop_requested.wait(self._random.uniform(*interval_range)):
                    return
                # The target may be deleted or not yet started. Only successful injections are counted.
                with suppress(ApiError, IndexError, KeyError, RuntimeError, TimeoutError):
                    injections[name]()
                    self.counts[name] += 1

    def _choose_running_pod(self) -> JsonObject:
        return self._random.choice(self._namespace.list("Pod", fields="status.phase=Running"))

    def _choose_sandbox_session(self) -> JsonObject:
        """Chooses one that has a PVC. Deleting another during a failover is an exception to the guarantees."""
        names = {pvc["metadata"]["labels"][SESSION_LABEL] for pvc in self._namespace.list(PVC_KIND, SESSION_LABEL)}
        items = [item for item in self._namespace.list(SESSION_KIND) if item["metadata"]["name"] in names]
        return self._random.choice(
            [item for item in items if item["spec"]["sessionId"] in self._unfinished_session_ids]
        )

    def _restore_without_status(self) -> None:
        """Raises `ApiError` if the operator rebuilds the deleted SandboxSession before it is restored."""
        item = self._choose_sandbox_session()
        metadata = {key: item["metadata"][key] for key in ("name", "labels")}
        self._namespace.delete(SESSION_KIND, metadata["name"])
        self._namespace.create({**{key: item[key] for key in ("apiVersion", "kind", "spec")}, "metadata": metadata})

    def _remove_label(self, kind: str, selector: str) -> None:
        """Removes one identity label from one object that matches `selector`. The operator must restore it."""
        metadata = self._random.choice(self._namespace.list(kind, selector))["metadata"]
        label = self._random.choice([label for label in IDENTITY_LABELS if label in metadata["labels"]])
        self._namespace.patch(kind, metadata["name"], {"metadata": {"labels": {label: None}}})

    def _delay_admission(self) -> None:
        with self._webhook.delay_writes(self._namespace, ADMISSION_DELAY_SECONDS):
            self._stop_requested.wait(SLOW_ADMISSION_DURATION_SECONDS)

    def _delay_volume_mount(self) -> None:
        with self._webhook.block_new_pods(self._namespace, {}) as volume_name:
            try:
                self._wait_pod_with_volume(volume_name)
                self._stop_requested.wait(MOUNT_DELAY_SECONDS)
            finally:
                self._namespace.apply_config_map(volume_name, {})

    def _block_next_pod(self, labels: dict[str, str]) -> None:
        with self._webhook.block_new_pods(self._namespace, labels) as volume_name:
            self._wait_pod_with_volume(volume_name)

    def _wait_pod_with_volume(self, volume_name: str) -> None:
        def has_pod_with_volume() -> bool:
            if self._stop_requested.is_set():
                raise RuntimeError(f"the run ended before a Pod had the volume {volume_name}")
            pods = self._namespace.list("Pod", fields="status.phase=Pending")
            return any(volume["name"] == volume_name for pod in pods for volume in pod["spec"]["volumes"])

        wait_until(has_pod_with_volume, f"a Pod with the volume {volume_name}", NEW_POD_TIMEOUT)

    def _replace_leader(self, while_frozen: Callable[[JsonObject], None]) -> None:
        """Freezes the leader, calls `while_frozen`, and deletes the leader's Pod.

        Killing only the container would increase its restart backoff each time.
        """
        self._operator.kube.wait_rolled_out(OPERATOR)
        pod = self._operator.kube.get("Pod", self._operator.wait_leader())
        signal_container(pod, "operator", "STOP")
        try:
            while_frozen(pod)
        finally:
            self._operator.kube.delete("Pod", pod["metadata"]["name"], grace_period_seconds=1)

    def _resume_after_failover(self, pod: JsonObject) -> None:
        time.sleep(13)
        signal_container(pod, "operator", "CONT")
        time.sleep(2)
