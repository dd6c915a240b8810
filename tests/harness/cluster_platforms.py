"""Reproduces the networks of managed clusters: a second IP family, and a DNS cache in a Pod."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import yaml

from harness import ROOT
from harness.cluster import Cluster
from harness.cluster_api import JsonObject, get_condition, wait_until
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE, get_state_directory

PLATFORMS_DIRECTORY = ROOT / "deploy" / "platforms"
IPV6_POD_RANGE = "fd00:10:244::/64"


def load_platform_values(name: str) -> JsonObject:
    values: JsonObject = yaml.safe_load((PLATFORMS_DIRECTORY / f"{name}.yaml").read_text())
    return values


def build_idle_pod(name: str) -> JsonObject:
    container = {"name": "idle", "image": SANDBOX_IMAGE, "command": ["sleep", "infinity"]}
    spec = {"containers": [{**container, "securityContext": RESTRICTED_CONTAINER}], "terminationGracePeriodSeconds": 0}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


@contextmanager
def enable_dual_stack(cluster: Cluster) -> Iterator[None]:
    """Gives each new Pod of the local backend an IPv6 address too. Services stay IPv4. The test must be `exclusive`."""
    config_path = get_state_directory() / "cni" / "bridge.conflist"
    original_text = config_path.read_text()
    config = json.loads(original_text)
    ipam = config["plugins"][0]["ipam"]
    ipam["ranges"] = [[{"subnet": subnet}] for subnet in (ipam.pop("subnet"), IPV6_POD_RANGE)]
    try:
        config_path.write_text(json.dumps(config))
        wait_pod_address_count(cluster, 2)
        yield
    finally:
        config_path.write_text(original_text)
        wait_pod_address_count(cluster, 1)


def wait_pod_address_count(cluster: Cluster, expected_count: int) -> None:
    """Waits until containerd has reloaded the CNI configuration, which a new Pod's number of addresses shows."""
    kube = cluster.kube.in_namespace("default")

    def has_expected_count() -> bool:
        name = f"address-probe-{secrets.token_hex(3)}"
        kube.create(build_idle_pod(name))
        try:
            pod = kube.wait_object("Pod", name, lambda pod: pod["status"].get("podIPs"))
            return len(pod["status"]["podIPs"]) == expected_count
        finally:
            kube.delete("Pod", name)

    wait_until(has_expected_count, f"a new Pod to have {expected_count} addresses")


@contextmanager
def start_dns_relay(cluster: Cluster, app_label: str) -> Iterator[JsonObject]:
    """Runs a DNS relay in kube-system, with `k8s-app: app_label`, and yields the `podTemplate` fields that use it.

    As under Cilium's local redirect, queries go to a Service address and the NetworkPolicy sees the relay's Pod.
    """
    kube, name = cluster.kube.in_namespace("kube-system"), f"dns-relay-{secrets.token_hex(3)}"
    pod = build_idle_pod(name)
    pod["metadata"]["labels"] = {"k8s-app": app_label, "app": name}
    pod["spec"]["securityContext"] = {"sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}]}
    pod["spec"]["containers"][0] |= {
        "command": ["python3", "-c", (ROOT / "tests/cluster/servers/dns_relay.py").read_text()],
        "readinessProbe": {"tcpSocket": {"port": 53}, "periodSeconds": 1},
    }
    ports = [{"name": protocol.lower(), "port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]
    service_spec = {"selector": {"app": name}, "ports": ports, "publishNotReadyAddresses": True}
    try:
        service = kube.create({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service_spec})
        kube.create(pod)
        kube.wait_object("Pod", name, lambda pod: get_condition(pod, "Ready").get("status") == "True")
        dns_config = {
            "nameservers": [service["spec"]["clusterIP"]],
            "searches": ["cluster.local"],
            "options": [{"name": "ndots", "value": "5"}],
        }
        yield {"dnsPolicy": "None", "dnsConfig": dns_config}
    finally:
        kube.delete("Pod", name)
        kube.delete("Service", name)
