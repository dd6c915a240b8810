"""Webhooks trigger polls in an operator with a very low poll rate.

Tracing is tested here too, to avoid a second reinstall of the chart.
"""

import json
import re
import secrets
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from harness import webhooks
from harness.cluster_api import ApiError, get_field, wait_until
from harness.cluster_install import OPERATOR, RESTRICTED_CONTAINER, SANDBOX_IMAGE
from harness.script import bash

SECRET_NAME = "webhook-key"
COLLECTOR_PROGRAM = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.path, self.headers["content-type"], self.rfile.read(int(self.headers["content-length"])), flush=True)
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("", 4318), Handler).serve_forever()
"""


def start_collector(namespace):
    container = {"name": "collector", "image": SANDBOX_IMAGE, "command": ["python3", "-c", COLLECTOR_PROGRAM]}
    spec = {"containers": [{**container, "securityContext": RESTRICTED_CONTAINER}], "terminationGracePeriodSeconds": 0}
    namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "collector"}, "spec": spec})
    pod = namespace.wait_object("Pod", "collector", lambda pod: get_field(pod, "status.podIP"))
    return f"http://{pod['status']['podIP']}:4318"


def store_keys(operator, text):
    entries = {"ANTHROPIC_WEBHOOK_SIGNING_KEY": text}
    operator.kube.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SECRET_NAME}, "stringData": entries}
    )
    for pod in operator.list_pod_names():  # A Pod update makes the kubelet refresh the file immediately.
        operator.kube.patch("Pod", pod, {"metadata": {"annotations": {"test/touched": secrets.token_hex()}}})


def send_webhook(operator, pod, key, *, id=None, age_seconds=0, **data):
    """Sends `pod` a delivery that the reference library signed, and returns the outcome in its response."""
    body = {"type": "event", "data": {"type": "session.deleted", "id": "sesn_unknown", **data}}
    id, sent_at = id or secrets.token_hex(), datetime.now(UTC) - timedelta(seconds=age_seconds)
    signature = Webhook(key).sign(id, sent_at, json.dumps(body))
    headers = {"webhook-id": id, "webhook-timestamp": str(int(sent_at.timestamp())), "webhook-signature": signature}
    try:
        return operator.kube.proxy.request(
            "POST", operator.kube.build_path("Pod", f"{pod}:8082/proxy/webhook"), body, headers
        )
    except ApiError as error:
        return f"{error.status} {error}"


@pytest.mark.exclusive
def test_webhooks_reach_the_leader_through_any_replica_and_runs_are_traced(operator, namespace, create_environment):
    old_key, new_key = webhooks.new_key(), webhooks.new_key()
    operator.kube.delete("Secret", SECRET_NAME)
    tracing = {"endpoint": start_collector(namespace)}
    operator.install(webhook={"secretName": SECRET_NAME}, pollsPerMinute=1, tracing=tracing)
    leader = operator.wait_leader()
    [standby] = set(operator.list_pod_names()) - {leader}

    assert send_webhook(operator, leader, old_key) == "503 no_key"
    assert operator.kube.get_logs(leader).count("cannot use the webhook signing key") == 1
    store_keys(operator, f"{old_key}\n")
    wait_until(lambda: send_webhook(operator, standby, old_key) == "relayed", "both replicas to have the key")
    assert [send_webhook(operator, leader, old_key, id="twice") for _ in range(2)] == ["accepted", "duplicate"]
    for pod in (leader, standby):
        assert send_webhook(operator, pod, new_key) == "401 bad_signature"
        assert (
            send_webhook(operator, pod, old_key, age_seconds=400)
            == send_webhook(operator, pod, old_key, age_seconds=-400)
            == "401 stale"
        )
        assert send_webhook(operator, pod, old_key, padding="x" * 70_000) == "413 too_large"
        assert send_webhook(operator, pod, old_key, id=None, type=7) == "400 malformed"
        assert send_webhook(operator, pod, old_key, type="vault.created") == "ignored"

    store_keys(operator, f"{new_key}\r\n{old_key}\r\n")
    wait_until(lambda: send_webhook(operator, standby, new_key) == "relayed", "both replicas to have the new key")
    assert send_webhook(operator, leader, old_key) == "accepted"

    env = create_environment(maxIdle="1s")
    env.wait_ready()
    address = operator.kube.get("Pod", standby)["status"]["podIP"]
    urls = [f"http://{address}:8082/webhook", f"http://{OPERATOR}-webhook.{OPERATOR}.svc/webhook"]
    sessions = []
    for url in urls * 2:
        webhooks.register(env, url, new_key, retry_seconds=1)
        sessions.append(env.session())
        turn = sessions[-1].send(bash("echo woken"))
        wait_until(lambda: env.find_sandbox_session(sessions[-1]), "the SandboxSession to be created")
    # The rate limit is one poll per minute, so without webhooks these four polls would span at least three minutes.
    poll_times = [session.get_work_item().runs[0].polled_at for session in sessions]
    assert poll_times[-1] - poll_times[0] < 120
    assert turn.wait(120)[0].text == "woken"

    for session in sessions:
        env.wait_sleeping(session)
    sessions[0].archive()
    sessions[1].delete()
    # Without webhooks, these two session reads would also wait for the rate limiter.
    for session in sessions[:2]:
        env.wait_phase(session, "Ended", timeout=50)
    assert get_field(env.find_sandbox_session(sessions[2]), "status.phase") == "Sleeping"
    assert re.search(r'sandbox_operator_webhooks_total\{outcome="duplicate"\} 1\n', operator.get_metrics())

    name = env.find_sandbox_session(sessions[0])["metadata"]["name"]
    traces = wait_until(lambda: name in (log := namespace.get_logs("collector")) and log, "the session's span")
    assert "/v1/traces application/x-protobuf" in traces
    assert "service.name" in traces
    assert "sk-ant-" not in traces
