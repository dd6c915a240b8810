"""Which credentials each route accepts, and which headers a request requires."""

import json

import pytest

from harness.client import AGENTS_BETA, API_KEY, MEMORY_BETA, Client
from harness.script import bash

RESULT = {"type": "user.tool_result", "tool_use_id": "CALL"}
MESSAGE = {"type": "user.message", "content": [{"type": "text", "text": "hello"}]}
CONFIRMATION = {"type": "user.tool_confirmation", "tool_use_id": "CALL", "result": "allow"}

# Request line, body, and accepted credentials: A is the API key, K the environment key and T the sessions token.
# The tests use "?" for an invalid credential.
ACCESS_TABLE = [
    ("GET {work}/poll", None, "K"),
    ("POST {item}/ack", None, "KT"),
    ("POST {item}/heartbeat", None, "KT"),
    ("POST {item}/stop", {}, "AKT"),
    ("GET {work}/stats", None, "AK"),
    ("GET {work}", None, "K"),
    ("GET {item}", None, "A"),
    ("POST {item}", {"metadata": {}}, "A"),
    ("GET {session}", None, "AKT"),
    ("GET {session}/events", None, "AKT"),
    ("GET {session}/events/stream", None, "AKT"),
    ("POST {session}/events", {"events": [RESULT]}, "AKT"),
    ("POST {session}/events", {"events": [MESSAGE]}, "A"),
    ("POST {session}/events", {"events": [CONFIRMATION]}, "A"),
    ("POST {session}/archive", None, "A"),
    ("DELETE {session}", None, "A"),
    ("GET {skill}", None, "AKT"),
    ("GET {skill}/content", None, "AKT"),
    ("GET {store}/memories", None, "AT"),
    ("POST {store}/memories", {"path": "/new", "content": ""}, "AT"),
    ("GET {memory}", None, "AT"),
    ("POST {memory}", {"content": "changed"}, "AT"),
    ("DELETE {memory}", None, "AT"),
    ("POST {store}/archive", None, "A"),
    ("POST /v1/memory_stores", {"name": "n"}, "A"),
    ("POST /v1/agents", {"name": "n", "model": "m"}, "A"),
    ("POST /v1/environments", {"name": "n", "config": {"type": "self_hosted"}}, "A"),
    ("POST /v1/sessions", {"agent": "AGENT", "environment_id": "ENVIRONMENT"}, "A"),
]


class SessionFixture:
    """A claimed session with an open call, a skill and a store."""

    def __init__(self, sim, env, *, read_only=False):
        env.set(second_ack_succeeds=True)
        skill, store = sim.skill("s", {"SKILL.md": ""}), sim.store({"/a": "a"})
        agent = sim.create_agent(skills=[skill])
        session = env.session(agent=agent, memory=[store.mount(read_only=read_only)])
        self.ids = {"CALL": session.send(bash("true")).wait_call().id, "AGENT": agent, "ENVIRONMENT": env.id}
        self.claim = env.claim()
        self.clients = {
            "A": sim.api,
            "K": env.create_client(),
            "T": self.claim.create_client(),
            "?": Client(sim.url, "wrong"),
        }
        memories_path = f"/v1/memory_stores/{store.id}/memories"
        self.paths = {
            "work": env.work_path,
            "item": self.claim.path,
            "session": session.path,
            "skill": f"/v1/skills/{skill.id}/versions/{skill.version_id}",
            "store": f"/v1/memory_stores/{store.id}",
            "memory": f"{memories_path}/{next(sim.api.iterate_pages(memories_path))['id']}",
        }

    def request_status(self, client, request, body=None, **options):
        text = json.dumps(body)
        for placeholder, resource_id in self.ids.items():
            text = text.replace(f'"{placeholder}"', f'"{resource_id}"')
        with client.open_response(*request.format(**self.paths).split(), json.loads(text), **options) as response:
            return 200 if response.status == 204 else response.status


@pytest.fixture
def fixture(sim, env):
    return SessionFixture(sim, env)


@pytest.mark.parametrize(("request_line", "body", "allowed_credentials"), ACCESS_TABLE)
def test_each_request_accepts_only_its_listed_credentials(sim, request_line, body, allowed_credentials):
    for credential in "AKT?":
        fixture = SessionFixture(sim, sim.create_environment())
        expected = 401 if credential == "?" else 200 if credential in allowed_credentials else 403
        assert fixture.request_status(fixture.clients[credential], request_line, body) == expected, credential


def test_token_is_scoped_to_its_session_work_item_and_stores(sim, env, fixture):
    other_fixture = SessionFixture(sim, env)
    for request, body, _ in ACCESS_TABLE:
        if "{skill}" not in request:
            assert fixture.request_status(other_fixture.clients["T"], request, body) == 403, request


def test_key_is_scoped_to_its_environment(sim, fixture):
    other_client = sim.create_environment().create_client()
    for request, body, _ in ACCESS_TABLE:
        if "{skill}" not in request:
            assert fixture.request_status(other_client, request, body) == 403, request


def test_read_only_store_rejects_writes_from_its_session(sim, env):
    fixture = SessionFixture(sim, env, read_only=True)
    for request, body, _ in ACCESS_TABLE:
        if "memories" in request or "{memory}" in request:
            assert fixture.request_status(fixture.clients["T"], request, body) == (200 if "GET" in request else 403), (
                request
            )


def test_revoking_a_key_keeps_the_other_keys_valid(sim, env):
    second_key_client = Client(sim.url, env.mint_key())
    env.revoke_key()
    assert env.create_client().request("GET", f"{env.work_path}/stats").status == 401
    assert second_key_client.request("GET", f"{env.work_path}/stats").status == 200


def test_revoking_the_tokens_of_a_run_keeps_its_work_item_active(env):
    session, claim = env.session(), env.claim()
    session.revoke_tokens()
    assert claim.create_client().request("GET", session.path).status == 401
    assert claim.send_heartbeat("NO_HEARTBEAT").json()["lease_extended"]


@pytest.mark.parametrize(
    ("request_line", "headers", "expected_status"),
    [
        ("GET {session}", {"anthropic-version": "2023-06-01"}, 200),
        ("GET {session}", {"anthropic-version": None}, 400),
        ("GET {session}", {"anthropic-version": "2020-01-01"}, 400),
        ("GET {session}", {"anthropic-beta": None}, 404),
        ("GET {session}", {"anthropic-beta": f"other, {AGENTS_BETA}"}, 200),
        ("GET {store}/memories", {"anthropic-beta": AGENTS_BETA}, 404),
        ("GET {store}/memories", {"anthropic-beta": f"{AGENTS_BETA},{MEMORY_BETA}"}, 400),
        ("GET {skill}", {"anthropic-beta": "skills-2025-10-02"}, 400),
        ("GET {session}", {"authorization": None}, 401),
        ("GET {session}", {"authorization": None, "x-api-key": API_KEY}, 200),
        ("GET {session}", {"x-api-key": API_KEY}, 401),
    ],
)
def test_version_beta_and_authorization_headers_are_validated(sim, fixture, request_line, headers, expected_status):
    assert fixture.request_status(sim.api, request_line, headers=headers) == expected_status


def test_request_log_shows_the_credential_type_and_never_its_value(sim, env, fixture):
    for credential in "AKT?":
        fixture.request_status(fixture.clients[credential], "GET {session}")

    entries = env.requests("session")
    assert [(entry.credential, entry.status) for entry in entries] == [
        ("api_key", 200),
        ("environment_key", 200),
        ("sessions_token", 200),
        ("unknown", 401),
    ]
    timestamps = [timestamp for entry in entries for timestamp in (entry.at, entry.finished_at)]
    assert timestamps == sorted(set(timestamps))
    assert env.requests(since=entries[-1].sequence) == entries[-1:]
    exposed_text = repr([env.requests(), sim.api.request_json("GET", f"/_sim/sessions/{fixture.claim.session_id}")])
    assert "sk-ant" not in exposed_text
    assert fixture.claim.secret not in exposed_text
