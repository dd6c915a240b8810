"""No restore, deletion or label edit loses a workspace or leaves its session unserved."""

import time

import pytest

from harness.cluster import ENVIRONMENT_KIND, ENVIRONMENT_LABEL, PVC_KIND, SESSION_KIND, SESSION_LABEL
from harness.cluster_api import wait_until
from harness.cluster_volumes import delete_pvc_and_retain_volume
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, run_command

ROLE_LABEL = "sandbox-operator.dev/role"
SESSION_ID_ANNOTATION = "sandbox-operator.dev/session-id"
SESSION_UID_ANNOTATION = "sandbox-operator.dev/session-uid"


class SleepingSession:
    """A sleeping session whose workspace has one file."""

    def __init__(self, env):
        self.env, self.namespace, self.session = env, env.namespace, env.session()
        run_command(self.session, "echo kept >file")
        self.resource = env.wait_sleeping(self.session)
        self.name = self.resource["metadata"]["name"]
        self.pvc_name = self.resource["status"]["volumeClaim"]
        self.pvc = self.namespace.get(PVC_KIND, self.pvc_name)

    def wait_rebuilt(self):
        """Waits until the SandboxSession has another UID and has adopted the PVC, and returns its status."""
        old_uid = self.resource["metadata"]["uid"]
        rebuilt = self.namespace.wait_object(SESSION_KIND, self.name, lambda item: item["metadata"]["uid"] != old_uid)
        uid = rebuilt["metadata"]["uid"]
        self.namespace.wait_object(
            PVC_KIND, self.pvc_name, lambda pvc: pvc["metadata"]["annotations"][SESSION_UID_ANNOTATION] == uid
        )
        return self.namespace.get(SESSION_KIND, self.name)["status"]

    def assert_file_is_served(self):
        assert run_command(self.session, "cat file") == "kept"
        assert self.env.wait_sleeping(self.session)["status"]["volumeClaim"] == self.pvc_name
        [pvc] = self.env.list_objects(PVC_KIND)
        assert not {"deletionTimestamp", "ownerReferences"} & set(pvc["metadata"])


@pytest.fixture
def sleeping(create_environment):
    return SleepingSession(create_environment(maxIdle="1s"))


def copy_for_restore(item, *metadata_keys):
    metadata = {key: item["metadata"][key] for key in ("name", *metadata_keys)}
    return {"apiVersion": item["apiVersion"], "kind": item["kind"], "metadata": metadata, "spec": item["spec"]}


def test_deleted_sandbox_session_is_rebuilt_even_without_an_environment(namespace, sleeping):
    assert sleeping.pvc["metadata"]["annotations"][SESSION_ID_ANNOTATION] == sleeping.session.id
    namespace.delete(ENVIRONMENT_KIND, sleeping.env.name)

    namespace.delete(SESSION_KIND, sleeping.name)

    status = sleeping.wait_rebuilt()
    assert (status["phase"], status["workspace"], status["volumeClaim"]) == ("Sleeping", "Used", sleeping.pvc_name)
    sleeping.env.apply(maxIdle="1s")
    sleeping.assert_file_is_served()


def test_sandbox_session_deleted_during_a_run_fails_the_turn_and_keeps_the_files(namespace, create_environment):
    env = create_environment()
    session = env.session()
    run_command(session, "echo kept >file")
    turn = session.send(bash("sleep 1000"), bash("echo never"))
    turn.wait_call()

    namespace.delete(SESSION_KIND, env.wait_phase(session, "Running")["metadata"]["name"])

    assert [call.is_error for call in turn.wait(TURN_TIMEOUT)] == [True, True]
    env.wait_sleeping(session)
    assert run_command(session, "cat file") == "kept"


@pytest.mark.parametrize("status_change", [None, {}, {"workspace": "Unused"}], ids=["no-status", "whole", "outdated"])
def test_restored_sandbox_session_and_pvc_are_kept_and_served(namespace, sleeping, status_change):
    restored = copy_for_restore(sleeping.resource, "labels")
    if status_change is not None:
        restored["status"] = sleeping.resource["status"] | status_change
    pvc = copy_for_restore(sleeping.pvc, "labels", "annotations")
    namespace.delete(ENVIRONMENT_KIND, sleeping.env.name)
    wait_until(lambda: not sleeping.env.list_objects("NetworkPolicy"), "the operator to observe the deletion")

    with delete_pvc_and_retain_volume(namespace, sleeping.pvc_name):
        namespace.delete(SESSION_KIND, sleeping.name)
        namespace.create(restored)
        namespace.create(pvc)

        assert sleeping.wait_rebuilt()["workspace"] == "Used"
        sleeping.env.apply(maxIdle="1s")
        sleeping.assert_file_is_served()


def test_metadata_that_a_user_adds_to_a_sandbox_session_survives_a_run(namespace, sleeping):
    added = {"example.com/team": "platform"}
    namespace.patch(SESSION_KIND, sleeping.name, {"metadata": {"labels": added, "annotations": added}})

    sleeping.assert_file_is_served()

    metadata = namespace.get(SESSION_KIND, sleeping.name)["metadata"]
    assert (metadata["labels"], metadata["annotations"]) == (sleeping.resource["metadata"]["labels"] | added, added)


def test_pvc_that_is_recreated_without_labels_is_served(namespace, sleeping):
    with delete_pvc_and_retain_volume(namespace, sleeping.pvc_name):
        namespace.create(copy_for_restore(sleeping.pvc))

        sleeping.assert_file_is_served()

    labels = namespace.get(PVC_KIND, sleeping.pvc_name)["metadata"]["labels"]
    assert labels == sleeping.pvc["metadata"]["labels"]


def test_removed_labels_are_restored_and_the_run_is_not_disturbed(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    blocked = BlockedSession(env, "echo undisturbed")
    pod_uid = env.wait_pod(blocked.session)["metadata"]["uid"]

    for kind in ("Pod", "Secret", PVC_KIND, SESSION_KIND, "NetworkPolicy"):
        [item] = env.list_objects(kind)
        name, labels = item["metadata"]["name"], item["metadata"]["labels"]
        for label in {ENVIRONMENT_LABEL, SESSION_LABEL, ROLE_LABEL} & set(labels):
            namespace.patch(kind, name, {"metadata": {"labels": {label: None}}})
            namespace.wait_object(kind, name, lambda current, labels=labels: current["metadata"]["labels"] == labels)

    assert env.wait_pod(blocked.session)["metadata"]["uid"] == pod_uid
    assert blocked.confirm_and_wait() == "undisturbed"
    status = env.wait_sleeping(blocked.session)["status"]
    assert (status["runs"], status.get("lastExit")) == (1, None)
    assert len(env.list_objects(PVC_KIND)) == 1


def test_run_continues_if_its_status_is_removed(namespace, create_environment):
    env = create_environment()
    blocked = BlockedSession(env)
    resource = env.wait_phase(blocked.session, "Running")

    namespace.patch(SESSION_KIND, resource["metadata"]["name"], {"status": None})

    assert env.wait_phase(blocked.session, "Running")["status"]["volumeClaim"] == resource["status"]["volumeClaim"]
    assert blocked.confirm_and_wait() == resource["status"]["pod"]


def test_pvc_of_the_first_release_loses_its_owner_with_one_write(namespace, sleeping):
    namespace.delete(ENVIRONMENT_KIND, sleeping.env.name)
    owner = {key: sleeping.resource[key] for key in ("apiVersion", "kind")}
    owner |= {key: sleeping.resource["metadata"][key] for key in ("name", "uid")}
    annotations = {key: None for key in sleeping.pvc["metadata"]["annotations"] if key.startswith("sandbox-operator")}

    with namespace.watch(PVC_KIND) as changes:
        namespace.patch(
            PVC_KIND, sleeping.pvc_name, {"metadata": {"annotations": annotations, "ownerReferences": [owner]}}
        )
        pvc = namespace.wait_object(PVC_KIND, sleeping.pvc_name, lambda pvc: "ownerReferences" not in pvc["metadata"])
        time.sleep(2)

    assert pvc["metadata"]["annotations"] == sleeping.pvc["metadata"]["annotations"]
    assert [change["type"] for change in changes] == ["ADDED", "MODIFIED", "MODIFIED"]


def test_rebuild_that_the_api_server_refuses_backs_off(operator, namespace, sleeping):
    """A terminating namespace refuses it in the same way, but only until its PVCs are deleted too."""

    def count_failures():
        return sum(sleeping.name in line and "action failed" in line for line in operator.get_logs().splitlines())

    namespace.apply_quota({"count/sandboxsessions.sandbox-operator.dev": 0})
    namespace.delete(SESSION_KIND, sleeping.name)
    wait_until(count_failures, "the rebuild to fail")
    time.sleep(4)

    assert count_failures() <= 2
    namespace.delete("ResourceQuota", "team")
    assert sleeping.wait_rebuilt()["volumeClaim"] == sleeping.pvc_name
