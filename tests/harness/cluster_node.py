"""Injects faults on the test cluster's node."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from harness import ROOT
from harness.cluster_api import JsonObject, get_by_name, run_program

CLUSTER_SCRIPT = str(ROOT / "tests/cluster/cluster")


def run_on_node(*command: str) -> str:
    return run_program(CLUSTER_SCRIPT, "on-node", *command)


def signal_container(pod: JsonObject, container: str, signal: str) -> None:
    """Sends `signal` from the node, because PID 1 of a container ignores KILL and STOP sent from inside it."""
    container_id = get_by_name(pod["status"]["containerStatuses"], container)["containerID"].removeprefix(
        "containerd://"
    )
    run_on_node("ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal=SIG{signal}", container_id)


def kill_api_server() -> None:
    run_program(CLUSTER_SCRIPT, "signal", "KILL", "kube-apiserver")


@contextmanager
def freeze_kubelet() -> Iterator[None]:
    """Suspends the kubelet, so that the node appears dead to the API server while its containers keep running."""
    run_program(CLUSTER_SCRIPT, "signal", "STOP", "kubelet")
    try:
        yield
    finally:
        run_program(CLUSTER_SCRIPT, "signal", "CONT", "kubelet")


@contextmanager
def drop_api_server_packets(*addresses: str) -> Iterator[int]:
    """Drops the API server's packets on its established connections to `addresses`, and yields their number."""
    lines = run_on_node("ss", "--no-header", "--tcp", "--numeric", "state", "established", "sport", "6443").splitlines()
    peers = [line.split()[-1].replace("[::ffff:", "").replace("]", "").rpartition(":") for line in lines]
    matching_peers = [(address, port) for address, _, port in peers if address in addresses]
    with ExitStack() as stack:
        for address, port in matching_peers:
            rule = ["OUTPUT", "-p", "tcp", "--sport", "6443", "-d", address, "--dport", port, "-j", "DROP"]
            run_on_node("iptables", "--wait", "--insert", *rule)
            stack.callback(run_on_node, "iptables", "--wait", "--delete", *rule)
        yield len(matching_peers)
