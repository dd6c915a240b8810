"""The warm pool: each warm Pod serves at most one session, and never blocks another session from starting."""

from harness.cluster import ENVIRONMENT_KIND, PVC_KIND
from harness.cluster_api import wait_until
from harness.cluster_node import signal_container
from harness.turns import BlockedSession, run_command


def wait_warm_pods(env, count):
    """Waits until there are exactly `count` warm Pods and all are ready, and returns them by name."""

    def find_ready_pods():
        pods = env.namespace.list("Pod", f"{env.selector},sandbox-operator.dev/role=warm")
        is_ready = env.get_resource()["status"].get("warmPods") == count == len(pods)
        return is_ready and all(pod["status"]["phase"] == "Running" for pod in pods) and [pods]

    return {pod["metadata"]["name"]: pod for pod in wait_until(find_ready_pods, f"{count} warm Pods")[0]}


def test_burst_uses_each_warm_pod_once_and_the_rest_start_cold(create_environment):
    env = create_environment(warmPool={"size": 2})
    warm = wait_warm_pods(env, 2)

    hostnames = [blocked.confirm_and_wait() for blocked in [BlockedSession(env) for _ in range(4)]]

    assert len(set(hostnames)) == 4
    assert set(hostnames) >= set(warm)
    assert set(wait_warm_pods(env, 2)).isdisjoint(hostnames)


def test_resumed_session_gets_its_own_workspace_and_no_warm_pod(create_environment):
    env = create_environment(maxIdle="1s", warmPool={"size": 1})
    [first] = wait_warm_pods(env, 1)
    session = env.session()
    assert run_command(session, "echo kept >file; echo $HOSTNAME") == first
    env.wait_sleeping(session)
    [second] = wait_warm_pods(env, 1)

    assert run_command(session, "cat file") == "kept"

    assert list(wait_warm_pods(env, 1)) == [second]
    assert run_command(env.session(), "test -e file || echo fresh") == "fresh"


def test_pool_is_replaced_on_template_change_and_deleted_with_the_environment(namespace, create_environment):
    env = create_environment(warmPool={"size": 1})
    [old] = wait_warm_pods(env, 1)

    env.patch(podTemplate={"env": [{"name": "EDITED", "value": "yes"}]})

    namespace.wait_deleted("Pod", old)
    [new] = wait_warm_pods(env, 1)
    assert run_command(env.session(), "echo $HOSTNAME $EDITED") == f"{new} yes"
    wait_warm_pods(env, 1)
    namespace.delete(ENVIRONMENT_KIND, env.name)
    for kind in ("Pod", "Secret", PVC_KIND):
        wait_until(
            lambda kind=kind: [item["metadata"]["name"] for item in env.list_objects(kind)] == [new], f"one {kind}"
        )


def test_terminated_warm_pod_is_replaced_and_never_assigned(namespace, create_environment):
    env = create_environment(warmPool={"size": 2})
    (deleted, _), (terminated, pod) = wait_warm_pods(env, 2).items()

    namespace.delete("Pod", deleted)
    signal_container(pod, "runner", "TERM")
    namespace.wait_deleted("Pod", terminated)

    assert run_command(env.session(), "echo $HOSTNAME") not in (deleted, terminated)
    assert set(wait_warm_pods(env, 2)).isdisjoint([deleted, terminated])


def test_warm_pods_respect_a_quota_and_are_preempted_by_another_environment(namespace, create_environment):
    namespace.apply_quota({"pods": 2})
    pooled = create_environment(warmPool={"size": 3})
    wait_warm_pods(pooled, 2)

    assert run_command(create_environment().session(), "echo served") == "served"

    wait_warm_pods(pooled, 1)


def test_pool_with_max_size_scales_with_demand(create_environment):
    env = create_environment(maxIdle="1s", warmPool={"size": 0, "maxSize": 2})
    env.wait_ready()
    assert env.list_objects("Pod") == []

    for blocked in [BlockedSession(env) for _ in range(3)]:
        blocked.confirm_and_wait()

    wait_warm_pods(env, 2)
    wait_warm_pods(env, 0)
