"""A spec with which no runner could start is refused or is not Ready, and optional fields are inherited."""

import pytest

from harness.cluster import ENVIRONMENT_KIND
from harness.script import bash

NOT_A_DURATION = "must be a duration such as"
BAD_TOOL_TIMEOUT = "timeout must be above 0 and at most 5m"
TOOL = {"name": "a", "command": ["true"]}
HTTP_SERVER = {"name": "a", "url": "http://127.0.0.1:8000/mcp"}


def declare_tool(**fields):
    return {"customTools": {"tools": [{**TOOL, **fields}]}}


def declare_server(**fields):
    return {"customTools": {"mcpServers": [{**HTTP_SERVER, **fields}]}}


def declare_sidecar(**fields):
    return {"podTemplate": {"sidecars": [{"name": "a", "image": "a", **fields}]}}


# Each spec, with a fragment of the API server's expected response.
EXPECTED_RESPONSES = [
    ({"workspace": {"retention": "7d", "idleRetention": "1d12h"}}, "accepted"),
    ({"startDeadline": "0.001d", "maxRunDuration": "0d5s", "memory": {"syncInterval": "1d"}}, "accepted"),
    ({"hooks": {"setup": {"command": ["true"], "timeout": "1d"}}}, "accepted"),
    ({"warmPool": {"maxSize": 2}, "workspace": {"storageClassName": "fast"}}, "accepted"),
    (declare_tool(timeout="4m60s"), "accepted"),
    (declare_server(url="http://127.0.0.1:8000/@scope/mcp", tools=["b"]), "accepted"),
    (declare_sidecar(startupProbe={"tcpSocket": {"port": "http"}}), "accepted"),
    (declare_sidecar(startupProbe={"tcpSocket": {"port": 8080}}), "accepted"),
    ({"workspace": {"retention": "7days"}}, NOT_A_DURATION),
    ({"startDeadline": "60"}, NOT_A_DURATION),
    ({"maxIdle": "9999999h"}, NOT_A_DURATION),
    (declare_tool(timeout="soon"), NOT_A_DURATION),
    ({"startDeadline": "0d"}, "startDeadline must be at least 5s"),
    ({"memory": {"syncInterval": "4s"}}, "syncInterval must be at least 5s"),
    ({"hooks": {"setup": {"command": ["true"], "timeout": "0s"}}}, "timeout must be at least 1s"),
    ({"hooks": {"setup": {"command": [""]}}}, "command must name a program"),
    (declare_tool(timeout="10m"), BAD_TOOL_TIMEOUT),
    (declare_tool(timeout="0s"), BAD_TOOL_TIMEOUT),
    (declare_server(timeout="0.01d"), BAD_TOOL_TIMEOUT),
    (declare_tool(command=[""]), "command must name a program"),
    (declare_server(tools=[]), "tools is empty"),
    (declare_server(tools=["b", "b"]), "duplicate entries"),
    (declare_server(url="http://user:pw@127.0.0.1/mcp"), "must not contain a user name or password"),
    ({"podTemplate": {"volumes": [{"name": "a", "configMap": {"defaultMode": 4294967295}}]}}, "defaultMode"),
    (declare_sidecar(startupProbe={"tcpSocket": {"port": 4294967295}}), "tcpSocket.port"),
]


def test_api_server_gives_the_expected_response_and_no_regular_expression(namespace):
    env = namespace.create_unapplied_environment()

    results = [
        (spec, fragment, namespace.dry_run_apply(env.build_manifest(**spec))) for spec, fragment in EXPECTED_RESPONSES
    ]

    assert [(spec, message) for spec, fragment, message in results if fragment not in message] == []
    assert [message for _, _, message in results if "[0-9]" in message or "evaluating rule" in message] == []


def test_api_server_stores_only_two_defaults(namespace):
    manifest = namespace.create_unapplied_environment().build_manifest()
    required_fields = {"environmentId": "env_1", "environmentKeySecretRef": {"name": "key"}}

    stored = namespace.apply({**manifest, "spec": required_fields}, dry_run=True)

    defaults = {"maxSessions": 20, "network": {"enforcement": "Required"}, "workspace": {}}
    assert stored["spec"] == required_fields | defaults


@pytest.mark.parametrize(
    ("custom_tools", "expected_fragment"),
    [
        ({"tools": [TOOL], "mcpServers": [{**HTTP_SERVER, "tools": ["a"]}]}, "is declared twice"),
        ({"tools": [{**TOOL, "command": ["echo", "x" * 151_000]}]}, "Linux allows at most"),
    ],
    ids=["duplicate-name", "oversized"],
)
def test_invalid_custom_tools_claim_nothing_until_corrected(create_environment, custom_tools, expected_fragment):
    env = create_environment(customTools=custom_tools)
    turn = (session := env.session()).send(bash("echo served"))

    message = env.wait_condition("Ready", False, "InvalidSpec")["message"]

    assert "spec.customTools" in message
    assert expected_fragment in message
    assert session.get_work_item().runs[0].acked_at is None
    env.patch(customTools=None)
    assert turn.wait(timeout=120)[0].text == "served"


@pytest.mark.exclusive
def test_default_is_inherited_once_the_stored_value_is_removed(operator, namespace):
    operator.install(environmentDefaults={"maxIdle": "1s", "suspend": True, "network": {"egress": "Restricted"}})
    env = namespace.create_environment(suspend=False)
    session = env.session()

    assert session.run_turn(bash("echo served"), timeout=120)[0].text == "served"

    env.wait_phase(session, "Sleeping")
    [policy] = env.list_objects("NetworkPolicy")
    assert "0.0.0.0/0" not in str(policy["spec"])
    namespace.patch(ENVIRONMENT_KIND, env.name, {"spec": {"suspend": None}})
    env.wait_condition("Claiming", False, "Suspended")
