"""The work queue and the lease, under the default switches."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from harness import find_binary, wait_until
from harness.script import bash


def get_queue_counters(env):
    stats = env.get_stats()
    return stats["depth"], stats["pending"], stats["oldest_queued_at"] is not None


def test_work_item_lifecycle_is_recorded_in_its_run(env):
    session = env.session()
    assert get_queue_counters(env) == (1, 0, True)
    claim = env.poll_work()
    assert (claim.work_id, get_queue_counters(env), env.poll_work()) == (session.id, (0, 1, True), None)
    env.create_client().request_json("POST", f"{claim.path}/ack")
    assert (get_queue_counters(env), env.poll_work(reclaim_older_than_ms=0)) == ((0, 0, False), None)
    assert claim.send_heartbeat("NO_HEARTBEAT").json()["state"] == "active"
    claim.stop(force=False)
    heartbeat = claim.send_heartbeat("not compared").json()
    assert (heartbeat["state"], heartbeat["lease_extended"]) == ("stopping", False)
    assert (claim.stop().status, claim.stop().status) == (204, 409)

    [run] = session.get_work_item().runs
    timestamps = [run.queued_at, run.polled_at, run.acked_at, run.started_at, run.stop_requested_at, run.stopped_at]
    assert timestamps == sorted(set(timestamps))
    assert (run.heartbeats, run.deliveries, run.stopped_by) == (1, 1, "environment_key")


def test_heartbeat_is_a_compare_and_swap(env):
    _, claim = env.session(), env.claim()

    def get_conflict_state(expected):
        response = claim.send_heartbeat(expected)
        details = response.json()["error"]["details"]
        assert (response.status, details["error_code"]) == (412, "heartbeat_precondition_failed")
        return details["current_state"]["state"], details["current_state"]["last_heartbeat"]

    assert get_conflict_state("guess") == ("starting", None)
    first_heartbeat = claim.send_heartbeat("NO_HEARTBEAT").json()["last_heartbeat"]
    assert (
        get_conflict_state("NO_HEARTBEAT")
        == get_conflict_state(first_heartbeat.replace("+00:00", "Z"))
        == ("active", first_heartbeat)
    )
    second_heartbeat = claim.send_heartbeat(first_heartbeat).json()["last_heartbeat"]
    assert get_conflict_state(first_heartbeat) == ("active", second_heartbeat)


def test_heartbeat_cancels_the_previous_expiry_timer(env):
    env.set(lease_ttl_seconds=600, honour_desired_ttl=True)
    renewed_session, expired_session = env.session(), env.session()
    claim = env.claim()
    claim.send_heartbeat(desired_ttl_seconds=2)
    claim.send_heartbeat()
    env.claim().send_heartbeat(desired_ttl_seconds=2)
    expired_session.wait_stopped()
    assert renewed_session.get_work_item().state == "active"


def test_messages_and_interrupts_requeue_a_stopped_work_item_and_results_do_not(env):
    session = env.session()
    call = session.send(bash("true"), bash("true")).wait_call()
    assert len(session.get_work_item().runs) == 1
    env.claim().stop()
    session.answer_call(call, "done")
    assert session.get_work_item().state == "stopped"
    for trigger_requeue in (session.interrupt, session.send, session.requeue):
        trigger_requeue()
        assert session.get_work_item().state == "queued"
        env.claim().stop()


def test_long_poll_returns_when_work_arrives(env):
    def enqueue_during_poll():
        poll_count = len(env.requests("poll"))
        with ThreadPoolExecutor() as pool:
            poll_future = pool.submit(env.poll_work, block_ms=999, reclaim_older_than_ms=240_000)
            wait_until(lambda: len(env.requests("poll")) > poll_count, "the poll to arrive", interval=0.001)
            env.session()
            claim = poll_future.result()
        entry = env.requests("poll")[-1]
        # On a loaded machine one poll may time out first. If new work did not wake it, every poll would.
        return (
            claim
            and entry.finished_at - entry.at < 0.9
            and env.list_work_items()[claim.work_id].runs[0].queued_at > entry.at
        )

    assert any(enqueue_during_poll() for _ in range(10))


def test_unacked_work_item_is_redelivered_after_reclaim_older_than_ms(env):
    session = env.session()
    env.poll_work()
    assert env.poll_work(reclaim_older_than_ms=240_000) is None
    assert env.poll_work(reclaim_older_than_ms=300, block_ms=999).work_id == session.id
    assert session.get_work_item().runs[0].deliveries == 2


def test_each_work_item_is_delivered_to_one_concurrent_poller(env):
    work_ids = [env.inject_work() for _ in range(30)]
    with ThreadPoolExecutor(8) as pool:
        claims = list(pool.map(lambda _: env.poll_work(reclaim_older_than_ms=240_000), range(40)))
    assert sorted(claim.work_id for claim in claims if claim) == sorted(work_ids)


def test_polls_are_validated_and_workers_are_counted(env):
    def send_poll(block_ms, worker_id):
        headers = {"anthropic-worker-id": worker_id}
        response = env.create_client().request("GET", f"{env.work_path}/poll?block_ms={block_ms}", headers=headers)
        return response.body if response.status == 200 else response.status

    assert [send_poll(0, "a"), send_poll(1000, "a"), send_poll("x", "a")] == [400] * 3
    assert [send_poll(1, "a"), send_poll(1, "a"), send_poll(1, "b")] == [b"null"] * 3
    assert env.get_stats()["workers_polling"] == 2


def test_session_id_may_contain_reserved_url_characters(env):
    session = env.session(id=f"Odd id/with ?#%+ {env.id}")
    assert env.claim().send_heartbeat().status == 200
    assert session.run_turn() == []


def test_simulator_listens_on_loopback_and_exits_on_sigterm():
    program = find_binary("agents-simulator")
    assert "[default: 127.0.0.1:" in subprocess.check_output([program, "--help"], text=True)
    with subprocess.Popen([program, "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("http://127.0.0.1:")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
