"""The runner accepts the responses, variables and flags that Anthropic's SDKs and `ant` accept."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from harness import faults, find_binary
from harness.script import bash, read, threads, write


def test_a_session_is_served_without_any_optional_field(sim, env, workers, tmp_path):
    env.set(omit_optional_fields=True)
    store, skill = sim.store(), sim.skill("greet", {"SKILL.md": "# Greet"})
    session = env.session(memory=[store.at(tmp_path / "notes")], skills=[skill])
    worker = workers.poll(env)
    session.wait_stream()

    calls = session.run_turn(
        read("skills/greet/SKILL.md"), write(tmp_path / "notes/a.md", "one"), threads(helper=[bash("echo hi")])
    )

    assert [call.is_error for call in calls] == [False, False, False]
    assert store.memories() == {"/a.md": "one"}
    assert len(session.requests("stream")) == 1
    assert worker.terminate() == 0


def test_an_unsupported_resource_gets_one_note_and_a_problem(env, pod):
    session = env.session(extra_resources=[{"type": "github_repository", "mount_path": "/workspace/repo"}])
    pod.start()
    first, second = session.run_turn(bash("echo 1"), bash("echo 2"))
    session.terminate()
    pod.wait_report()
    message = pod.problems["ResourceUnsupported"]
    assert message.endswith('"github_repository" at "/workspace/repo"')
    assert (first.text, second.text) == (f"1\n\n[{message}]", "2")


def test_the_request_id_of_an_error_is_logged(env, workers):
    session = env.session()
    session.fault(faults.status(503, headers={"request-id": "req_support"}), "session", count=1)
    workers.run(env.claim()).wait_output("(request-id: req_support)")


@pytest.fixture
def rejecting_api():
    """Yields the URL of a server that answers 401, and the list of the request headers that it receives."""
    received_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            received_headers.append(self.headers)
            self.send_error(401)

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", received_headers
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("command_line", "expected_workspace_id"),
    [
        ("--base-url URL beta:worker poll", "wrkspc_variable"),
        ("--debug --format json --workspace-id wrkspc_flag beta:worker --base-url=URL poll", "wrkspc_flag"),
        ("beta:worker run --session-id s --work-id w --base-url URL --workspace-id wrkspc_flag", "wrkspc_flag"),
    ],
)
def test_global_flags_and_header_variables_apply(sim, workers, rejecting_api, command_line, expected_workspace_id):
    url, received_headers = rejecting_api
    variables = {
        "ANTHROPIC_ENVIRONMENT_ID": "env_1",
        "ANTHROPIC_ENVIRONMENT_KEY": "dummy-key",
        "ANTHROPIC_WORKSPACE_ID": "wrkspc_variable",
        "ANTHROPIC_CUSTOM_HEADERS": "X-Team: search\nAuthorization: Bearer other",
    }
    command = [find_binary("sandbox-runner"), *command_line.replace("URL", url).split()]

    assert workers.start(command, sim.url, env=variables).wait() == 1

    names = ("x-team", "anthropic-workspace-id", "authorization")
    received_values = {tuple(headers[name] for name in names) for headers in received_headers}
    assert received_values == {("search", expected_workspace_id, "Bearer dummy-key")}
