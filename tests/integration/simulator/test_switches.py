"""Every value of every simulator switch.

A probe, named `probe_<switch>`, exercises the behaviour that its switch controls and returns the observed outcome.
"""

import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT
from harness.script import bash, pause, threads
from harness.session import build_result_event

PROBES = {}


def register_probe(expected_outcomes):
    """Registers a probe with `expected_outcomes`, which maps each value of its switch to the expected result."""

    def add_probe(probe):
        PROBES[probe.__name__.removeprefix("probe_")] = (probe, expected_outcomes)

    return add_probe


def wait_past_one_second(env):
    time.sleep(1.1)
    # A stalled simulator runs its overdue timers before it completes this request.
    env.get_stats()


def create_active_session(env):
    session, claim = env.session(), env.claim()
    claim.send_heartbeat()
    return session, claim


def get_token_status(claim):
    return claim.create_client().request("GET", f"/v1/sessions/{claim.session_id}").status


def post_event(client, session, event):
    return client.request("POST", f"{session.path}/events", {"events": [event]}).status


@register_probe({1: (1, "stopped"), 300: (300, "active")})
def probe_lease_ttl_seconds(env):
    session, claim = env.session(), env.claim()
    ttl = claim.send_heartbeat().json()["ttl_seconds"]
    wait_past_one_second(env)
    return ttl, session.get_work_item().state


@register_probe({False: 300, True: 77})
def probe_honour_desired_ttl(env):
    return create_active_session(env)[1].send_heartbeat(desired_ttl_seconds=77).json()["ttl_seconds"]


@register_probe({False: "starting", True: "queued"})
def probe_reclaim_after_ack(env):
    env.set(lease_ttl_seconds=1)
    session, _ = env.session(), env.claim()
    wait_past_one_second(env)
    session.send()
    return session.get_work_item().state


@register_probe({False: ("lease_expiry", 200, "stopped"), True: ("lease_expiry", 412, "queued")})
def probe_expiry_requeues(env):
    env.set(lease_ttl_seconds=1)
    session, claim = env.session(), env.claim()
    last_heartbeat = claim.send_heartbeat().json()["last_heartbeat"]
    wait_past_one_second(env)
    return (
        session.get_work_item().runs[0].stopped_by,
        claim.send_heartbeat(last_heartbeat).status,
        session.get_work_item().state,
    )


@register_probe({True: 200, False: 412})
def probe_requeue_resets_lease(env):
    session, claim = create_active_session(env)
    claim.stop()
    session.send()
    return env.claim().send_heartbeat("NO_HEARTBEAT").status


@register_probe({False: (409, "queued"), True: (200, "active")})
def probe_heartbeat_before_ack(env):
    session = env.session()
    return env.poll_work().send_heartbeat("NO_HEARTBEAT").status, session.get_work_item().state


@register_probe({False: 409, True: 200})
def probe_second_ack_succeeds(env):
    return env.create_client().request("POST", f"{create_active_session(env)[1].path}/ack").status


@register_probe({240000: 400, None: 200})
def probe_max_reclaim_ms(env):
    return env.create_client().request("GET", f"{env.work_path}/poll?reclaim_older_than_ms=240001").status


@register_probe({True: ["queued", "stopped"], False: ["stopped", "stopped"]})
def probe_healthcheck_needs_heartbeat(env):
    env.inject_work(), env.inject_work()
    without_heartbeat, with_heartbeat = env.claim(), env.claim()
    with_heartbeat.send_heartbeat()
    without_heartbeat.stop(), with_heartbeat.stop()
    return [item.state for item in env.list_work_items().values()]


@register_probe({1: (429, True), 1200: (200, False), None: (200, False)})
def probe_work_requests_per_minute(env):
    env.poll_work()
    second = env.create_client().request("GET", f"{env.work_path}/poll")
    return second.status, "retry-after" in second.headers


def list_work_indexes(env, work_ids):
    return [work_ids.index(item["id"]) for item in env.create_client().iterate_pages(env.work_path, {"limit": 2})]


@register_probe({False: [0, 1, 2], True: [2, 1, 0]})
def probe_list_newest_first(env):
    return list_work_indexes(env, [env.session().id for _ in range(3)])


@register_probe({True: [0, 1], False: [1]})
def probe_list_keeps_stopped(env):
    work_ids = [env.session().id for _ in range(2)]
    env.claim().stop()
    return list_work_indexes(env, work_ids)


@register_probe({True: (204, False), False: (200, True)})
def probe_stop_returns_204(env):
    response = create_active_session(env)[1].stop()
    return response.status, bool(response.body)


@register_probe({False: ("stopped", 1), True: ("queued", 1)})
def probe_stop_requeues_open_calls(env):
    session, claim = create_active_session(env)
    session.send(bash("true"))
    claim.stop()
    return session.get_work_item().state, session.get_work_item().runs[0].open_calls_at_stop


@register_probe({False: ("stopped", True), True: ("queued", True)})
def probe_stop_requeues_raced_message(env):
    session, claim = create_active_session(env)
    session.send(pause(600), bash("true"))
    claim.stop()
    return session.get_work_item().state, session.get_work_item().runs[0].stopped_mid_turn


@register_probe({True: (204, "stopped"), False: (409, "queued")})
def probe_late_stop_ends_next_run(env):
    session, claim = create_active_session(env)
    claim.stop()
    session.send(bash("true"))
    return claim.stop().status, session.get_work_item().state


@register_probe({False: "stopping", True: "stopped"})
def probe_stopping_ends_by_itself(env):
    session, claim = create_active_session(env)
    env.set(lease_ttl_seconds=1)
    claim.stop(force=False)
    wait_past_one_second(env)
    return session.get_work_item().state


@register_probe({False: ["active", "active"], True: ["stopped", "stopped"]})
def probe_session_end_stops_work(env):
    create_active_session(env)[0].archive()
    create_active_session(env)[0].delete()
    return [item.state for item in env.list_work_items().values()]


@register_probe({True: True, False: False})
def probe_issue_secret(env):
    return create_active_session(env)[1].secret is not None


@register_probe({True: 200, False: 403})
def probe_token_downloads_skills(env):
    skill = env.simulator.skill("s", {"SKILL.md": ""})
    return create_active_session(env)[1].create_client().request("GET", f"/v1/skills/{skill.id}/versions/latest").status


@register_probe({None: 200, 1: 401})
def probe_token_lifetime_seconds(env):
    _, claim = create_active_session(env)
    wait_past_one_second(env)
    return get_token_status(claim)


@register_probe({True: "token_expiry", False: None})
def probe_token_expiry_stops_work(env):
    env.set(token_lifetime_seconds=3)
    session, _ = create_active_session(env)
    time.sleep(2)
    wait_past_one_second(env)
    return session.get_work_item().runs[0].stopped_by


@register_probe({0: 401, 600: 200})
def probe_token_outlives_run_seconds(env):
    _, claim = create_active_session(env)
    claim.stop()
    return get_token_status(claim)


@register_probe({"replaces": (False, 401, 200), "adds": (False, 200, 200), "same": (True, 200, 200)})
def probe_redelivered_secret(env):
    env.session()
    first, second = env.poll_work(), env.poll_work(reclaim_older_than_ms=0)
    return first.secret == second.secret, get_token_status(first), get_token_status(second)


@register_probe({True: 401, False: 200})
def probe_revoking_key_ends_tokens(env):
    _, claim = create_active_session(env)
    env.revoke_key()
    return get_token_status(claim)


@register_probe({False: [403, 403], True: [200, 200]})
def probe_token_reads_queue(env):
    client = create_active_session(env)[1].create_client()
    return [client.request("GET", env.work_path + suffix).status for suffix in ("", "/stats")]


@register_probe({False: 403, True: 200})
def probe_api_key_claims_work(env):
    return env.api.request("GET", f"{env.work_path}/poll").status


@register_probe({False: 403, True: 200})
def probe_workers_may_interrupt(env):
    session, claim = create_active_session(env)
    return post_event(claim.create_client(), session, {"type": "user.interrupt"})


@register_probe({False: 200, True: 403})
def probe_results_need_lease(env):
    session = env.session()
    return post_event(env.create_client(), session, build_result_event(session.send(bash("true")).wait_call(), "done"))


@register_probe({code: (code, 2, "first", 1) for code in (409, 400, 200)})
def probe_duplicate_result_status(env):
    session = env.session()
    turn = session.send(bash("true"))
    session.answer_call(turn.wait_call(), "first")
    status = post_event(env.create_client(), session, build_result_event(turn.wait_call(), "second"))
    [call] = turn.wait()
    return status, call.results_received, call.text, len(session.list_events("user.tool_result"))


@register_probe({None: None, 1: "server"})
def probe_call_timeout_seconds(env):
    turn = env.session().send(bash("true"))
    wait_past_one_second(env)
    return turn.wait_call().answered_by


@register_probe({False: 0, True: 1})
def probe_thread_results_visible(env):
    session = env.session()
    session.answer_call(session.send(threads(helper=[bash("true")])).wait_call(), "done")
    return len(session.list_events("user.tool_result"))


@register_probe({32_000_000: 200, 1000: 413})
def probe_max_send_bytes(env):
    session = env.session()
    return post_event(
        env.create_client(), session, build_result_event(session.send(bash("true")).wait_call(), "x" * 1000)
    )


def read_first_frame_types(env, count):
    """Returns the types of the first `count` frames of a new stream, with a message sent after one second."""
    session = env.session()
    with env.create_client().open_event_stream(session.path) as events:
        wait_past_one_second(env)
        session.send()
        return [event["type"] for event in itertools.islice(events, count)]


@register_probe({0.2: ["ping"], None: ["user.message"]})
def probe_ping_seconds(env):
    return read_first_frame_types(env, 1)


@register_probe({0.2: [], None: ["user.message"]})
def probe_stream_lifetime_seconds(env):
    env.set(ping_seconds=None)
    return read_first_frame_types(env, 1)


@register_probe({False: [True, True, True], True: [False, False, False]})
def probe_omit_optional_fields(env):
    session, claim = create_active_session(env)
    client = claim.create_client()
    has_title = "title" in client.request_json("GET", session.path)
    has_data = "data" in client.request_json("GET", f"{session.path}/events")
    with client.open_event_stream(session.path) as events:
        session.send()
        idle_event = next(event for event in events if event["type"] == "session.status_idle")
    return [has_title, has_data, "stop_details" in idle_event]


@pytest.fixture(scope="module")
def probe_futures(sim):
    """Runs every probe with every value concurrently, which also verifies that environments are isolated."""
    cases = [(name, value) for name, (_, expected_outcomes) in PROBES.items() for value in expected_outcomes]
    with ThreadPoolExecutor(16) as pool:
        yield {
            (name, value): pool.submit(PROBES[name][0], sim.create_environment(**{name: value}))
            for name, value in cases
        }


@pytest.mark.parametrize("name", PROBES)
def test_switch_has_the_expected_outcome_for_each_value(probe_futures, name):
    expected_outcomes = PROBES[name][1]
    assert {value: probe_futures[name, value].result() for value in expected_outcomes} == expected_outcomes


def test_every_switch_has_a_probe_and_a_documented_default(env):
    section = (ROOT / "docs/simulator.md").read_text().split("## Switches")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| (\S+) \|", section, re.MULTILINE)
    assert {name: json.loads(default.replace("`", '"')) for name, default in rows} == env.set()
    assert PROBES.keys() == env.set().keys()


@pytest.mark.parametrize(
    "invalid_switches",
    [{"no_such_switch": 1}, {"lease_ttl_seconds": 0}, {"ping_seconds": 0}, {"duplicate_result_status": 500}],
)
def test_invalid_update_changes_no_switch(env, invalid_switches):
    switches_before = env.set()
    response = env.api.request(
        "POST", f"/_sim/environments/{env.id}/switches", {"issue_secret": False, **invalid_switches}
    )
    assert response.status == 400
    assert env.set() == switches_before
