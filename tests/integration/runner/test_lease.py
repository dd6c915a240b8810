"""The work item's lease, and every exit reason of a run."""

import pytest

from harness import faults, wait_until
from harness.script import bash, custom_call, pause, threads, with_confirmation


def start_long_command(env, workers, *flags):
    """Starts a ten-minute command, and returns its session, turn, claim and worker."""
    session = env.session()
    turn = session.send(bash("touch started; sleep 600"))
    claim = env.claim()
    worker = workers.run(claim, *flags)
    wait_until((workers.workdir / "started").exists, "the command to start")
    return session, turn, claim, worker


@pytest.mark.parametrize("skip_count", [0, 1], ids=["first", "later"])
def test_lost_heartbeat_response_does_not_end_the_session(env, workers, skip_count):
    env.set(lease_ttl_seconds=6)
    session = env.session()
    session.fault(faults.LOSE_RESPONSE, "heartbeat", skip=skip_count, count=1)
    workers.run(env.claim())
    wait_until(lambda: len(session.requests("heartbeat")) >= skip_count + 3, "the lease to be recovered")
    assert session.run_turn(bash("echo served"))[0].text == "served"
    assert [request.status for request in session.requests("heartbeat")][skip_count + 1 : skip_count + 3] == [412, 200]


def test_heartbeat_interval_adapts_to_a_short_ttl(env, workers):
    env.set(lease_ttl_seconds=4)
    session = env.session()
    turn = session.send(bash("sleep 4.5; echo held"))
    workers.run(env.claim())
    assert turn.wait()[0].text == "held"
    assert session.get_work_item().state == "active"


def test_lease_takeover_ends_the_run_without_a_result_or_a_stop(env, workers):
    env.set(lease_ttl_seconds=6)
    session, _, claim, worker = start_long_command(env, workers)
    claim.send_heartbeat()
    assert worker.wait() == 0
    assert "LeaseLost" in worker.read_output()
    assert not session.requests("stop")
    assert session.get_snapshot().calls[0].results_received == 0


def test_work_item_leased_by_another_worker_is_not_served(env, workers):
    session = env.session()
    session.send(bash("touch ran"))
    claim = env.claim()
    claim.send_heartbeat()
    assert workers.run(claim).wait() == 0
    assert session.get_work_item().state == "active"
    assert not (workers.workdir / "ran").exists()


def test_outage_longer_than_the_lease_ttl_ends_the_run(env, workers):
    env.set(lease_ttl_seconds=4)
    session, _, _, worker = start_long_command(env, workers)
    session.fault(faults.OUTAGE)
    assert worker.wait() == 0
    assert "before the lease expired; the last error was: " in worker.read_output()
    assert not session.requests("stop")


@pytest.mark.parametrize("signal_number", [2, 15], ids=["SIGINT", "SIGTERM"])
def test_signal_kills_the_command_posts_its_result_and_stops_the_work_item(env, workers, signal_number):
    session, turn, _, worker = start_long_command(env, workers)
    worker.process.send_signal(signal_number)
    assert worker.wait() == 0
    call = turn.wait()[0]
    assert call.is_error and "stopped" in call.text
    assert session.get_work_item().state == "stopped"


def test_stop_request_is_detected_during_a_command_before_the_next_regular_heartbeat(env, workers):
    session, turn, _, worker = start_long_command(env, workers)
    session.stop_work()
    assert worker.wait(timeout=25) == 0
    assert "stopped" in turn.wait()[0].text
    assert session.wait_stopped().stopped_by == "sessions_token"


def test_heartbeats_continue_during_the_final_memory_sync(sim, env, workers, tmp_path):
    env.set(lease_ttl_seconds=4)
    store = sim.store()
    session = env.session(memory=[store.at(tmp_path / "notes")])
    session.send(bash(f"echo late > {tmp_path}/notes/a.md; touch started; sleep 600"))
    session.fault(faults.latency(4.5), "memory_create")
    worker = workers.run(env.claim())
    wait_until((workers.workdir / "started").exists, "the command to start")
    assert worker.terminate() == 0
    assert session.wait_stopped().stopped_by == "sessions_token"
    assert store.memories() == {"/a.md": "late\n"}


@pytest.mark.parametrize("failure", ["lost lease", "error"])
def test_last_memory_edit_is_saved_when_the_run_fails(sim, env, workers, tmp_path, failure):
    env.set(lease_ttl_seconds=6)
    store = sim.store()
    session = env.session(memory=[store.at(tmp_path / "notes")])
    session.send(bash(f"echo last > {tmp_path}/notes/a.md; touch started; sleep 600"))
    claim = env.claim()
    worker = workers.run(claim, "--memory-sync-interval", "1h")
    wait_until((workers.workdir / "started").exists, "the command to start")
    if failure == "error":
        session.fault(faults.PROXY_404, "stream")
        session.cut_streams()
    else:
        claim.send_heartbeat()
    assert worker.wait() == (1 if failure == "error" else 0)
    assert store.memories() == {"/a.md": "last\n"}


def test_idle_timeout_waits_for_the_agent_its_calls_and_its_subagents(env, workers):
    session = env.session()
    turn = session.send(pause(0.4), bash("sleep 0.4"), threads(a=[pause(0.4), bash("echo last")]))
    worker = workers.run(env.claim(), "--max-idle", "200ms")
    assert turn.wait()[1].text == "last"
    assert worker.wait() == 0
    assert session.wait_stopped().stopped_at >= turn.get_snapshot().ended_at + 0.2


def test_session_without_events_is_released(env, workers):
    session = env.session()
    assert workers.run(env.claim(), "--max-idle", "200ms").wait() == 0
    assert session.get_work_item().state == "stopped"


@pytest.mark.parametrize(
    "step", [with_confirmation(bash("true")), custom_call("application_tool")], ids=["confirmation", "application tool"]
)
def test_session_blocked_on_the_application_is_held_for_max_wait(env, workers, step):
    session = env.session(custom_tools=["application_tool"])
    call = session.send(step).wait_call()
    worker = workers.run(env.claim(), "--max-idle", "50ms", "--max-wait", "1s")
    assert worker.wait() == 0
    assert session.wait_stopped().stopped_at >= call.emitted_at + 1
    assert "user.interrupt" in worker.read_output()


@pytest.mark.parametrize("end_method", ["archive", "delete", "terminate"])
def test_session_end_is_detected(env, workers, end_method):
    session = env.session()
    worker = workers.run(env.claim(), "--max-idle", "0", "--session-check-interval", "200ms")
    session.run_turn(bash("true"))
    getattr(session, end_method)()
    assert worker.wait() == 0
    assert "SessionOver" in worker.read_output()
    assert env.list_work_items()[session.id].state == "stopped"


def test_work_item_of_an_archived_session_is_stopped(env, workers):
    session = env.session()
    claim = env.claim()
    session.archive()
    assert workers.run(claim).wait() == 0
    assert session.get_work_item().state == "stopped"


@pytest.mark.parametrize("late_event", ["message", "confirmation"])
def test_event_during_the_final_memory_sync_is_served(sim, env, workers, tmp_path, late_event):
    session = env.session(memory=[sim.store({"/a.md": "kept", "/b.md": ""}).at(tmp_path / "notes")])
    remove_step, read_step = bash(f"rm {tmp_path}/notes/b.md"), bash(f"cat {tmp_path}/notes/a.md")
    turn = (
        session.send(remove_step)
        if late_event == "message"
        else session.send(remove_step, with_confirmation(read_step))
    )
    # A deletion is deferred until the final sync, so this fault blocks that sync.
    with session.fault(faults.status(503), "memory_delete") as delete_fault:
        workers.run(env.claim(), "--max-idle", "50ms", "--max-wait", "50ms")
        delete_fault.wait_hits()
        if late_event == "message":
            turn = session.send(read_step)
        else:
            session.confirm_call(turn.wait_call(1))
    assert turn.wait()[-1].text == "kept"
    assert len(session.get_work_item().runs) == 1


def test_message_that_races_with_the_stop_is_logged(env, workers):
    session = env.session()
    with session.fault(faults.status(503), "stop") as stop_fault:
        worker = workers.run(env.claim(), "--max-idle", "50ms", env={"ANTHROPIC_ENVIRONMENT_KEY": env.key})
        stop_fault.wait_hits()
        session.send(bash("true"))
    assert worker.wait() == 0
    assert "ERROR" in worker.read_output() and "user.interrupt" in worker.read_output()
