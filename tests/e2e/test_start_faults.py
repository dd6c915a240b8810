"""Pods that cannot start: a bad template must not drain the queue, and one session's fault must not affect others."""

import pytest

from harness.cluster import PVC_KIND
from harness.cluster_api import wait_until
from harness.cluster_install import OPERATOR_IMAGE
from harness.script import bash
from harness.turns import TURN_TIMEOUT, get_result_texts, is_unclaimed, run_command

UNSCHEDULABLE_TEMPLATE = {"resources": {"requests": {"cpu": "900"}}}
ROOT_SIDECAR = {"name": "root", "image": OPERATOR_IMAGE, "securityContext": {"runAsUser": 0}}


@pytest.mark.parametrize(
    ("spec", "reason", "expected_fragment"),
    [
        ({"image": "localhost/misspelt:test"}, "ImagePullFailed", "localhost/misspelt:test"),
        ({"image": OPERATOR_IMAGE}, "ContainerCannotStart", "/bin/bash"),
        ({"startDeadline": "45s", "podTemplate": {"nodeSelector": {"pool": "misspelt"}}}, "Unschedulable", "selector"),
        ({"podTemplate": {"sidecars": [ROOT_SIDECAR]}}, "PodRefused", "PodSecurity"),
    ],
    ids=["image", "no-bash", "selector", "admission"],
)
def test_bad_template_stops_polling_and_waiting_sessions_are_served_after_the_fix(
    namespace, create_environment, spec, reason, expected_fragment
):
    env = create_environment(**spec)
    first = env.session().send(bash("echo served"))

    assert expected_fragment in env.wait_condition("Ready", False, reason)["message"]
    assert expected_fragment in namespace.wait_event(reason)
    wait_until(lambda: all(poll.finished_at for poll in env.requests("poll")), "the last poll to end")
    second = (later := env.session()).send(bash("echo served"))
    wait_until(
        lambda: env.get_resource()["status"]["queue"]["depth"] == env.get_stats()["depth"] > 0,
        "status.queue.depth to match the API",
    )
    assert is_unclaimed(later)

    env.apply()
    assert get_result_texts(first.wait(TURN_TIMEOUT) + second.wait(TURN_TIMEOUT)) == ["served", "served"]


def test_pending_pod_keeps_its_lease_until_the_start_deadline(create_environment):
    env = create_environment(switches={"lease_ttl_seconds": 6}, startDeadline="15s", podTemplate=UNSCHEDULABLE_TEMPLATE)
    session = env.session()

    [call] = session.run_turn(bash("echo ran"), timeout=TURN_TIMEOUT)

    assert call.is_error and "was not run" in call.text and "Insufficient cpu" in call.text
    run = session.wait_stopped()
    assert call.answered_at - run.acked_at > 13
    assert (run.stopped_by, run.stopped_mid_turn) == ("sessions_token", False)
    assert env.wait_sleeping(session)["status"]["reason"] == "StartDeadlineExceeded"


def test_stop_or_archive_while_the_pod_is_pending_cleans_up(create_environment):
    env = create_environment(switches={"lease_ttl_seconds": 6}, podTemplate=UNSCHEDULABLE_TEMPLATE)
    stopped, archived = env.session(), env.session()
    turn = stopped.send(bash("echo ran"))
    for session in (stopped, archived):
        env.wait_reason(session, "Unschedulable")

    stopped.stop_work()
    archived.archive()

    [call] = turn.wait(TURN_TIMEOUT)
    assert call.is_error and "was stopped" in call.text
    env.wait_sleeping(stopped)
    env.wait_phase(archived, "Ended")
    assert archived.get_work_item().state == "stopped"
    wait_until(
        lambda: env.list_objects("Pod") == env.list_objects("Secret") == env.list_objects(PVC_KIND) == [],
        "their objects to be deleted",
    )


def test_unbound_pvc_blocks_only_its_own_session(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    stuck = env.session()
    run_command(stuck, "true")
    pvc = namespace.get(PVC_KIND, env.wait_sleeping(stuck)["status"]["volumeClaim"])
    metadata = {key: pvc["metadata"][key] for key in ("name", "labels")}
    # The other annotations record a binding, which the new PVC must not have.
    annotations = pvc["metadata"]["annotations"]
    metadata["annotations"] = {key: value for key, value in annotations.items() if key.startswith("sandbox-operator")}
    namespace.delete(PVC_KIND, metadata["name"])
    namespace.wait_deleted(PVC_KIND, metadata["name"])
    spec = {**pvc["spec"], "volumeName": "nonexistent-volume"}
    namespace.create({"apiVersion": "v1", "kind": PVC_KIND, "metadata": metadata, "spec": spec})
    env.patch(startDeadline="30s")
    turn = stuck.send(bash("echo ran"))
    env.wait_reason(stuck, "Unschedulable")

    assert run_command(env.session(), "echo during") == "during"
    [call] = turn.wait(TURN_TIMEOUT)

    assert call.is_error and "PersistentVolumeClaim" in call.text
    assert run_command(env.session(), "echo after") == "after"
    assert namespace.find(PVC_KIND, metadata["name"])
