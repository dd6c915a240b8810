"""Support for a cluster without a node: the operator as a local process, and a fake kubelet."""

import http.client
import json
import os
import re
import ssl
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from bench.builds import Build
from harness.cluster_api import CLUSTER_TIMEOUT, JsonObject, KubeClient, KubectlProxy, wait_until
from harness.cluster_install import OPERATOR_IMAGE, SANDBOX_IMAGE, get_state_directory, read_state_file

NAMESPACE = "bench"


class DirectApiConnection(KubectlProxy):
    """Connects directly to the API server, because `kubectl proxy` would compete for CPU with the operator."""

    def __init__(self) -> None:
        self._local, self._resources = threading.local(), {}
        self._host = read_state_file("node-port").partition(":")[0]
        self._tls = ssl.create_default_context(cafile=get_state_directory() / "ca.crt")
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The cluster's CA has no key usage extension.
        self._tls.load_cert_chain(get_state_directory() / "client.crt", get_state_directory() / "client.key")

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPSConnection(self._host, 6443, timeout=CLUSTER_TIMEOUT, context=self._tls)


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def count_api_writes(kube: KubeClient) -> int:
    """Returns the number of write requests for the kinds that the operator manages, including no-op writes."""
    kinds = "selfhostedenvironments|sandboxsessions|pods|secrets|persistentvolumeclaims|networkpolicies|events"
    pattern = rf'^apiserver_request_total{{.*resource="(?:{kinds})".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*}} (\S+)$'
    return sum(int(float(count)) for count in re.findall(pattern, kube.proxy.request("GET", "/metrics"), re.MULTILINE))


@contextmanager
def run_operator(build: Build, simulator_url: str, scratch_directory: Path) -> Iterator[int]:
    """Runs the operator of `build` with its default settings, and yields its PID once it is the leader."""
    config_path, log_path = scratch_directory / "config.json", scratch_directory / "operator.log"
    settings = {"runnerImage": OPERATOR_IMAGE, "sandboxImage": SANDBOX_IMAGE, "allowedBaseUrls": [simulator_url]}
    config_path.write_text(json.dumps(settings))
    flags = [f"--config={config_path}", "--name=bench", f"--namespace={NAMESPACE}"]
    flags += ["--listen=127.0.0.1:0", "--canary-listen=127.0.0.1:0"]
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [str(build.binary_directory / "sandbox-operator"), "run", *flags]
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(command, stderr=log_file, env=variables)
    try:
        wait_until(
            lambda: "leading" in log_path.read_text() or process.poll() is not None, "the operator to become the leader"
        )
        yield process.pid
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited early with code {process.returncode}")
    except Exception as error:
        error.add_note(f"the operator's log:\n{log_path.read_text()[-3000:]}")
        raise
    finally:
        process.terminate()
        process.wait()


class FakeKubelet:
    """Records the time at which each new Pod appears on a watch, and sets its phase to Running."""

    def __init__(self, kube: KubeClient) -> None:
        self.pod_observed_at: dict[str, float] = {}
        self._kube = kube
        self._status_updates: list[Future[str]] = []

    def wait_for_pods(self, count: int) -> None:
        wait_until(lambda: len(self.pod_observed_at) >= count, f"{count} Pods", timeout=180)
        for status_update in self._status_updates:
            status_update.result()

    @contextmanager
    def run(self) -> Iterator["FakeKubelet"]:
        stop_event = threading.Event()
        with ThreadPoolExecutor(9) as pool:
            watch_future = pool.submit(self._watch_pods, stop_event, pool)
            try:
                yield self
            finally:
                stop_event.set()
                watch_future.result()

    def _watch_pods(self, stop_event: threading.Event, pool: ThreadPoolExecutor) -> None:
        """Repeats short watches, because the server closes a watch that lags. Each first lists the Pending Pods."""
        metadata_only_headers = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}
        # Without resourceVersion, the server would wait until its cache reaches the latest write of any kind.
        query = {"resourceVersion": "0", "timeoutSeconds": "5", "fieldSelector": "status.phase=Pending"}
        with closing(self._kube.proxy.connect()) as connection:
            while not stop_event.is_set():
                connection.request(
                    "GET", self._kube.build_path("Pod", watch="true", **query), None, metadata_only_headers
                )
                for line in connection.getresponse():
                    if line.startswith(b'{"type":"ADDED"'):
                        observed_at, name = time.time(), json.loads(line)["object"]["metadata"]["name"]
                        if name not in self.pod_observed_at:
                            self._status_updates.append(pool.submit(self._set_pod_running, name))
                            self.pod_observed_at[name] = observed_at

    def _set_pod_running(self, name: str) -> str:
        def build_container_status(name: str) -> JsonObject:
            state = {"running": {"startedAt": format_timestamp(time.time())}}
            return {"name": name, "image": "image", "imageID": "", "ready": True, "restartCount": 0, "state": state}

        status = {
            "phase": "Running",
            "containerStatuses": [build_container_status(name) for name in ("runner", "sandbox")],
        }
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._kube.proxy.request(
            "PATCH", self._kube.build_path("Pod", f"{name}/status"), {"status": status}, headers
        )
