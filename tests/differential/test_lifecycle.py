"""Claiming a work item, holding its lease, and stopping it."""

import pytest

from differential.fixture import error_matching, is_running
from harness import faults, wait_until
from harness.script import bash, custom_call, end, pause

SLEEP_STEP = bash("sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 600'")


def start_long_command(comparison, **options):
    """Starts a ten-minute command, and returns its session, turn, claim and worker."""
    session = comparison.environment.session(**options)
    turn, claim = session.send(SLEEP_STEP), comparison.environment.claim()
    worker = comparison.workers.run(claim)
    wait_until((comparison.workdir / "pid").exists, "the command to start")
    return session, turn, claim, worker


def test_poller_serves_sessions_and_non_session_work(comparison):
    environment = comparison.environment
    non_session_ids = [environment.inject_work("healthcheck"), environment.inject_work("future_kind")]
    archived_session = environment.session()
    archived_session.archive()
    session = environment.session()
    turn = session.send(bash("echo one"), end("retries_exhausted"))
    worker = comparison.workers.poll(environment, "--max-idle", "300ms")
    assert turn.wait()[0].text == "one"
    session.wait_stopped()
    assert session.run_turn(bash("echo two"))[0].text == "two"
    session.wait_stopped()

    work_items = environment.list_work_items()
    assert [(item.state, len(item.runs)) for item in work_items.values()] == [("stopped", 1)] * 3 + [("stopped", 2)]
    assert [work_items[work_id].runs[0].heartbeats for work_id in non_session_ids] == [1, 1]
    environment_key_routes = {
        request.route for request in session.requests() if request.credential == "environment_key"
    }
    assert environment_key_routes == comparison.differs(
        "look-after-stop", ours={"ack", "session", "history"}, official={"ack"}
    )
    assert worker.terminate() == 0


def test_revoked_key_ends_polling(comparison):
    comparison.environment.revoke_key()
    worker = comparison.workers.poll(comparison.environment)
    assert worker.wait() == 1
    assert comparison.environment.key not in worker.read_output()


def test_environment_key_serves_without_a_secret_and_an_open_call_suspends_the_idle_timeout(comparison):
    comparison.environment.set(issue_secret=False)
    session = comparison.environment.session(custom_tools=["application_tool"])
    turn = session.send(bash("true"), pause(0.6), custom_call("application_tool"), bash("echo served"))
    worker = comparison.start_worker(max_idle="200ms")
    call = turn.wait_call(1)
    with pytest.raises(TimeoutError):
        session.wait_stopped(timeout=0.6)
    session.answer_call(call, "done")

    assert turn.wait()[2].text == "served"
    assert worker.wait() == 0
    assert session.wait_stopped().stopped_by == "environment_key"


def test_stop_request_kills_the_command_and_stops_the_work_item(comparison):
    comparison.environment.set(lease_ttl_seconds=4)
    session, turn, _, worker = start_long_command(comparison)
    session.stop_work()
    assert worker.wait() == 0
    assert [comparison.format_result(call) for call in turn.wait()] == [error_matching()]
    assert session.wait_stopped().stopped_by == "sessions_token"
    assert not is_running(comparison.workdir / "pid")


def test_lease_takeover_kills_the_command_without_a_result_or_a_stop(comparison):
    comparison.environment.set(lease_ttl_seconds=4)
    session, turn, claim, worker = start_long_command(comparison)
    comparison.environment.set(lease_ttl_seconds=600)
    claim.send_heartbeat()
    assert worker.wait() == 0
    assert (turn.wait_call().results_received, session.get_work_item().state) == (0, "active")
    assert not is_running(comparison.workdir / "pid")


def test_lost_heartbeat_response_is_recovered_only_by_our_runner(comparison):
    session = comparison.environment.session()
    session.fault(faults.LOSE_RESPONSE, "heartbeat", count=1)
    turn = session.send(bash("true"))
    comparison.start_worker().wait()
    actual = (turn.wait_call().results_received, session.get_work_item().state)
    assert actual == comparison.differs("lost-heartbeat", ours=(1, "stopped"), official=(0, "active"))


@pytest.mark.parametrize("end_method", ["terminate", "delete"])
def test_session_end_during_a_call_kills_the_command_and_stops_the_work_item(comparison, end_method):
    session, _, _, worker = start_long_command(comparison)
    # The official worker would retry the default 409 for a full lease TTL.
    session.fault(faults.status(400), "send")
    getattr(session, end_method)()
    assert worker.wait() == 0
    assert session.wait_stopped().stopped_by == "sessions_token"
    assert not is_running(comparison.workdir / "pid")
