"""A Pod that is lost during a turn is replaced with the same lease and workspace, and no call runs twice."""

import time

import pytest

from harness import faults
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.cluster_node import freeze_kubelet, signal_container
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, get_result_texts, run_command


def get_name(pod):
    return pod["metadata"]["name"]


def wait_replacement_pod(env, session, pod):
    def is_replaced():
        current = env.namespace.find("Pod", get_name(pod))
        return (
            current and current["metadata"]["uid"] != pod["metadata"]["uid"] and current["status"]["phase"] == "Running"
        )

    wait_until(is_replaced, "the replacement Pod to run")
    return env.wait_pod(session)


def start_blocking_call(env, session):
    """Starts a turn whose first call blocks, and returns the turn and its Pod once that call is running."""
    long_call = bash("echo once >>ran; echo edited >/mnt/memory/notes/todo.md; sleep 600")
    # If the runner left no report, the next open call is also answered as interrupted.
    turn = session.send(long_call, bash("true"), bash("cat ran"))
    pod = env.wait_pod(session)
    wait_command = "until grep -qs edited /mnt/memory/notes/todo.md; do sleep 0.1; done"
    env.namespace.run_kubectl("exec", get_name(pod), "--", "timeout", "100", "sh", "-c", wait_command)
    return turn, pod


POD_FAULTS = {
    "evicted": lambda namespace, pod: namespace.evict_pod(get_name(pod)),
    "deleted": lambda namespace, pod: namespace.delete("Pod", get_name(pod)),
    "force-deleted": lambda namespace, pod: namespace.delete("Pod", get_name(pod), grace_period_seconds=0),
    "runner-killed": lambda _, pod: signal_container(pod, "runner", "KILL"),
    "runner-frozen": lambda _, pod: signal_container(pod, "runner", "STOP"),
    "sandbox-killed": lambda _, pod: signal_container(pod, "sandbox", "KILL"),
}


@pytest.mark.parametrize("fault", POD_FAULTS)
def test_turn_continues_after_a_pod_fault(sim, namespace, create_environment, fault):
    # The lease must outlast the time that the liveness probe needs to detect a frozen runner.
    env = create_environment(switches={"lease_ttl_seconds": 300 if fault == "runner-frozen" else 20}, maxIdle="1s")
    store = sim.store({"/todo.md": "old"})
    session = env.session(memory=[store.mount()])
    turn, pod = start_blocking_call(env, session)

    POD_FAULTS[fault](namespace, pod)

    interrupted, _, after = turn.wait(TURN_TIMEOUT)
    assert interrupted.is_error
    assert get_result_texts([after]) == ["once"]
    env.wait_sleeping(session)
    assert store.memories() == {"/todo.md": "edited\n"}
    [run] = session.get_work_item().runs
    assert (run.stopped_by, run.stopped_mid_turn) == ("sessions_token", False)


def test_evictions_are_discouraged_and_never_count_as_failures(namespace, create_environment):
    env = create_environment()
    blocked = BlockedSession(env, "echo served")
    pod = env.wait_pod(blocked.session)
    annotations = pod["metadata"]["annotations"]
    assert annotations["karpenter.sh/do-not-disrupt"] == "true"
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert pod["spec"]["terminationGracePeriodSeconds"] >= 60

    for _ in range(4):
        namespace.evict_pod(get_name(pod))
        pod = wait_replacement_pod(env, blocked.session, pod)

    status = env.find_sandbox_session(blocked.session)["status"]
    assert (status["run"]["failures"], status["lastExit"]["reason"]) == (0, "EvictionByEvictionAPI")
    assert blocked.confirm_and_wait() == "served"


def test_repeated_pod_failures_end_the_run_with_an_error_result(create_environment):
    env = create_environment(suspend=True, maxSessions=1)
    session = env.session()
    turn = session.send(bash("echo ran"))

    with session.fault(faults.status(400), "stream"):
        env.patch(suspend=False)
        [call] = turn.wait(TURN_TIMEOUT)

    assert call.is_error and "3 Pods in a row failed" in call.text
    status = env.wait_sleeping(session)["status"]
    assert (status["reason"], status["lastExit"]["reason"]) == ("PodKeepsFailing", "RunnerFailed")
    assert "400" in status["lastExit"]["message"]
    assert run_command(session, "echo served") == "served"


def test_out_of_memory_command_fails_only_its_own_call(create_environment):
    session = create_environment(podTemplate={"resources": {"limits": {"memory": "64Mi"}}}).session()

    _, out_of_memory_call, after = session.run_turn(
        bash("echo kept >file"), bash("python3 -c 'b\"x\" * (1 << 30)'"), bash("cat file"), timeout=TURN_TIMEOUT
    )

    assert out_of_memory_call.is_error and "memory" in out_of_memory_call.text
    assert get_result_texts([after]) == ["kept"]


def test_sidecar_that_ignores_sigterm_gets_a_short_grace_period(namespace, create_environment):
    command = ["bash", "-c", "trap '' TERM; sleep infinity"]
    sidecar = {
        "name": "ignores-sigterm",
        "image": SANDBOX_IMAGE,
        "command": command,
        "securityContext": RESTRICTED_CONTAINER,
    }
    env = create_environment(maxIdle="1s", maxSessions=1, podTemplate={"sidecars": [sidecar]})
    session = env.session()
    with namespace.watch("Pod") as changes:
        run_command(session, "echo kept >file")
        session.wait_stopped()

        assert run_command(session, "cat file") == "kept"

    assert 10 in {get_field(change, "object.metadata.deletionGracePeriodSeconds") for change in changes}


@pytest.mark.exclusive
def test_pod_on_a_dead_node_is_not_replaced_while_its_runner_may_be_alive(namespace, create_environment):
    env = create_environment(switches={"lease_ttl_seconds": 4})
    session = env.session()
    run_command(session, "echo kept >file; shell=first")
    pod = env.wait_pod(session)
    # This applies to the next Pod. When the node recovers it may end the idle run early, so the test waits for the run
    # to end in either case.
    env.patch(maxIdle="1s")

    def get_pod_uid():
        return get_field(namespace.find("Pod", get_name(pod)), "metadata.uid")

    with freeze_kubelet():
        namespace.delete("Pod", get_name(pod), grace_period_seconds=1)
        # Exceeds the timeout after which the operator considers the node dead.
        time.sleep(20)
        assert run_command(session, "echo $shell") == "first"
        assert get_pod_uid() == pod["metadata"]["uid"]

        signal_container(pod, "runner", "KILL")
        wait_until(lambda: get_pod_uid() not in (None, pod["metadata"]["uid"]), "a new Pod")

    assert env.find_sandbox_session(session)["status"]["lastExit"]["reason"] == "PodLost"
    env.wait_sleeping(session)
    assert len(session.get_work_item().runs) == 1
    assert run_command(session, "cat file") == "kept"
