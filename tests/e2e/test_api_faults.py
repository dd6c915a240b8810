"""Under any API fault, a turn either succeeds or gets an error that names the cause, and the next turn succeeds."""

import itertools

import pytest

from harness import faults
from harness.cluster import KEY_ENTRY
from harness.cluster_api import wait_until
from harness.script import bash, pause
from harness.turns import TURN_TIMEOUT, BlockedSession, run_command


def test_token_rejected_during_a_run_fails_the_call_and_keeps_the_workspace(create_environment):
    env = create_environment(switches={"lease_ttl_seconds": 9})
    session = env.session()
    run_command(session, "echo kept >file")

    session.revoke_tokens()
    session.cut_streams()
    [call] = session.run_turn(bash("echo ran >>file"), timeout=TURN_TIMEOUT)

    assert call.is_error and "refused the session's token" in call.text
    assert env.wait_sleeping(session)["status"]["reason"] == "TokenRefused"
    assert not session.get_work_item().runs[0].stopped_mid_turn
    assert run_command(session, "cat file") == "kept"


def test_null_work_secret_fails_the_call_and_starts_no_pod(namespace, create_environment):
    env = create_environment(switches={"issue_secret": False})
    with namespace.watch("Pod") as pods:
        session = env.session()
        [call] = session.run_turn(bash("echo ran"), timeout=TURN_TIMEOUT)
        status = env.wait_sleeping(session)["status"]

    assert call.is_error and "no work secret" in call.text
    assert (status["reason"], pods) == ("NoWorkSecret", [])
    assert "enable memory stores" in status["message"]


def test_message_that_races_the_stop_gets_an_error_result(create_environment):
    env = create_environment(maxIdle="1s")
    session = env.session()
    slow_stop = session.fault(faults.latency(2), "stop", count=1)
    run_command(session, "echo kept >file")
    slow_stop.wait_hits()

    [call] = session.run_turn(bash("echo ran >>file"), timeout=TURN_TIMEOUT)

    assert session.get_work_item().runs[0].stopped_mid_turn
    assert call.is_error and "was stopped during this turn" in call.text
    env.wait_sleeping(session)
    assert run_command(session, "cat file") == "kept"


@pytest.mark.parametrize("expiry_requeues", [False, True])
def test_session_recovers_from_an_outage_longer_than_the_lease(create_environment, expiry_requeues):
    env = create_environment(switches={"lease_ttl_seconds": 5, "expiry_requeues": expiry_requeues}, maxIdle="1s")
    session = env.session()
    turn = session.send(bash("echo once >>file"), pause(2), bash("true"))
    turn.wait_call(answered=True, timeout=TURN_TIMEOUT)

    env.fault(faults.OUTAGE, seconds=10)

    _, second_call = turn.wait(TURN_TIMEOUT)
    assert session.get_work_item().runs[0].stopped_by == "lease_expiry"
    assert expiry_requeues or "was stopped during this turn" in second_call.text
    env.wait_sleeping(session)
    assert run_command(session, "cat file") == "once"


def test_requeued_work_item_of_an_ended_session_gets_no_pod(namespace, create_environment):
    env = create_environment(maxSessions=1)
    archived = env.session()
    run_command(archived, "true")
    archived.terminate()
    env.wait_phase(archived, "Ended")

    archived.requeue()
    archived.wait_stopped()
    archived.requeue()

    assert run_command(env.session(), "echo served") == "served"
    assert env.find_sandbox_session(archived)["status"]["runs"] == 1
    assert len(env.list_objects("Pod")) == 1


def test_work_items_acked_by_another_worker_count_as_abandoned(namespace):
    env = namespace.create_unapplied_environment()
    env.session()
    env.claim()
    env.store_key()
    env.apply()

    env.wait_status("queue.abandoned", 1)


def test_key_rotation_and_spec_edit_do_not_affect_running_pods(create_environment):
    env = create_environment(switches={"revoking_key_ends_tokens": False})
    blocked = BlockedSession(env, "echo ${EDITED:-no}")
    uid = env.wait_pod(blocked.session)["metadata"]["uid"]

    env.store_key(env.mint_key())
    env.revoke_key()
    env.patch(podTemplate={"env": [{"name": "EDITED", "value": "yes"}]})
    env.wait_ready()

    assert run_command(env.session(), "echo $EDITED") == "yes"
    assert env.wait_pod(blocked.session)["metadata"]["uid"] == uid
    assert blocked.confirm_and_wait() == "no"


@pytest.mark.parametrize(
    "entries",
    [
        {"anthropic-workspace-id": "\ufeffwrkspc_1\r\n"},
        {"anthropic-custom-headers": "\ufeffX-Team: a\r\nAnthropic-Workspace-Id: wrkspc_1\r\n"},
    ],
    ids=["workspace-id", "custom-headers"],
)
def test_headers_in_the_key_secret_are_on_every_request_and_not_in_the_pod(namespace, entries):
    env = namespace.create_unapplied_environment()
    namespace.apply_secret(env.name, {KEY_ENTRY: env.key, **entries})
    env.apply(maxIdle="1s", warmPool={"size": 1})
    env.wait_status("warmPods", 1)
    [pod] = env.list_objects("Pod")
    session = env.session()

    assert "wrkspc_1" not in run_command(session, "env") + str(pod)

    env.wait_sleeping(session)
    requests = [request for request in env.requests() if request.credential != "api_key"]
    sent = {(request.credential, request.workspace_id) for request in requests}
    assert sent == {("environment_key", "wrkspc_1"), ("sessions_token", "wrkspc_1")}


def test_invalid_custom_header_is_reported_without_its_value(namespace):
    env = namespace.create_unapplied_environment()
    namespace.apply_secret(env.name, {KEY_ENTRY: env.key, "anthropic-custom-headers": "X Token: sensitive"})
    env.apply()

    message = env.wait_condition("Ready", False, "KeyInvalid")["message"]

    assert "anthropic-custom-headers" in message and "line 1" in message and "sensitive" not in message


def test_http_429_pauses_the_polls_of_one_environment_but_not_its_heartbeats(create_environment):
    other = create_environment()
    limited = create_environment(
        switches={"lease_ttl_seconds": 3}, podTemplate={"resources": {"requests": {"cpu": "900"}}}
    )
    limited.wait_reason(waiting := limited.session(), "Unschedulable")
    other.wait_ready()

    limited.fault(faults.status(429, retry_after=5), "poll", count=1).wait_hits()
    [rate_limited_at] = [poll.at for poll in limited.requests("poll") if poll.fault]

    def get_delays_after_429(requests):
        return [request.at - rate_limited_at for request in requests if request.at > rate_limited_at + 0.2]

    limited.wait_condition("Claiming", False, "RateLimited")
    assert wait_until(lambda: get_delays_after_429(limited.requests("poll")), "polls to resume")[0] >= 5
    assert get_delays_after_429(other.requests("poll"))[0] < 4
    heartbeats = get_delays_after_429(waiting.requests("heartbeat"))
    assert max(later - earlier for earlier, later in itertools.pairwise([0, *heartbeats])) < 3
    assert waiting.get_work_item().state == "active"
