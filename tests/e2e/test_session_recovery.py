"""Slow admission, delayed requests and malformed values stall no session, and repeat no call."""

import secrets
import time
from datetime import UTC, datetime, timedelta

import pytest

from compatibility import format_1
from harness import faults
from harness.cluster import ENVIRONMENT_KIND, ENVIRONMENT_LABEL, SESSION_KIND, SESSION_LABEL
from harness.cluster_admission import enforce_pod_policy, start_admission_webhook
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import OPERATOR, RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, remove_shell_note, run_command

API_VERSION = "sandbox-operator.dev/v1alpha1"


def format_time(age=timedelta()):
    return (datetime.now(UTC) - age).strftime("%Y-%m-%dT%H:%M:%SZ")


def stop_operator(operator):
    operator.kube.patch("Deployment", OPERATOR, {"spec": {"replicas": 0}})
    operator.kube.wait_rolled_out(OPERATOR)


def create_sleeping_session(env, age):
    """Creates a session that has slept for `age` and whose next runner must be told that its files expired."""
    session = env.session()
    env.claim().stop()
    name = f"{session.id.lower().replace('_', '-')}-{format_1.hash_name(f'{env.id}/{session.id}')}"
    status = {"phase": "Sleeping", "since": format_time(age), "runs": 1, "filesExpired": True}
    spec = {"environmentId": env.id, "sessionId": session.id}
    header = {"apiVersion": API_VERSION, "kind": SESSION_KIND, "metadata": {"name": name}}
    env.namespace.create({**header, "spec": spec, "status": status})
    return session, name


def test_claim_finishes_although_slow_admission_outlasts_the_redelivery(cluster, namespace, create_environment):
    env = create_environment()
    env.wait_ready()

    with start_admission_webhook(cluster) as webhook, webhook.delay_writes(namespace, seconds=3):
        session = env.session()
        assert run_command(session, "echo served") == "served"

    [run] = session.get_work_item().runs
    assert run.deliveries > 1
    assert env.find_sandbox_session(session)["status"]["runs"] == 1


def test_terminated_session_that_is_queued_again_at_once_gets_no_second_pod(namespace, create_environment):
    env = create_environment()
    session = env.session()

    def requeue_until_ended():
        if session.get_work_item().state == "stopped":
            session.requeue()
        return get_field(env.find_sandbox_session(session), "status.phase") == "Ended"

    with namespace.watch("Pod") as changes:
        run_command(session, "true")
        session.terminate()
        wait_until(requeue_until_ended, "the session to be Ended", interval=0.01)

    assert len(session.get_work_item().runs) > 1
    assert len({change["object"]["metadata"]["uid"] for change in changes}) == 1


def test_work_item_that_a_delayed_ack_dequeued_is_recovered(namespace, create_environment):
    env = create_environment(maxIdle="1s")
    session = env.session()
    run_command(session, "echo kept >file")
    env.wait_sleeping(session)
    # The operator lists the work items when an environment is created, and then every ten minutes.
    namespace.delete(ENVIRONMENT_KIND, env.name)
    wait_until(lambda: not env.list_objects("NetworkPolicy"), "the operator to observe the deletion")
    turn = session.send(bash("echo never"))
    env.claim()

    env.apply()

    [call] = turn.wait(TURN_TIMEOUT)
    assert call.is_error and "no worker serves it" in call.text
    assert env.wait_sleeping(session)["status"]["reason"] == "WorkItemStranded"
    assert run_command(session, "cat file") == "kept"


@pytest.mark.exclusive
def test_call_of_a_pod_that_no_operator_observed_is_not_repeated(operator, namespace, create_environment):
    env = create_environment()
    session = env.session()
    turn = session.send(bash("echo once >>ran; sleep 1000"), bash("cat ran"))
    resource = env.wait_phase(session, "Running")
    pod_name = resource["status"]["pod"]
    command = ["exec", pod_name, "--container=sandbox", "--", "ls", "/workspace"]
    wait_until(lambda: "ran" in namespace.run_kubectl(*command).split(), "the call to start")
    stop_operator(operator)
    with session.fault(faults.OUTAGE):
        session.stop_work(force=True)
        namespace.delete("Pod", pod_name, grace_period_seconds=1)
        namespace.wait_deleted("Pod", pod_name)
    session.requeue()
    # This is the status that an operator leaves if it dies right after it has created the Pod.
    now = format_time()
    status = {"phase": "Starting", "since": now, "run": {"claimedAt": now}}
    namespace.patch(SESSION_KIND, resource["metadata"]["name"], {"status": status})

    operator.install()

    interrupted, later = turn.wait(TURN_TIMEOUT)
    assert interrupted.is_error and "interrupted" in interrupted.text
    assert remove_shell_note(later.text).split() == ["once"]


@pytest.mark.exclusive
def test_run_whose_sandbox_session_is_deleted_while_no_operator_runs_fails_visibly(
    operator, namespace, create_environment
):
    env = create_environment()
    leased, stopped = sessions = [env.session(), env.session()]
    turns = []
    for session in sessions:
        run_command(session, "echo kept >file")
        turns.append(session.send(bash("sleep 1000"), bash("echo never")))
        turns[-1].wait_call()
    names = [env.wait_phase(session, "Running")["metadata"]["name"] for session in sessions]
    stop_operator(operator)
    for name in names:
        namespace.delete(SESSION_KIND, name)
    wait_until(lambda: not env.list_objects("Pod"), "the garbage collector to delete the Pods")
    stopped.stop_work(force=True)
    assert leased.get_work_item().state == "active"

    operator.install()

    for session, turn in zip(sessions, turns, strict=True):
        assert [call.is_error for call in turn.wait(timeout=40)] == [True, True]
        env.wait_sleeping(session)
        assert run_command(session, "cat file") == "kept"


def test_unschedulable_reason_is_removed_once_the_pod_has_a_node(cluster, namespace, create_environment):
    [node_name] = [node["metadata"]["name"] for node in cluster.kube.list("Node")]
    label = f"example.com/{namespace.name}"
    namespace.apply_config_map("data", {})
    template = {
        "nodeSelector": {label: "yes"},
        "volumes": [{"name": "data", "configMap": {"name": "data"}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    env = create_environment(podTemplate=template)
    session = env.session()
    env.wait_reason(session, "Unschedulable")
    # The volume cannot be mounted, so the Pod is scheduled and does not start.
    namespace.delete("ConfigMap", "data")

    cluster.kube.patch("Node", node_name, {"metadata": {"labels": {label: "yes"}}})
    try:
        name = env.find_sandbox_session(session)["metadata"]["name"]
        resource = namespace.wait_object(
            SESSION_KIND, name, lambda item: item["status"].get("reason") != "Unschedulable"
        )
    finally:
        cluster.kube.patch("Node", node_name, {"metadata": {"labels": {label: None}}})

    assert resource["status"]["phase"] == "Starting"


@pytest.mark.exclusive
def test_new_leader_asks_only_about_the_sleeping_sessions_that_are_due(operator, namespace):
    stop_operator(operator)
    env = namespace.create_unapplied_environment()
    old_sessions = [create_sleeping_session(env, timedelta(days=3, hours=6))[0] for _ in range(5)]
    due_session, _ = create_sleeping_session(env, timedelta(seconds=55))
    env.store_key()
    env.apply()

    def count_checks(session):
        return sum(request.credential == "environment_key" for request in session.requests("session"))

    operator.install()

    wait_until(lambda: count_checks(due_session), "the recent session to be checked")
    time.sleep(2)
    assert [count_checks(session) for session in old_sessions] == [0] * 5


def test_leftover_that_cannot_be_deleted_does_not_keep_the_others(namespace):
    env = namespace.create_unapplied_environment()
    _, session_name = create_sleeping_session(env, timedelta())
    labels = {ENVIRONMENT_LABEL: env.id, SESSION_LABEL: session_name}

    def is_protected():
        try:
            namespace.run_kubectl("delete", "pod", "a-protected", "--dry-run=server")
        except RuntimeError as error:
            return "denied request" in str(error)
        return False

    with enforce_pod_policy(namespace, ["DELETE"], 'oldObject.metadata.name != "a-protected"'):
        for name in ("a-protected", "b-leftover"):
            namespace.create(build_unscheduled_pod(name))
        wait_until(is_protected, "the policy to take effect")

        for name in ("a-protected", "b-leftover"):
            namespace.patch("Pod", name, {"metadata": {"labels": labels}})

        namespace.wait_deleted("Pod", "b-leftover")
        assert namespace.find("Pod", "a-protected")


def build_unscheduled_pod(name, labels=None, env=()):
    """No scheduler has this Pod's `schedulerName`, so it uses no node resources."""
    container = {"name": "c", "image": SANDBOX_IMAGE, "env": env, "securityContext": RESTRICTED_CONTAINER}
    spec = {"containers": [container], "schedulerName": "none"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels or {}}, "spec": spec}


def test_extreme_values_in_a_status_do_not_disturb_the_run(namespace, create_environment):
    env = create_environment(maxRunDuration="1h")
    blocked = BlockedSession(env)
    resource = env.wait_phase(blocked.session, "Running")
    name = resource["metadata"]["name"]

    # The second time is one that the operator's timestamp type cannot hold.
    for timestamp in ("9999-12-30T22:00:00Z", "9999-12-31T23:59:59Z"):
        namespace.patch(SESSION_KIND, name, {"status": {"run": {"claimedAt": timestamp, "waitingSince": timestamp}}})
        namespace.wait_object(SESSION_KIND, name, lambda item: item["status"]["run"]["waitingSince"] < "9999")

    assert blocked.confirm_and_wait() == resource["status"]["pod"]


@pytest.mark.exclusive
def test_operator_starts_within_a_small_memory_limit_beside_large_pods(cluster, operator, namespace):
    labels = {ENVIRONMENT_LABEL: f"env_{secrets.token_hex(3)}"}
    try:
        for index in range(200):
            namespace.create(build_unscheduled_pod(f"large-{index}", labels, [{"name": "A", "value": "x" * 600_000}]))

        operator.install(resources={"limits": {"memory": "192Mi"}})

        assert run_command(namespace.create_environment().session(), "echo served") == "served"
        assert operator.count_restarts() == 0
    finally:
        cluster.kube.proxy.request("DELETE", namespace.build_path("Pod", labelSelector=ENVIRONMENT_LABEL))
