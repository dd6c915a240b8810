"""A real Prometheus scrapes the operator and evaluates the queries of the dashboard and the alerts."""

import json
import re
import socket
import subprocess
from contextlib import suppress

import pytest

from harness import ROOT, faults
from harness.client import Client, HttpError
from harness.cluster_api import get_field, wait_until
from harness.cluster_install import CHART
from harness.script import bash
from harness.turns import BlockedSession

MONITORING_DIRECTORY = CHART / "monitoring"


@pytest.fixture
def query_prometheus(operator, tmp_path):
    """Starts Prometheus and yields a query function. It scrapes through the API server, so any backend works."""
    proxy = operator.kube.proxy.connect()
    targets = [
        {
            "targets": [f"{proxy.host}:{proxy.port}"],
            "labels": {
                "pod": pod,
                "__metrics_path__": operator.kube.build_path("Pod", f"{pod}:8080/proxy/metrics")[:-1],
            },
        }
        for pod in operator.list_pod_names()
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "5s"},
        "rule_files": [str(MONITORING_DIRECTORY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "sandbox-operator", "honor_labels": True, "static_configs": targets}],
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = ["prometheus", "--config.file=config.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    client = Client(f"http://{address}")

    def query_api(path, **query):
        with suppress(ConnectionError):
            try:
                return client.request_json("GET", f"/api/v1/{path}", query=query)["data"]
            except HttpError as error:
                assert error.response.status == 503, error  # Prometheus is still starting.
        return None

    with subprocess.Popen([*command, "--log.level=warn"], cwd=tmp_path) as process:
        try:
            yield query_api
        finally:
            process.kill()


def test_dashboard_and_alert_queries_match_exported_series(query_prometheus, operator, namespace, create_environment):
    def query_values(query):
        query = query.replace("$namespace", namespace.name).replace("$__rate_interval", "10m")
        series = get_field(query_prometheus("query", query=query), "result") or []
        return [float(sample["value"][1]) for sample in series if sample["value"][1] != "NaN"]

    wait_until(lambda: query_values("up") == [1, 1], "both replicas to be scraped")
    create_environment(maxIdle="1s", hooks={"afterRun": {"command": ["false"]}}).session().run_turn(
        bash("true"), timeout=120
    )
    namespace.wait_event("AfterRunHookFailed")
    namespace.run_kubectl("delete", "selfhostedenvironments,sandboxsessions", "--all")
    # Only an environment with a profile exports `profile_ready`.
    env = create_environment(maxSessions=1, profiles=[{"name": "unused"}])
    env.wait_ready()
    env.fault(faults.status(500), "poll", count=1)
    session = env.session()
    session.run_turn(bash("true"), timeout=120)
    # Produces a failed run and an unplanned Pod exit.
    turn = session.send(bash("sleep 1000"), bash("sleep 1000"))
    namespace.evict_pod(env.wait_pod(session)["metadata"]["name"])
    wait_until(lambda: get_field(env.find_sandbox_session(session), "status.lastExit"), "status.lastExit to be set")
    namespace.run_kubectl("annotate", "sandboxsessions", "--all", "sandbox-operator.dev/stop=1")
    turn.wait(120)
    # While the only slot is in use, no poll is in flight that could claim the next session.
    env.wait_pod(BlockedSession(env).session)
    env.session()

    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    queries = {panel["title"]: target["expr"] for panel in panels for target in panel["targets"]}
    wait_until(lambda: query_values(queries["Queue depth"]) == [1], "a queue depth of 1")
    wait_until(lambda: query_values(queries["Oldest queued item"])[0] > 0, "the age of the queued item")
    assert query_values(queries["Leaders"]) == [1]
    assert query_values(queries["Environments not ready"]) == [0]
    # The shared release has webhooks disabled, so this checks only that the query parses.
    assert query_values(queries.pop("Webhooks")) == []
    for title, query in queries.items():
        # A histogram has no rate after one sample, so this checks only that the series exists.
        if "histogram_quantile" in query:
            assert query_prometheus("query", query=query.replace("$__rate_interval", "10m"))["result"], title
        else:
            wait_until(lambda query=query: query_values(query), f"data for {title}", 60)

    wait_until(
        lambda: {rule["health"] for rule in query_prometheus("rules")["groups"][0]["rules"]} == {"ok"},
        "all alert rules to be evaluated",
    )
    exposed = set(re.findall(r"# TYPE sandbox_operator_(\w+)", operator.get_metrics())) | {"webhooks"}

    def find_metric_names(path):
        return set(re.findall(r"\bsandbox_operator_(\w+?)(?:_total|_bucket)?\b", path.read_text()))

    assert find_metric_names(MONITORING_DIRECTORY / "alerts.yaml") <= exposed
    assert (
        find_metric_names(MONITORING_DIRECTORY / "dashboard.json")
        == find_metric_names(ROOT / "docs" / "observability.md")
        == exposed
    )
    assert session.id not in operator.get_metrics()


def test_every_replica_is_healthy_and_state_changes_emit_events(operator, namespace, create_environment):
    for pod in operator.list_pod_names():
        assert [operator.kube.http_get(pod, 8080, path) for path in ("/healthz", "/readyz")] == ["ok", "ok"]

    env = create_environment()
    env.wait_ready()
    env.revoke_key()

    def list_event_reasons():
        return {(event["type"], event["reason"]) for event in namespace.list("Event")}

    wait_until(
        lambda: list_event_reasons() == {("Normal", "Serving"), ("Warning", "KeyRefused")}, "an Event for each state"
    )
