"""The official SDK verifies the webhooks that the simulator signs."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import pytest
from standardwebhooks import WebhookVerificationError

from harness import wait_until, webhooks
from harness.client import API_KEY, HttpError
from harness.script import say


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        self.server.deliveries.append((body, dict(self.headers)))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.deliveries, server.status, server.url = [], 204, f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_session_lifecycle_events_are_delivered_and_signed_with_each_key(sim, env, receiver):
    unwrap = anthropic.Anthropic(base_url=sim.url, api_key=API_KEY).beta.webhooks.unwrap
    keys = [webhooks.new_key(), webhooks.new_key()]
    webhooks.register(env, receiver.url, *keys)

    session = env.session()
    session.run_turn(say("hello"))
    session.archive()
    session.delete()
    wait_until(lambda: len(receiver.deliveries) == 4, "four deliveries")

    for key in keys:
        events = [unwrap(body, headers=headers, key=key) for body, headers in receiver.deliveries]
        assert [event.data.type for event in sorted(events, key=lambda event: event.created_at)] == [
            "session.status_run_started",
            "session.status_idled",
            "session.status_terminated",
            "session.deleted",
        ]
        assert {event.data.session_id for event in events} == {session.id}
    for event, (body, headers) in zip(events, receiver.deliveries, strict=True):
        assert type(event).model_validate_json(body).id == headers["webhook-id"]
        with pytest.raises(WebhookVerificationError):
            unwrap(body, headers=headers, key=webhooks.new_key())


def test_rejected_delivery_is_attempted_three_times_with_one_id(env, receiver):
    receiver.status = 503
    webhooks.register(env, receiver.url, webhooks.new_key(), retry_seconds=0)

    env.session().delete()

    wait_until(lambda: len(webhooks.attempts(env)) == 3, "three attempts")
    assert [attempt["status"] for attempt in webhooks.attempts(env)] == [503] * 3
    assert len({headers["webhook-id"] for _, headers in receiver.deliveries}) == 1


@pytest.mark.parametrize("keys", [[], ["no-prefix"], ["whsec_?"]])
def test_invalid_signing_key_is_rejected(env, receiver, keys):
    with pytest.raises(HttpError, match="whsec_"):
        webhooks.register(env, receiver.url, *keys)
