"""Injects faults into one namespace through an admission webhook: slow writes, stuck volumes and platforms' rules."""

import base64
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from harness import ROOT
from harness.cluster import Cluster, Namespace
from harness.cluster_api import JsonObject, wait_until
from harness.cluster_install import SANDBOX_IMAGE
from harness.cluster_platforms import build_idle_pod
from harness.cluster_servers import create_certificates, start_server

SERVICE_NAME = "admission"
PORT = 8443
PROBE_NAME = "admission-probe"


@dataclass(frozen=True)
class AdmissionWebhook:
    """The server of tests/cluster/servers/admission.py. It affects no request until a method registers it."""

    server_namespace: Namespace
    ca_certificate: str

    @contextmanager
    def delay_writes(self, namespace: Namespace, seconds: float) -> Iterator[None]:
        """Delays each creation and update of a Pod, Secret, PVC or SandboxSession in `namespace` by `seconds`."""
        rule = {
            "operations": ["CREATE", "UPDATE"],
            "apiGroups": ["", "sandbox-operator.dev"],
            "resources": ["pods", "secrets", "persistentvolumeclaims", "sandboxsessions"],
        }
        probe = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": PROBE_NAME}}
        with self._register("ValidatingWebhookConfiguration", f"/delay/{seconds}", namespace, rule, {}):
            wait_until(lambda: "is in effect" in namespace.dry_run_apply(probe), "the API server to call the webhook")
            yield

    @contextmanager
    def block_new_pods(self, namespace: Namespace, labels: Mapping[str, str]) -> Iterator[str]:
        """Adds a volume that cannot be mounted to each new Pod with `labels`, and yields the volume's name.

        Creating a ConfigMap with that name lets the Pods start. The API server applies the webhook asynchronously, so
        the first Pods may be unaffected.
        """
        name = f"stuck-{secrets.token_hex(3)}"
        rule = {"operations": ["CREATE"], "apiGroups": [""], "resources": ["pods"]}
        with self._register("MutatingWebhookConfiguration", f"/mount/{name}", namespace, rule, labels):
            yield name

    def emulate_openshift(self, namespace: Namespace, user_id: int) -> AbstractContextManager[None]:
        """Gives each new Pod the user and fsGroup `user_id`, and refuses one that asks for another."""
        return self._mutate_new_pods(namespace, f"/openshift/{user_id}")

    def emulate_autopilot(self, namespace: Namespace) -> AbstractContextManager[None]:
        """Lowers each new Pod's limits on memory and ephemeral storage to its requests."""
        return self._mutate_new_pods(namespace, "/autopilot/memory.ephemeral-storage")

    @contextmanager
    def _mutate_new_pods(self, namespace: Namespace, path: str) -> Iterator[None]:
        rule = {"operations": ["CREATE"], "apiGroups": [""], "resources": ["pods"]}
        probe = build_idle_pod(PROBE_NAME)
        with self._register("MutatingWebhookConfiguration", path, namespace, rule, {}):
            wait_until(lambda: "is in effect" in namespace.dry_run_apply(probe), "the API server to call the webhook")
            yield

    @contextmanager
    def _register(
        self, kind: str, path: str, namespace: Namespace, rule: JsonObject, labels: Mapping[str, str]
    ) -> Iterator[None]:
        service = {"namespace": self.server_namespace.name, "name": SERVICE_NAME, "port": PORT, "path": path}
        webhook = {
            "name": "faults.example.com",
            "clientConfig": {"service": service, "caBundle": base64.b64encode(self.ca_certificate.encode()).decode()},
            "rules": [{**rule, "apiVersions": ["*"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "objectSelector": {"matchLabels": dict(labels)},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            # The API server may still call a webhook shortly after its configuration and its server are deleted.
            "failurePolicy": "Ignore",
        }
        name = f"{namespace.name}-{secrets.token_hex(3)}"
        header = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}}
        namespace.create({**header, "webhooks": [webhook]})
        try:
            yield
        finally:
            namespace.delete(kind, name)


@contextmanager
def start_admission_webhook(cluster: Cluster) -> Iterator[AdmissionWebhook]:
    """Runs the server in its own namespace, so that a test's quotas and Pod faults do not affect it."""
    namespace = cluster.create_unique_namespace(SERVICE_NAME)
    try:
        ca_certificate, tls_pem = create_certificates(f"{SERVICE_NAME}.{namespace.name}.svc")
        command = ["python3", "-c", (ROOT / "tests/cluster/servers/admission.py").read_text()]
        variables = {"TLS_PEM": tls_pem, "PORT": str(PORT), "PROBE_NAME": PROBE_NAME}
        start_server(namespace, SERVICE_NAME, SANDBOX_IMAGE, command, PORT, variables)
        yield AdmissionWebhook(namespace, ca_certificate)
    finally:
        namespace.delete_namespace()


@contextmanager
def enforce_pod_policy(namespace: Namespace, operations: list[str], expression: str) -> Iterator[None]:
    """Refuses the namespace's Pod `operations` for which the CEL `expression` is false, after a short delay."""
    header = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": namespace.name}}
    constraints = {
        "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": operations}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
    }
    specs = {
        "ValidatingAdmissionPolicy": {"matchConstraints": constraints, "validations": [{"expression": expression}]},
        "ValidatingAdmissionPolicyBinding": {"policyName": namespace.name, "validationActions": ["Deny"]},
    }
    try:
        for kind, spec in specs.items():
            namespace.create({**header, "kind": kind, "spec": spec})
        yield
    finally:
        for kind in specs:
            namespace.delete(kind, namespace.name)
