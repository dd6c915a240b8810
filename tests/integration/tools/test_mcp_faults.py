"""An MCP server that fails affects only its own tools, and each failure has a plain cause."""

import json
import sys
import threading
from pathlib import Path

import pytest

from harness import wait_until
from harness.script import bash, build_file_wait_command, custom_call
from integration.runner.pod import Pod
from integration.tools.fake_mcp_server import HttpServer

STDIO_SERVER = [sys.executable, str(Path(__file__).with_name("fake_mcp_server.py"))]


@pytest.fixture
def http_server():
    with HttpServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def pod(env, workers):
    return Pod(env, workers)


@pytest.fixture
def start_session(env, pod, tmp_path):
    def start(**servers):
        declarations = tmp_path / "tools.json"
        declarations.write_text(json.dumps({"mcpServers": [{"name": name, **spec} for name, spec in servers.items()]}))
        session = env.session(custom_tools=["greet", "oversized", "approve"])
        pod.start("--tools-file", declarations)
        return session

    return start


def read_problems(session, pod):
    session.terminate()
    assert pod.wait_report()[0] == "SessionOver"
    return pod.problems


def test_a_server_that_answers_401_fails_alone_and_is_reported(start_session, http_server, pod):
    http_server.error_status = 401
    session = start_session(tickets={"url": f"{http_server.url}?token=hunter2"})
    cause = 'MCP server "tickets" is not available: it answered HTTP 401 Unauthorized'

    greeting, shell = session.run_turn(custom_call("greet"), bash("echo hi"), timeout=30)

    assert greeting.is_error and greeting.text == f"tool 'greet' did not run: {cause}\n\n[{cause}]"
    assert (shell.text, shell.is_error) == ("hi", False)
    assert http_server.request_count <= 2
    assert read_problems(session, pod) == {"McpServerUnavailable": cause}


def test_a_failed_server_is_used_once_it_recovers(start_session, http_server, pod):
    http_server.error_status = 403
    session = start_session(tickets={"url": http_server.url})
    assert "HTTP 403" in session.run_turn(bash("echo hi"))[0].text
    http_server.error_status = None
    assert session.run_turn(custom_call("greet"))[0].text == "hello"
    assert read_problems(session, pod) == {}


def test_the_application_can_answer_its_tool_while_a_server_is_failing(start_session):
    session = start_session(broken={"command": ["false"]})
    session.run_turn(bash("true"))
    turn = session.send(custom_call("approve"), bash("echo next"))
    session.answer_call(turn.wait_call(), "approved")
    assert [(call.text, call.results_received) for call in turn.wait()] == [("approved", 1), ("next", 1)]


def test_a_slow_server_delays_no_other_tool_and_takes_no_call_of_the_application(start_session, pod, tmp_path):
    command = ["sh", "-c", f'{build_file_wait_command("go")}; exec "$@"', "sh", *STDIO_SERVER, "legacy"]
    session = start_session(slow={"command": command})
    turn = session.send(bash("true"), custom_call("approve"), custom_call("greet"))
    call_id, journal = turn.wait_call(1).id, tmp_path / "state/calls" / session.id
    wait_until(lambda: call_id in journal.read_text(), "the call to wait for the tool list")
    (pod.workers.workdir / "go").touch()
    pod.runner.wait_output('delivery="closed"')
    session.answer_call(turn.wait_call(1), "approved")
    assert [(call.text, call.results_received) for call in turn.wait()[1:]] == [("approved", 1), ("hello", 1)]


def test_an_ambiguous_tool_name_fails_alone(start_session, http_server, pod):
    session = start_session(first={"url": http_server.url}, second={"url": http_server.url, "tools": ["greet"]})
    greeting, shell = session.run_turn(custom_call("greet"), bash("echo hi"))
    assert greeting.is_error and 'offered by MCP server "first" and by MCP server "second"' in greeting.text
    assert shell.text == "hi"
    assert "offered by" in read_problems(session, pod)["McpServerUnavailable"]


def test_a_redirect_is_followed_only_within_the_origin(start_session, http_server):
    url = http_server.url.removesuffix("/")
    session = start_session(tickets={"url": url, "tools": ["greet"]})
    http_server.redirect_location = http_server.url.replace("127.0.0.1", "localhost")
    assert "HTTP 307 Temporary Redirect; only a 307 or 308" in session.run_turn(custom_call("greet"))[0].text
    assert http_server.request_count == 1
    http_server.redirect_location = "/mcp/"
    assert session.run_turn(custom_call("greet"))[0].text == "hello"


@pytest.fixture(params=["stdio", "json", "event_stream"])
def declare_server(request, http_server):
    def declare(mode):
        http_server.mode, http_server.uses_event_stream = mode, request.param == "event_stream"
        return {"command": [*STDIO_SERVER, mode]} if request.param == "stdio" else {"url": http_server.url}

    return declare


def test_a_server_without_initialize_is_served(start_session, declare_server):
    assert start_session(modern=declare_server("modern")).run_turn(custom_call("greet"))[0].text == "hello"


def test_a_rejected_handshake_gives_the_error_of_the_server(start_session, declare_server):
    [greeting] = start_session(old={**declare_server("rejecting"), "tools": ["greet"]}).run_turn(custom_call("greet"))
    assert greeting.is_error
    assert greeting.text.startswith('MCP server "old" is not available: it rejected the handshake: the licence has')


def test_an_oversized_result_fails_only_its_call(start_session, declare_server):
    session = start_session(large=declare_server("legacy"))
    oversized, greeting = session.run_turn(custom_call("oversized"), custom_call("greet"))
    assert oversized.is_error and oversized.text.endswith("its response exceeds the limit of 32 MiB")
    assert greeting.text == "hello"
