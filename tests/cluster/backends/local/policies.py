"""Enforces the local cluster's NetworkPolicies with nftables. It is for tests only.

`policies.py HOST` runs in the cluster's state directory and network namespace, and is restarted whenever a watch ends.
The rules stay in place meanwhile. As with kind's CNI, a Pod is unrestricted until its status has its IP address.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import traceback

from policy_rules import DELAY_ANNOTATION, ClusterState, JsonObject, build_ruleset, list_addresses
from volumes import KubeClient

NAMESPACES_PATH = "/api/v1/namespaces"
PODS_PATH = "/api/v1/pods"
POLICIES_PATH = "/apis/networking.k8s.io/v1/networkpolicies"
DELAY_POLL_SECONDS = 0.1

# The path of a collection, and one of its watch events.
Change = tuple[str, JsonObject]


def forward_changes(host: str, path: str, resource_version: str, changes: queue.SimpleQueue[Change]) -> None:
    try:
        for line in KubeClient(host).open_response("GET", f"{path}?watch=true&resourceVersion={resource_version}"):
            event = json.loads(line)
            if event["type"] == "ERROR":
                break
            changes.put((path, event))
    except Exception:
        traceback.print_exc()
    os._exit(1)


def enforce_policies(host: str) -> None:
    changes: queue.SimpleQueue[Change] = queue.SimpleQueue()
    objects: dict[str, dict[str, JsonObject]] = {}
    for path in (NAMESPACES_PATH, POLICIES_PATH, PODS_PATH):
        listing = KubeClient(host).request_json("GET", path)
        objects[path] = {item["metadata"]["uid"]: item for item in listing["items"]}
        arguments = (host, path, listing["metadata"]["resourceVersion"], changes)
        threading.Thread(target=forward_changes, args=arguments, daemon=True).start()

    first_seen_times: dict[str, float] = {}
    applied_ruleset = ""
    while True:
        now = time.monotonic()
        pods = {uid: pod for uid, pod in objects[PODS_PATH].items() if list_addresses(pod)}
        first_seen_times = {uid: first_seen_times.get(uid, now) for uid in pods}
        namespaces = {item["metadata"]["name"]: item for item in objects[NAMESPACES_PATH].values()}
        state = ClusterState(namespaces, [*pods.values()], [*objects[POLICIES_PATH].values()])
        enforced_pods = [
            pod
            for uid, pod in pods.items()
            if now - first_seen_times[uid] >= float(state.get_annotations(pod).get(DELAY_ANNOTATION, 0))
        ]
        if (ruleset := build_ruleset(state, enforced_pods)) != applied_ruleset:
            subprocess.run(["nft", "--file", "/dev/stdin"], input=ruleset, text=True, check=True)
            applied_ruleset = ruleset
        apply_changes(changes, objects, DELAY_POLL_SECONDS if len(enforced_pods) < len(pods) else None)


def apply_changes(
    changes: queue.SimpleQueue[Change], objects: dict[str, dict[str, JsonObject]], timeout: float | None
) -> None:
    """Waits up to `timeout` seconds for one change, and applies it and all that are queued to `objects`."""
    while True:
        try:
            path, event = changes.get(timeout=timeout)
        except queue.Empty:
            return
        uid = event["object"]["metadata"]["uid"]
        if event["type"] == "DELETED":
            objects[path].pop(uid, None)
        else:
            objects[path][uid] = event["object"]
        timeout = 0


if __name__ == "__main__":
    enforce_policies(sys.argv[1])
