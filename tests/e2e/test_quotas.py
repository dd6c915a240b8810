"""The operator claims a work item only if its Pod can start. Other items stay queued until there is capacity."""

import pytest

from harness.cluster import ENVIRONMENT_KIND
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash
from harness.turns import TURN_TIMEOUT, BlockedSession, get_result_texts, is_unclaimed, run_command


def assert_capacity_for_one_session(env, resource):
    """Asserts that a second session stays queued, and gets the first one's capacity as soon as that is idle."""
    first = BlockedSession(env)
    env.wait_pod(first.session)
    second = BlockedSession(env)

    env.wait_status("queue.depth", 1)
    message = env.wait_condition("Claiming", False, "QuotaExceeded")["message"]

    assert "team" in message and resource in message
    assert is_unclaimed(second.session)
    first.confirm_and_wait()
    second.confirm_and_wait()
    [run] = first.session.get_work_item().runs
    assert (run.stopped_by, run.stopped_mid_turn) == ("sessions_token", False)


# A Pod requests 10m of CPU and has memory limits of 2.25Gi. The environment key's Secret also counts as a Secret.
@pytest.mark.parametrize(
    ("resource", "limit"), [("pods", 1), ("requests.cpu", "19m"), ("limits.memory", "4Gi"), ("secrets", 2)]
)
def test_quota_keeps_work_queued_until_an_idle_pod_is_evicted(namespace, create_environment, resource, limit):
    namespace.apply_quota({resource: limit})
    assert_capacity_for_one_session(create_environment(), resource)


@pytest.fixture
def overhead_runtime_class(cluster):
    """The name of a RuntimeClass that has a Pod overhead."""
    cluster.create_runtime_class("heavy", overhead={"podFixed": {"cpu": "30m"}})
    return "heavy"


def test_quota_that_only_the_dry_run_pod_exceeds_keeps_work_queued(
    overhead_runtime_class, namespace, create_environment
):
    namespace.apply_quota({"requests.cpu": "30m"})
    env = create_environment(podTemplate={"runtimeClassName": overhead_runtime_class})
    session = env.session()
    turn = session.send(bash("echo served"))

    assert "exceeded quota: team" in env.wait_condition("Claiming", False, "QuotaExceeded")["message"]
    assert session.get_work_item().state == "queued"
    namespace.apply_quota({"requests.cpu": "100m"})

    assert turn.wait(120)[0].text == "served"


def test_limit_range_defaults_and_pod_overhead_count_toward_the_quota(
    overhead_runtime_class, namespace, create_environment
):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "20m"}}]
    namespace.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "a"}, "spec": {"limits": limits}})
    command = ["bash", "-c", "trap exit TERM; sleep infinity & wait"]
    sidecar = {"name": "helper", "image": SANDBOX_IMAGE, "command": command, "securityContext": RESTRICTED_CONTAINER}
    # Two Pods would fit if the operator ignored either the sidecar's default request or the overhead.
    namespace.apply_quota({"requests.cpu": "119m"})

    assert_capacity_for_one_session(
        create_environment(podTemplate={"runtimeClassName": overhead_runtime_class, "sidecars": [sidecar]}),
        "requests.cpu",
    )


def test_session_keeps_its_lease_while_a_quota_rejects_its_pod(namespace, create_environment):
    namespace.apply_quota({"requests.cpu": "50m"})
    profiles = [{"name": "big", "resources": {"requests": {"cpu": "60m"}}}]
    env = create_environment(switches={"lease_ttl_seconds": 6}, profiles=profiles)
    blocked = BlockedSession(env, "echo served", {"sandbox_profile": "big"})

    assert "exceeded quota: team" in env.wait_reason(blocked.session, "WaitingForQuota")["message"]
    wait_until(
        lambda: blocked.session.get_work_item().runs[0].heartbeats > 4, "heartbeats for longer than the lease TTL"
    )
    namespace.apply_quota({"requests.cpu": "100m"})

    assert blocked.confirm_and_wait() == "served"
    assert len(blocked.session.get_work_item().runs) == 1


def test_exhausted_storage_quota_blocks_only_new_sessions(namespace, create_environment):
    namespace.apply_quota({"persistentvolumeclaims": 1})
    env = create_environment(maxIdle="1s", maxSessions=1)
    returning = env.session()
    run_command(returning, "echo kept >file")
    env.wait_sleeping(returning)
    turn = (new_session := env.session()).send(bash("echo ran"))
    env.wait_reason(new_session, "WaitingForStorage")

    assert run_command(returning, "cat file") == "kept"

    env.patch(startDeadline="5s")
    [call] = turn.wait(TURN_TIMEOUT)
    assert call.is_error and "exceeded quota: team" in call.text
    assert not new_session.wait_stopped().stopped_mid_turn


def test_environments_share_a_quota_fairly(namespace, create_environment):
    namespace.apply_quota({"pods": 1})
    busy, quiet = create_environment(maxIdle="1s"), create_environment(maxIdle="1s")
    first = BlockedSession(busy)
    busy.wait_pod(first.session)
    backlog = [busy.session().send(bash("true")) for _ in range(3)]
    busy.wait_status("queue.depth", 3)
    quiet_turn = quiet.session().send(bash("true"))
    quiet.wait_status("queue.depth", 1)

    first.confirm_and_wait()

    times = [turn.wait(TURN_TIMEOUT)[0].answered_at for turn in [quiet_turn, *backlog]]
    assert sorted(times).index(times[0]) <= 1


def test_kubectl_scale_and_suspend(namespace, create_environment):
    env = create_environment(maxSessions=0)
    first = BlockedSession(env, "echo first")
    env.wait_status("queue.depth", 1)
    assert is_unclaimed(first.session)

    namespace.run_kubectl("scale", f"{ENVIRONMENT_KIND}/{env.name}", "--replicas=5")
    env.wait_pod(first.session)
    env.patch(suspend=True)
    env.wait_condition("Claiming", False, "Suspended")
    # A poll that was already in flight may still claim a work item.
    wait_until(lambda: all(poll.finished_at for poll in env.requests("poll")), "the last poll to end")
    second = (waiting := env.session()).send(bash("echo second"))
    env.wait_status("queue.depth", 1)

    assert first.confirm_and_wait() == "first"
    assert is_unclaimed(waiting)
    assert get_field(namespace.get(ENVIRONMENT_KIND, f"{env.name}/scale"), "status.replicas") == 1
    env.patch(suspend=False)
    assert get_result_texts(second.wait(TURN_TIMEOUT)) == ["second"]
