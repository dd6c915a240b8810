"""Servers that a test runs in its own namespace, and the examples that use them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import ROOT
from harness.cluster import SIMULATOR_PEER, Namespace
from harness.cluster_api import JsonObject, get_condition, run_program
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE

SERVERS_IMAGE = "localhost/test-servers:test"
WEB_PORT = 8443
API_TLS_PROXY_PORT = 8444
MIRROR_PORT = 8080


@dataclass(frozen=True)
class Server:
    """A Pod and a Service, both called `name`."""

    name: str
    port: int
    url: str

    def build_network_spec(self) -> JsonObject:
        """Returns a `spec.network` that allows egress to this server and to the simulator."""
        peer = {"podSelector": {"matchLabels": {"app": self.name}}, "ports": [{"port": self.port}]}
        return {"allow": [SIMULATOR_PEER, peer]}


def build_service(name: str, app: str, port: int, target_port: int) -> JsonObject:
    spec = {"selector": {"app": app}, "ports": [{"port": port, "targetPort": target_port}]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def build_service_url(namespace: Namespace, name: str, port: int) -> str:
    return f"http://{name}.{namespace.name}.svc:{port}"


def start_server(
    namespace: Namespace, name: str, image: str, command: Sequence[str], port: int, env: Mapping[str, str]
) -> Server:
    """Runs `command` in a Pod behind a Service, and waits until it listens on `port`."""
    container = {
        "name": name,
        "image": image,
        "command": command,
        "env": [{"name": key, "value": value} for key, value in {"HOME": "/tmp", **env}.items()],
        "readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1, "timeoutSeconds": 30},
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": RESTRICTED_CONTAINER,
    }
    spec = {"containers": [container], "volumes": [{"name": "tmp", "emptyDir": {}}], "terminationGracePeriodSeconds": 1}
    service = build_service(name, name, port, port)
    # Without this, the first client could connect before kube-proxy has added the endpoint.
    service["spec"]["publishNotReadyAddresses"] = True
    namespace.apply(service)
    metadata = {"name": name, "labels": {"app": name}}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    namespace.wait_object("Pod", name, lambda pod: get_condition(pod, "Ready").get("status") == "True")
    return Server(name, port, build_service_url(namespace, name, port))


def start_web_server(namespace: Namespace, **env: str) -> Server:
    program = (ROOT / "tests/cluster/servers/web.py").read_text()
    return start_server(namespace, "web", SANDBOX_IMAGE, ["python3", "-c", program], WEB_PORT, env)


def start_package_mirror(namespace: Namespace) -> Server:
    program = (ROOT / "tests/cluster/servers/mirror.py").read_text()
    env = {"MIRROR_URL": build_service_url(namespace, "mirror", MIRROR_PORT)}
    return start_server(namespace, "mirror", SANDBOX_IMAGE, ["python3", "-c", program], MIRROR_PORT, env)


def create_certificates(*hosts: str) -> tuple[str, str]:
    """Returns, as PEM, a new CA's certificate, and a certificate for `hosts` that it signed with its private key."""
    with TemporaryDirectory() as directory:
        ca, ca_key, leaf, key = (str(Path(directory, name)) for name in ("ca", "ca-key", "leaf", "key"))
        openssl_request = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        run_program(
            *openssl_request, "-subj", "/CN=test CA", "-addext", "keyUsage=keyCertSign", "-keyout", ca_key, "-out", ca
        )
        alternative_names = "subjectAltName=" + ",".join(f"DNS:{host}" for host in hosts)
        extensions = ["-addext", alternative_names, "-addext", "basicConstraints=CA:FALSE"]
        run_program(
            *openssl_request,
            "-subj",
            "/CN=server",
            "-CA",
            ca,
            "-CAkey",
            ca_key,
            *extensions,
            "-keyout",
            key,
            "-out",
            leaf,
        )
        return Path(ca).read_text(), Path(leaf).read_text() + Path(key).read_text()


def load_namespaced_example(name: str, namespace: Namespace) -> dict[str, JsonObject]:
    """Returns the objects of deploy/examples/`name`.yaml by kind, moved to `namespace`."""
    text = (ROOT / "deploy/examples" / f"{name}.yaml").read_text().replace(": agents", f": {namespace.name}")
    lines = run_program(
        "kubectl", "create", "--dry-run=client", "--validate=false", "-ojsonpath={@}{'\\n'}", "-f-", stdin=text
    )
    return {item["kind"]: item for item in map(json.loads, lines.splitlines())}


def load_example_hooks(name: str, namespace: Namespace, **variables: str) -> JsonObject:
    """Returns the `spec.hooks` of the example `name`, with the values of `variables` overridden."""
    hooks: JsonObject = load_namespaced_example(name, namespace)["SelfHostedEnvironment"]["spec"]["hooks"]
    for variable in hooks["env"]:
        if variable["name"] in variables:
            variable["value"] = variables.pop(variable["name"])
    assert not variables, f"the hooks of {name} do not define {sorted(variables)}"
    return hooks
