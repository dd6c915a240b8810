"""The effect of each fault, and the filters that select the requests it applies to."""

import http.client
import time

import pytest

from harness import faults, wait_until
from harness.client import HttpError
from harness.script import say


@pytest.fixture
def session(env):
    return env.session()


def request_statuses(env, session, count=1):
    return [env.create_client().request("GET", session.path).status for _ in range(count)]


def test_status_fault_sets_retry_after_and_extra_headers(env, session):
    env.fault(faults.status(429, retry_after=1.5, headers={"x-should-retry": "true"}))
    response = env.create_client().request("GET", session.path)
    assert (response.status, response.headers["retry-after"], response.headers["x-should-retry"]) == (
        429,
        "1.5",
        "true",
    )
    assert response.json()["error"]["type"] == "rate_limit_error"
    assert response.json()["request_id"] == response.headers["request-id"]


def test_status_fault_can_return_a_success_that_is_not_json(env, session):
    env.fault(faults.status(200, body="<html>"))
    response = env.create_client().request("GET", session.path)
    assert (response.status, response.body) == (200, b"<html>")


def test_only_the_api_404_names_the_session(env, session):
    with env.fault(faults.PROXY_404):
        proxy_response = env.create_client().request("GET", session.path)
    session.delete()
    api_response = env.create_client().request("GET", session.path)
    assert (proxy_response.status, api_response.status) == (404, 404)
    assert session.id.encode() not in proxy_response.body
    assert api_response.json()["error"] == {"type": "not_found_error", "message": f"Session not found: {session.id}"}


def test_redirect_fault_sets_the_location(sim, env, session):
    env.fault(faults.redirect(f"{sim.url}/elsewhere"))
    response = env.create_client().request("GET", session.path)
    assert (response.status, response.headers["location"]) == (307, f"{sim.url}/elsewhere")


def test_latencies_accumulate_and_combine_with_another_effect(env, session):
    env.fault(faults.status(500))
    env.fault(faults.latency(0.1))
    env.fault(faults.latency(0.2))
    assert request_statuses(env, session) == [500]
    [entry] = env.requests("session")
    assert entry.finished_at - entry.at >= 0.3


def test_delayed_request_takes_effect_after_its_client_disconnects(env, session):
    claim = env.claim()
    env.fault(faults.latency(2), "stop")
    with pytest.raises(TimeoutError):
        env.create_client().request("POST", f"{claim.path}/stop", {"force": True}, timeout=0.3)
    assert session.wait_stopped().stopped_by == "environment_key"


@pytest.mark.parametrize(
    ("effect", "expected_state", "expected_status"),
    [(faults.DROP, "queued", None), (faults.OUTAGE, "queued", None), (faults.LOSE_RESPONSE, "starting", 200)],
)
def test_connection_fault_closes_the_connection_without_a_response(
    env, session, effect, expected_state, expected_status
):
    claim = env.poll_work()
    env.fault(effect)
    with pytest.raises(http.client.RemoteDisconnected):
        env.create_client().request("POST", f"{claim.path}/ack")
    assert session.get_work_item().state == expected_state
    assert [(entry.fault, entry.status) for entry in env.requests("ack")] == [(effect, expected_status)]


def read_until_disconnect(events):
    event_types = []
    with pytest.raises(http.client.IncompleteRead):
        for event in events:
            event_types.append(event["type"])
    return [event_type for event_type in event_types if event_type != "ping"]


def test_cut_streams_disconnects_open_streams_and_allows_new_ones(env, session):
    with env.create_client().open_event_stream(session.path) as events:
        assert session.cut_streams() == 1
        assert read_until_disconnect(events) == []
    with env.create_client().open_event_stream(session.path) as events:
        session.send()
        assert "user.message" in (event["type"] for event in events)


def test_stream_is_disconnected_after_the_event_count_and_an_error_frame(env, session):
    session.fault(faults.cut_stream(2, error_frame=True))
    with env.create_client().open_event_stream(session.path) as events:
        session.send(say("undelivered"))
        assert read_until_disconnect(events) == ["user.message", "session.status_running", "error"]


def test_outage_disconnects_streams_and_exempts_the_api_key(env, session):
    with env.create_client().open_event_stream(session.path) as events:
        env.fault(faults.OUTAGE)
        assert read_until_disconnect(events) == []
    assert session.run_turn(say("still here")) == []


def test_silenced_stream_stays_open_without_pings_or_events(env, session):
    env.set(ping_seconds=0.05)
    session.fault(faults.SILENCE_STREAM)
    with env.create_client().open_event_stream(session.path, timeout=2) as events:
        session.send()
        with pytest.raises(TimeoutError):
            next(events)


def test_open_stream_can_be_silenced(env, session):
    env.set(ping_seconds=None)
    with env.create_client().open_event_stream(session.path, timeout=2) as events:
        assert session.silence_streams() == 1
        session.send()
        with pytest.raises(TimeoutError):
            next(events)


def test_skip_and_count_select_consecutive_requests(env, session):
    fault = env.fault(faults.status(503), skip=1, count=2)
    assert request_statuses(env, session, 4) == [200, 503, 503, 200]
    assert fault.hits == 2


def test_fault_expires_after_its_duration(env, session):
    env.fault(faults.status(503), seconds=600)
    other_env = env.simulator.create_environment()
    started_at, other_session = time.monotonic(), other_env.session()
    other_env.fault(faults.status(503), seconds=0.3)
    wait_until(lambda: request_statuses(other_env, other_session) == [200], "the fault to expire")
    assert time.monotonic() - started_at >= 0.3
    assert request_statuses(env, session) == [503]


def test_seed_determines_which_requests_fail(env, session):
    def sample_statuses(seed):
        with env.fault(faults.status(503), probability=0.5, seed=seed):
            return request_statuses(env, session, 40)

    first_sample = sample_statuses(1)
    assert 8 < first_sample.count(503) < 32
    assert sample_statuses(1) == first_sample != sample_statuses(2)


def test_faults_filter_by_route_method_session_and_credential(sim, env, session):
    store = sim.store()
    other_session, _, claim = env.session(memory=[store.mount()]), env.claim(), env.claim()
    probes = {
        "read": lambda: env.create_client().request("GET", session.path),
        "history": lambda: env.create_client().request("GET", f"{session.path}/events"),
        "other's heartbeat": claim.send_heartbeat,
        "other's memory": lambda: claim.create_client().request("GET", f"/v1/memory_stores/{store.id}/memories"),
        "application": lambda: sim.api.request("GET", session.path),
    }

    def list_failed_probes(scope, *routes, **filters):
        with scope.fault(faults.status(500), *routes, **filters):
            return [name for name, probe in probes.items() if probe().status == 500]

    assert list_failed_probes(env) == ["read", "history", "other's heartbeat", "other's memory"]
    assert list_failed_probes(sim.create_environment()) == []
    assert list_failed_probes(env, "history", "heartbeat") == ["history", "other's heartbeat"]
    assert list_failed_probes(env, method="POST") == ["other's heartbeat"]
    assert list_failed_probes(other_session) == ["other's heartbeat", "other's memory"]
    assert list_failed_probes(env, credential="sessions_token") == ["other's memory"]
    assert list_failed_probes(env, credential="api_key") == ["application"]


def test_invalid_fault_is_rejected(env):
    for effect, routes in [(faults.DROP, ["heartbeats"]), ("explode", []), (faults.status(42), [])]:
        with pytest.raises(HttpError):
            env.fault(effect, *routes)
