"""Each call runs at most once and gets exactly one result, despite stream failures, failed posts and runner crashes."""

import pytest

from harness import faults, wait_until
from harness.script import bash, build_file_wait_command, parallel, pause, threads


def build_numbered_calls(count):
    return [bash(f"echo {number} >> log; echo {number}") for number in range(count)]


def assert_calls_ran_once(turn, workers):
    calls = turn.wait()
    numbers = [str(number) for number in range(len(calls))]
    assert (workers.workdir / "log").read_text().split() == numbers
    assert [call.text for call in calls] == numbers
    assert {call.results_received for call in turn.get_snapshot().calls} == {1}


@pytest.mark.parametrize(
    ("effect", "route"),
    [
        (faults.cut_stream(after_events=2), "stream"),
        (faults.cut_stream(after_events=3, error_frame=True), "stream"),
        (faults.DROP, "send"),
        (faults.LOSE_RESPONSE, "send"),
        (faults.status(429, retry_after=0.1), "send"),
        (faults.status(409), "send"),
        (faults.status(403), "send"),
        (faults.status(200, body="<html>"), "send"),
        (faults.status(529), "history"),
    ],
    ids=str,
)
def test_fault_duplicates_no_call_and_no_result(env, workers, effect, route):
    session = env.session()
    fault = session.fault(effect, route, count=2)
    turn = session.send(*build_numbered_calls(4))
    workers.run(env.claim())
    assert_calls_ran_once(turn, workers)
    assert fault.hits == 2


def test_random_faults_on_all_routes_duplicate_no_call_and_no_result(env, workers):
    session = env.session()
    turn = session.send(*build_numbered_calls(15))
    claim = env.claim()
    effects = [faults.DROP, faults.LOSE_RESPONSE, faults.status(503)]
    injected_faults = [session.fault(effect, probability=0.1, seed=seed) for seed, effect in enumerate(effects)]
    injected_faults.append(session.fault(faults.cut_stream(after_events=9), "stream"))
    workers.run(claim)
    assert_calls_ran_once(turn, workers)
    assert sum(fault.hits for fault in injected_faults) >= 4


def test_requests_are_retried_during_an_outage_at_startup_in_a_call_and_at_stop(env, workers):
    session = env.session()
    turn = session.send(bash(f"touch started; {build_file_wait_command('go')}; echo 0 | tee -a log"))
    claim = env.claim()
    with session.fault(faults.OUTAGE) as outage:
        worker = workers.run(claim, "--max-idle", "0")
        outage.wait_hits(5)
    wait_until((workers.workdir / "started").exists, "the command to start")
    with session.fault(faults.OUTAGE):
        (workers.workdir / "go").touch()
        worker.wait_output("cannot post a result")
    assert_calls_ran_once(turn, workers)
    with session.fault(faults.OUTAGE):
        worker.process.terminate()
        wait_until(lambda: len(session.requests("stop")) >= 2, "two stop requests")
    assert worker.wait() == 0
    assert session.get_work_item().state == "stopped"


def test_silent_stream_is_reconnected_by_default_and_a_stream_with_pings_is_not(env, workers):
    sessions = _, silenced_session = env.session(), env.session()
    for session in sessions:
        workers.run(env.claim(), "--max-idle", "0")
        session.run_turn(bash("true"))
    assert silenced_session.silence_streams() == 1
    assert_calls_ran_once(silenced_session.send(*build_numbered_calls(1)), workers)
    assert [len(session.requests("stream")) for session in sessions] == [1, 2]


def test_oversized_result_is_replaced_by_an_error_result(env, workers):
    session = env.session()
    turn = session.send(bash("seq 2000"), bash("echo next"))
    env.set(max_send_bytes=2000)
    workers.run(env.claim())
    oversized_call, next_call = turn.wait()
    assert oversized_call.is_error and "could not be delivered" in oversized_call.text and "413" in oversized_call.text
    assert next_call.text == "next"


def test_run_fails_with_the_cause_if_every_result_is_rejected(env, workers):
    session = env.session()
    session.fault(faults.status(400), "send")
    session.send(bash("true"))
    worker = workers.run(env.claim())
    assert worker.wait() == 1
    assert "is refused: the API answered 400" in worker.read_output()


def test_slow_result_post_does_not_block_the_next_call(env, workers):
    session = env.session()
    session.fault(faults.latency(120), "send", count=1)
    turn = session.send(parallel(bash("echo first"), bash("echo second")))
    worker = workers.run(env.claim())
    assert turn.wait_call(1, answered=True).text == "second"
    worker.kill()


def test_next_runner_does_not_repeat_a_call_started_by_a_killed_runner(env, workers):
    session = env.session()
    turn = session.send(parallel(bash("echo once >> log; sleep 600"), bash("cat log")))
    claim = env.claim()
    first_worker = workers.run(claim)
    wait_until((workers.workdir / "log").exists, "the command to start")
    first_worker.kill()
    claim.stop()
    session.requeue()
    workers.run(env.claim())
    started_call, queued_call = turn.wait()
    assert started_call.is_error and "interrupted" in started_call.text
    assert queued_call.text == "once"


def test_answered_subagent_call_is_not_repeated_although_history_omits_its_result(env, workers):
    session = env.session()
    turn = session.send(threads(a=[bash("echo once >> log"), pause(1.5), bash("cat log")]))
    first_worker = workers.run(env.claim())
    turn.wait_call(0, answered=True)
    assert first_worker.terminate() == 0
    session.requeue()
    workers.run(env.claim())
    assert turn.wait()[1].text == "once"
