"""Manifests of the plain Pods and PVCs that the operator's are compared with."""

from collections.abc import Mapping, Sequence

from harness.cluster_api import JsonObject
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE


def build_pvc(name: str) -> JsonObject:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


def build_pod(
    name: str,
    command: Sequence[str],
    volume_source: JsonObject,
    image: str = SANDBOX_IMAGE,
    variables: Mapping[str, str] | None = None,
) -> JsonObject:
    """Returns a Pod with one container, which mounts `volume_source` at /workspace."""
    container = {
        "name": "main",
        "image": image,
        "imagePullPolicy": "Never",
        "command": command,
        "env": [{"name": key, "value": value} for key, value in (variables or {}).items()],
        "volumeMounts": [{"name": "workspace", "mountPath": "/workspace"}],
        "securityContext": {**RESTRICTED_CONTAINER, "readOnlyRootFilesystem": False},
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "workspace", **volume_source}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
