"""A namespace that is restored from a backup serves the same files, even if the CRDs were deleted in between."""

import json
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest
import yaml

from harness import ROOT
from harness.cluster import ENVIRONMENT_KIND, PVC_KIND, SESSION_KIND
from harness.cluster_api import get_field, wait_until
from harness.script import bash
from harness.turns import TURN_TIMEOUT, get_result_texts

PV_KIND = "PersistentVolume"
CRDS_FLAG = f"--filename={ROOT / 'crds'}"
# The order of the restore. A SandboxSession precedes its PVC, so the operator cannot rebuild it first.
BACKUP_KINDS = ("Secret", SESSION_KIND, PVC_KIND, ENVIRONMENT_KIND)


def convert_to_velero_form(item):
    """Returns `item` as Velero restores it: without its status, UID, ownerReferences and record of a PVC's binding."""
    metadata = {key: item["metadata"][key] for key in ("name", "namespace", "labels") if key in item["metadata"]}
    annotations = item["metadata"].get("annotations", {})
    metadata["annotations"] = {key: value for key, value in annotations.items() if not key.startswith("pv.kubernetes")}
    return {**{key: value for key, value in item.items() if key != "status"}, "metadata": metadata}


@contextmanager
def retain_volume(kube, name):
    """Keeps the PersistentVolume `name` and its files if its PVC is deleted, which stands in for a volume snapshot."""

    def patch_volume(pool, reclaim_policy):
        # The local backend deletes every released volume that has this label.
        change = {"metadata": {"labels": {"pool": pool}}, "spec": {"persistentVolumeReclaimPolicy": reclaim_policy}}
        kube.patch(PV_KIND, name, change)

    volume = kube.get(PV_KIND, name)
    patch_volume(None, "Retain")
    try:
        yield
    finally:
        patch_volume(get_field(volume, "metadata.labels.pool"), volume["spec"]["persistentVolumeReclaimPolicy"])


class Tenant:
    """A namespace with two sessions. The first starts in a warm Pod, so its PVC is not named after it."""

    def __init__(self, namespace, uses_velero, loses_pvcs):
        self.namespace, self.uses_velero, self.loses_pvcs = namespace, uses_velero, loses_pvcs
        self.env = namespace.create_environment(maxIdle="1s", warmPool={"size": 1})
        self.sessions, self.backup = [], []

    def __repr__(self):
        return f"{self.namespace.name} (uses_velero={self.uses_velero}, loses_pvcs={self.loses_pvcs})"

    def start_session(self):
        """Starts a turn that writes the new session's ID to its workspace and home directory."""
        self.sessions.append(session := self.env.session())
        return session.send(bash(f"echo {session.id} | tee file ~/file"))

    def get_volume_names(self):
        """Returns the name of each PVC's volume by the PVC's name, unless the PVC is being deleted."""
        pvcs = [pvc for pvc in self.namespace.list(PVC_KIND) if "deletionTimestamp" not in pvc["metadata"]]
        return {pvc["metadata"]["name"]: pvc["spec"].get("volumeName") for pvc in pvcs}

    def create_backup(self):
        for session in self.sessions:
            self.env.wait_sleeping(session)
        wait_until(
            lambda: len(self.namespace.list(PVC_KIND)) == 2 and len(self.namespace.list("Secret")) == 1,
            "the warm pool's objects to be deleted",
        )
        items = yaml.safe_load(self.namespace.run_kubectl("get", ",".join(BACKUP_KINDS), "--output=yaml"))["items"]
        assert [item["kind"] for item in items] == ["Secret", *[SESSION_KIND] * 2, *[PVC_KIND] * 2, ENVIRONMENT_KIND]
        self.backup = [convert_to_velero_form(item) for item in items] if self.uses_velero else items

    def delete_pvcs_and_key(self, exit_stack):
        self.namespace.delete("Secret", self.env.name)
        for pvc_name, volume_name in self.get_volume_names().items():
            exit_stack.enter_context(retain_volume(self.namespace, volume_name))
            self.namespace.delete(PVC_KIND, pvc_name)
            self.namespace.wait_deleted(PVC_KIND, pvc_name)
            self.namespace.patch(PV_KIND, volume_name, {"spec": {"claimRef": None}})
            self.namespace.wait_object(PV_KIND, volume_name, lambda volume: volume["status"]["phase"] == "Available")

    def restore_backup(self):
        """Creates the objects of the backup. Like Velero, it skips those that exist."""
        for item in self.backup:
            try:
                self.namespace.run_kubectl("create", "--filename=-", stdin=json.dumps(item))
            except RuntimeError as error:
                if self.loses_pvcs or "(AlreadyExists)" not in str(error):
                    raise


def run_new_sessions(tenants):
    turns = [tenant.start_session() for tenant in tenants]
    get_result_texts([call for turn in turns for call in turn.wait(TURN_TIMEOUT)])


@pytest.mark.exclusive
def test_restored_namespaces_serve_the_same_files_after_the_crds_were_deleted(cluster, operator, namespace_factory):
    # The four cases share one test, because each deletion of the CRDs needs the whole cluster.
    tenants = [Tenant(namespace_factory.create(), *case) for case in product((False, True), repeat=2)]
    for tenant in tenants:
        tenant.env.wait_status("warmPods", 1)
    run_new_sessions(tenants)
    for tenant in tenants:
        tenant.env.patch(warmPool=None)
    run_new_sessions(tenants)
    for tenant in tenants:
        tenant.create_backup()
    expected_volume_names = {tenant: tenant.get_volume_names() for tenant in tenants}
    assert all(any(name.startswith("warm-") for name in names) for names in expected_volume_names.values())
    restart_count = operator.count_restarts()

    with ExitStack() as retained_volumes:
        try:
            for tenant in tenants:
                tenant.namespace.run_kubectl("delete", f"{ENVIRONMENT_KIND},{SESSION_KIND}", "--all", "--wait=false")
            cluster.kube.run_kubectl("delete", CRDS_FLAG, "--timeout=120s")
            assert {tenant: tenant.get_volume_names() for tenant in tenants} == expected_volume_names
            for tenant in tenants:
                if tenant.loses_pvcs:
                    tenant.delete_pvcs_and_key(retained_volumes)
        finally:
            # This recreates the CRDs and does not restart the operator. A failure report needs the CRDs too.
            operator.install()
            cluster.kube.run_kubectl("wait", "--for=condition=Established", CRDS_FLAG, "--timeout=120s")

        for tenant in tenants:
            tenant.restore_backup()

        for tenant in tenants:
            tenant.env.wait_ready()
        turns = {session: session.send(bash("cat file ~/file")) for tenant in tenants for session in tenant.sessions}
        for tenant in tenants:
            for session in tenant.sessions:
                assert get_result_texts(turns[session].wait(TURN_TIMEOUT)) == [f"{session.id}\n{session.id}"], tenant
                assert tenant.env.wait_sleeping(session)["status"]["workspace"] == "Used", tenant
        assert {tenant: tenant.get_volume_names() for tenant in tenants} == expected_volume_names
    assert operator.count_restarts() == restart_count
