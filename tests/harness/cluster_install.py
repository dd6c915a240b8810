"""Installs the chart and the simulator in the test cluster."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import ROOT
from harness.cluster_api import JsonObject, KubeClient, get_field, run_program, wait_until

CHART = ROOT / "charts" / "sandbox-operator"

OPERATOR = "sandbox-operator"  # The name of its release, namespace, Deployment and Lease.
SIMULATOR = "agents-simulator"  # The name of its namespace, Deployment and Service.
SIMULATOR_PORT = 8080
NODE_PORT = 30080  # The only node port that tests/cluster/cluster exposes.

SIMULATOR_URL = f"http://{SIMULATOR}.{SIMULATOR}.svc:{SIMULATOR_PORT}"
# A second allowed base URL, which is unreachable until a test creates this Service.
ALTERNATE_SERVICE = "spare"
ALTERNATE_URL = f"http://{ALTERNATE_SERVICE}.{SIMULATOR}.svc:{SIMULATOR_PORT}"

OPERATOR_IMAGE = "localhost/sandbox-operator:test"  # It has no /bin/bash.
SANDBOX_IMAGE = "localhost/sandbox-operator-sandbox:test"
PLAIN_IMAGE = "localhost/plain-debian:test"
# The operator image of the earlier revision that `tests/cluster/cluster baseline` loaded.
BASELINE_REPOSITORY = "localhost/baseline-operator"
BASELINE_IMAGE = f"{BASELINE_REPOSITORY}:test"

RESTRICTED_CONTAINER = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def get_state_directory() -> Path:
    """Returns the test cluster's state directory.

    Only `cluster exec` sets the variable, so the tests can never modify another cluster.
    """
    if "TEST_CLUSTER_STATE" not in os.environ:
        raise RuntimeError("run this through `make test-cluster`, `make demo` or `tests/cluster/cluster exec`")
    return Path(os.environ["TEST_CLUSTER_STATE"])


def read_state_file(name: str) -> str:
    return (get_state_directory() / name).read_text().strip()


def get_stock_image(name: str) -> str:
    """Returns an image that `tests/cluster/cluster stock-images` loaded."""
    if not (get_state_directory() / f"images/stock-{name}").exists():
        raise RuntimeError(f"the stock image {name!r} is not loaded: run `make cluster-stock-images`")
    return f"localhost/stock-{name}:test"


@contextmanager
def acquire_lock(name: str, shared: bool = False) -> Iterator[None]:
    """Holds the file lock `name`, which all processes that use this cluster share."""
    with (get_state_directory() / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def build_restricted_namespace(name: str) -> JsonObject:
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def deep_merge(base: JsonObject, changes: JsonObject) -> JsonObject:
    """Returns `base` with `changes` merged in recursively. A value of None removes its key."""
    result = dict(base)
    for key, value in changes.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = deep_merge(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


class Operator:
    """The operator's Helm release. A test that modifies it must be marked `exclusive`."""

    def __init__(self, kube: KubeClient) -> None:
        self.kube = kube.in_namespace(OPERATOR)
        self._digest_file = get_state_directory() / "installed"

    def get_default_values(self) -> JsonObject:
        return {
            "image": {"repository": "localhost/sandbox-operator", "tag": "test"},
            "imagePullPolicy": "Never",
            # The real API is not in this list, so the operator can never send a request to it.
            "allowedBaseUrls": [SIMULATOR_URL, ALTERNATE_URL],
            "pollsPerMinute": 6000,
            # The image tag is constant, so this annotation restarts the operator after a rebuild.
            "podAnnotations": {"test/image": read_state_file("images/sandbox-operator")},
        }

    def run_helm(self, *arguments: str, stdin: str = "") -> str:
        self.mark_changed()
        return run_program("helm", "--namespace", OPERATOR, *arguments, stdin=stdin)

    def install(self, chart: Path = CHART, **values: object) -> None:
        """Installs or upgrades the release with `values` merged over the defaults, and waits for the rollout."""
        self.kube.apply(build_restricted_namespace(OPERATOR))
        arguments = ["upgrade", "--install", "--force-conflicts", "--history-max=3", "--values=-", OPERATOR, str(chart)]
        self.run_helm(*arguments, stdin=json.dumps(deep_merge(self.get_default_values(), values)))
        self.kube.wait_rolled_out(OPERATOR)

    def install_baseline(self, **values: object) -> None:
        """Changes the release to the chart and the operator image that `tests/cluster/cluster baseline` loaded."""
        chart = get_state_directory() / "baseline" / CHART.relative_to(ROOT)
        if not chart.exists():
            raise RuntimeError(f"the baseline's chart {chart} is missing: run `make cluster-baseline`")
        self.install(chart, image={"repository": BASELINE_REPOSITORY}, sandboxImage=SANDBOX_IMAGE, **values)

    def ensure_installed(self) -> None:
        """Installs the release with the default values, unless the same chart and values are already installed."""
        files = [path.read_text() for path in sorted(CHART.rglob("*")) if path.is_file()]
        desired_digest = hashlib.sha256(json.dumps([self.get_default_values(), files]).encode()).hexdigest()
        if not self._digest_file.exists() or self._digest_file.read_text() != desired_digest:
            self.install()
            self._digest_file.write_text(desired_digest)

    def mark_changed(self) -> None:
        self._digest_file.unlink(missing_ok=True)

    def list_pod_names(self) -> list[str]:
        return [pod["metadata"]["name"] for pod in self.kube.list("Pod", f"app.kubernetes.io/name={OPERATOR}")]

    def count_restarts(self) -> int:
        pods = self.kube.list("Pod", f"app.kubernetes.io/name={OPERATOR}")
        return sum(status["restartCount"] for pod in pods for status in pod["status"].get("containerStatuses", []))

    def wait_leader(self) -> str:
        """Waits until a Pod holds the leader Lease, and returns its name."""

        def find_holder() -> str | None:
            identity = get_field(self.kube.find("Lease", OPERATOR), "spec.holderIdentity") or ""
            return next((pod for pod in self.list_pod_names() if identity.startswith(pod)), None)

        return wait_until(find_holder, "a leader")

    def get_logs(self) -> str:
        return "".join(self.kube.get_logs(pod) for pod in self.list_pod_names())

    def get_metrics(self) -> str:
        return self.kube.http_get(self.wait_leader(), 8080, "/metrics")


def build_simulator_service(name: str) -> JsonObject:
    spec = {"selector": {"app": SIMULATOR}, "ports": [{"port": SIMULATOR_PORT}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def install_simulator(kube: KubeClient) -> None:
    kube = kube.in_namespace(SIMULATOR)
    container = {
        "name": "simulator",
        "image": f"localhost/{SIMULATOR}:test",
        "imagePullPolicy": "Never",
        "args": ["--listen", f"0.0.0.0:{SIMULATOR_PORT}"],
        "resources": {"requests": {"cpu": "100m"}},
        "securityContext": RESTRICTED_CONTAINER,
    }
    template = {
        "metadata": {
            "labels": {"app": SIMULATOR},
            "annotations": {"test/image": read_state_file(f"images/{SIMULATOR}")},
        },
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1, "enableServiceLinks": False},
    }
    spec = {"selector": {"matchLabels": {"app": SIMULATOR}}, "strategy": {"type": "Recreate"}, "template": template}
    node_port_patch = {"spec": {"type": "NodePort", "ports": [{"port": SIMULATOR_PORT, "nodePort": NODE_PORT}]}}
    kube.apply(build_restricted_namespace(SIMULATOR))
    kube.apply(deep_merge(build_simulator_service(SIMULATOR), node_port_patch))
    kube.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": SIMULATOR}, "spec": spec})
    kube.wait_rolled_out(SIMULATOR)
