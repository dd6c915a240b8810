"""Keeps a volume's files while its PVC is deleted, which stands in for a volume snapshot in a restore."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.cluster import PVC_KIND, Namespace
from harness.cluster_api import get_field

PV_KIND = "PersistentVolume"


@contextmanager
def delete_pvc_and_retain_volume(namespace: Namespace, pvc_name: str) -> Iterator[None]:
    """Deletes the PVC. Inside the block, a new PVC with the same `spec.volumeName` binds to its volume."""
    volume_name = namespace.get(PVC_KIND, pvc_name)["spec"]["volumeName"]
    volume = namespace.get(PV_KIND, volume_name)

    def patch_volume(pool: str | None, reclaim_policy: str) -> None:
        # The local backend deletes every released volume that has this label.
        change = {"metadata": {"labels": {"pool": pool}}, "spec": {"persistentVolumeReclaimPolicy": reclaim_policy}}
        namespace.patch(PV_KIND, volume_name, change)

    patch_volume(None, "Retain")
    try:
        namespace.delete(PVC_KIND, pvc_name)
        namespace.wait_deleted(PVC_KIND, pvc_name)
        namespace.patch(PV_KIND, volume_name, {"spec": {"claimRef": None}})
        namespace.wait_object(PV_KIND, volume_name, lambda current: current["status"]["phase"] == "Available")
        yield
    finally:
        patch_volume(get_field(volume, "metadata.labels.pool"), volume["spec"]["persistentVolumeReclaimPolicy"])
