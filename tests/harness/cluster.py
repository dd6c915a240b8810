"""The test cluster, its namespaces, and the environments that the operator serves in them."""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from harness import simulator
from harness.cluster_api import (
    CLUSTER_TIMEOUT,
    ApiError,
    JsonObject,
    KubeClient,
    KubectlProxy,
    get_condition,
    get_field,
    wait_until,
)
from harness.cluster_install import (
    SIMULATOR,
    SIMULATOR_PORT,
    SIMULATOR_URL,
    Operator,
    acquire_lock,
    build_restricted_namespace,
    deep_merge,
    install_simulator,
    read_state_file,
)
from harness.session import Session

ENVIRONMENT_KIND = "SelfHostedEnvironment"
SESSION_KIND = "SandboxSession"
PVC_KIND = "PersistentVolumeClaim"
ENVIRONMENT_LABEL = "sandbox-operator.dev/environment-id"
SESSION_LABEL = "sandbox-operator.dev/session"
ROLE_LABEL = "sandbox-operator.dev/role"
KEY_ENTRY = "environment-key"

SIMULATOR_PEER = {
    "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": SIMULATOR}},
    "ports": [{"port": SIMULATOR_PORT}],
}


class Cluster:
    """A connection to the test cluster. `install()` deploys the operator and the simulator."""

    def __init__(self) -> None:
        self.backend = read_state_file("backend")
        self.kube = KubeClient(KubectlProxy())
        self.operator = Operator(self.kube)
        self.simulator = simulator.Simulator(f"http://{read_state_file('node-port')}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kube.proxy.close()

    def install(self) -> None:
        """Deploys what is missing or outdated. It is idempotent and fast, so every test calls it."""
        with acquire_lock("install"):
            install_simulator(self.kube)
            self.operator.ensure_installed()
        wait_until(self._is_simulator_healthy, "the simulator to be healthy")

    def _is_simulator_healthy(self) -> bool:
        with suppress(OSError):
            return self.simulator.api.request("GET", "/_sim/health", timeout=5).status == 200
        return False

    def create_namespace(self, name: str) -> "Namespace":
        self.kube.apply(build_restricted_namespace(name))
        namespace = Namespace(self, name)
        namespace.wait_object("ServiceAccount", "default")  # Admission rejects Pods until it exists.
        return namespace

    def create_runtime_class(self, name: str, **fields: object) -> None:
        """Creates a RuntimeClass whose handler is runc."""
        header = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}}
        self.kube.apply({**header, "handler": "runc", **fields})

    def create_unique_namespace(self, name_prefix: str) -> "Namespace":
        return self.create_namespace(
            f"{re.sub('[^a-z0-9]+', '-', name_prefix.lower())[:40].strip('-')}-{secrets.token_hex(3)}"
        )


class Namespace(KubeClient):
    """A namespace that enforces the restricted Pod Security Standard."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        super().__init__(cluster.kube.proxy, name)
        self.cluster = cluster
        self.name = name

    def dry_run_apply(self, manifest: JsonObject) -> str:
        """Returns the API server's error message for `manifest`, or "accepted"."""
        try:
            self.apply(manifest, dry_run=True)
        except ApiError as error:
            return str(error)
        return "accepted"

    def apply_secret(self, name: str, entries: Mapping[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries})

    def apply_config_map(self, name: str, entries: Mapping[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": entries})

    def create_unapplied_environment(
        self, name: str | None = None, switches: JsonObject | None = None
    ) -> "Environment":
        """Creates an environment in the simulator only, for a test that applies the Secret and resource itself."""
        created = self.cluster.simulator.create_environment(**switches or {})
        return Environment(self, created.id, name or f"env-{secrets.token_hex(3)}")

    def create_environment(
        self, name: str | None = None, switches: JsonObject | None = None, **spec: object
    ) -> "Environment":
        """Creates an environment, its key Secret and its resource, without waiting for the operator."""
        environment = self.create_unapplied_environment(name, switches)
        environment.store_key()
        environment.apply(**spec)
        return environment

    def apply_quota(self, hard: Mapping[str, object], name: str = "team") -> None:
        """Applies a ResourceQuota with the limits `hard`, and waits until it is enforced."""
        limits = {resource: str(limit) for resource, limit in hard.items()}
        self.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": limits}})
        self.wait_object("ResourceQuota", name, lambda quota: quota["status"].get("hard") == quota["spec"]["hard"])

    def configure_enforcer(self, option: str, value: object) -> None:
        """Sets one of the annotations in tests/cluster/backends/local/policy_rules.py. None removes it."""
        annotations = {f"test.sandbox-operator.dev/{option}": None if value is None else str(value)}
        self.patch("Namespace", self.name, {"metadata": {"annotations": annotations}})

    def evict_pod(self, pod: str) -> None:
        self.create({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}, f"{pod}/eviction")

    def wait_event(self, reason: str) -> str:
        """Waits for an Event with `reason`, and returns the message of the first one."""
        return str(
            wait_until(lambda: self.list("Event", fields=f"reason={reason}"), f"an Event with reason {reason}")[0][
                "message"
            ]
        )

    def delete_namespace(self) -> None:
        self.delete("Namespace", self.name)

    def collect_diagnostics(self) -> str:
        """Returns the namespace's statuses, Events and logs, for a failure report."""
        lines = [
            f"{kind} {item['metadata']['name']}: {json.dumps(item.get('status'))}"
            for kind in (ENVIRONMENT_KIND, SESSION_KIND, PVC_KIND)
            for item in self.list(kind)
        ]
        lines += [f"Pod {row}" for row in self.get_table("Pod")]
        lines += [f"Event {row['Object']} {row['Reason']}: {row['Message']}" for row in self.get_table("Event")[-60:]]
        for pod in self.list("Pod"):
            name = pod["metadata"]["name"]
            for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]:
                with suppress(ApiError):  # The container has not started, or its Pod was just deleted.
                    lines += [f"--- log of {name}/{container['name']}", self.get_logs(name, container["name"], tail=40)]
        with suppress(ApiError):
            operator_lines = [line for line in self.cluster.operator.get_logs().splitlines() if self.name in line]
            lines += ["--- operator log lines that mention this namespace", *operator_lines[-60:]]
        return "\n".join(lines)


class Environment(simulator.Environment):
    """A simulator environment with its `SelfHostedEnvironment`. The resource and its Secret are called `name`."""

    def __init__(self, namespace: Namespace, id: str, name: str) -> None:
        super().__init__(namespace.cluster.simulator, id)
        self.namespace = namespace
        self.name = name
        self.selector = f"{ENVIRONMENT_LABEL}={id}"

    def store_key(self, key: str | None = None) -> None:
        self.namespace.apply_secret(self.name, {KEY_ENTRY: self.key if key is None else key})

    def build_manifest(self, **spec: object) -> JsonObject:
        """Returns the resource, with `spec` deep-merged over the test cluster's defaults. None removes a field."""
        default_spec = {
            "environmentId": self.id,
            "environmentKeySecretRef": {"name": self.name, "key": KEY_ENTRY},
            "baseUrl": SIMULATOR_URL,
            "network": {"allow": [SIMULATOR_PEER]},
            # Small requests, so that many Pods fit on a small node.
            "podTemplate": {
                "resources": {"requests": {"cpu": "5m", "memory": "16Mi"}},
                "runnerResources": {"requests": {"cpu": "5m", "memory": "16Mi"}},
            },
        }
        return {
            "apiVersion": "sandbox-operator.dev/v1alpha1",
            "kind": ENVIRONMENT_KIND,
            "metadata": {"name": self.name},
            "spec": deep_merge(default_spec, spec),
        }

    def apply(self, **spec: object) -> JsonObject:
        return self.namespace.apply(self.build_manifest(**spec))

    def patch(self, **spec: object) -> JsonObject:
        return self.namespace.patch(ENVIRONMENT_KIND, self.name, {"spec": spec})

    def get_resource(self) -> JsonObject:
        return self.namespace.get(ENVIRONMENT_KIND, self.name)

    def wait_condition(
        self, condition_type: str, status: bool, reason: str | None = None, timeout: float = CLUSTER_TIMEOUT
    ) -> JsonObject:
        """Waits until the condition has `status` and `reason` for the current generation, and returns it."""

        def is_reached(resource: JsonObject) -> bool:
            condition = get_condition(resource, condition_type)
            is_current = get_field(resource, "status.observedGeneration") == resource["metadata"]["generation"]
            return is_current and condition.get("status") == str(status) and reason in (None, condition["reason"])

        return get_condition(
            self.namespace.wait_object(ENVIRONMENT_KIND, self.name, is_reached, timeout), condition_type
        )

    def wait_ready(self) -> None:
        self.wait_condition("Ready", True)

    def list_objects(self, kind: str) -> list[JsonObject]:
        """Lists the objects of `kind` that have this environment's label, such as Pods, work Secrets or PVCs."""
        return self.namespace.list(kind, self.selector)

    def find_sandbox_session(self, session: Session) -> JsonObject | None:
        """Returns the session's SandboxSession, or None if it does not exist."""
        return next((item for item in self.list_objects(SESSION_KIND) if item["spec"]["sessionId"] == session.id), None)

    def wait_phase(self, session: Session, *phases: str, timeout: float = CLUSTER_TIMEOUT) -> JsonObject:
        """Waits until the session's SandboxSession is in one of `phases`, and returns it."""

        def find_in_phase() -> JsonObject | None:
            sandbox_session = self.find_sandbox_session(session)
            return sandbox_session if get_field(sandbox_session, "status.phase") in phases else None

        return wait_until(find_in_phase, f"{session.id} to be {' or '.join(phases)}", timeout)

    def wait_reason(self, session: Session, reason: str) -> JsonObject:
        """Waits until the session's SandboxSession has `status.reason` equal to `reason`, and returns the status."""

        def find_status() -> JsonObject | None:
            status: JsonObject = get_field(self.find_sandbox_session(session), "status")
            return status if get_field(status, "reason") == reason else None

        return wait_until(find_status, f"{session.id} to have status.reason {reason}")

    def wait_status(self, path: str, value: object) -> None:
        """Waits until the status field at `path`, such as `queue.depth`, equals `value`."""
        self.namespace.wait_object(
            ENVIRONMENT_KIND, self.name, lambda resource: get_field(resource, f"status.{path}") == value
        )

    def wait_pod(self, session: Session) -> JsonObject:
        """Waits until the session is Running, and returns its Pod."""
        return self.namespace.get("Pod", self.wait_phase(session, "Running")["status"]["pod"])

    def wait_sleeping(self, session: Session) -> JsonObject:
        """Waits until the session is Sleeping and its Pod and Secret are deleted, and returns its SandboxSession."""
        sandbox_session = self.wait_phase(session, "Sleeping")
        selector = f"{SESSION_LABEL}={sandbox_session['metadata']['name']}"

        def are_deleted() -> bool:
            return not any(self.namespace.list(kind, selector) for kind in ("Pod", "Secret"))

        wait_until(are_deleted, f"the Pod and Secret of {session.id} to be deleted")
        return sandbox_session
