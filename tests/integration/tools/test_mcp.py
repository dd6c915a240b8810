"""Custom tools from a server built on the official MCP SDK, over the stdio and HTTP transports."""

import base64
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from harness import wait_until
from harness.media import build_png
from harness.script import bash, custom_call

SERVER_COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
TOOL_NAMES = ["add", "get_variable", "get_image", "get_long_text", "raise_error", "crash", "hang"]


class Sidecar:
    """The MCP server on HTTP, with its own credential. It keeps its port across restarts."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/mcp"
        self.start()

    def start(self):
        descriptor = self.listener.fileno()
        variables = {**os.environ, "SIDECAR_TOKEN": "dummy-token"}
        self.process = subprocess.Popen([*SERVER_COMMAND, str(descriptor)], pass_fds=[descriptor], env=variables)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def sidecar():
    sidecar = Sidecar()
    yield sidecar
    sidecar.stop()
    sidecar.listener.close()


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return {"command": SERVER_COMMAND} if request.param == "stdio" else {"url": request.getfixturevalue("sidecar").url}


@pytest.fixture
def start_session(env, workers, tmp_path):
    def start_with_server(**server_config):
        tools_file = tmp_path / "tools.json"
        tools_file.write_text(json.dumps({"mcpServers": [{"name": "test", **server_config}]}))
        session = env.session(custom_tools=TOOL_NAMES)
        workers.run(env.claim(), "--tools-file", tools_file)
        return session

    return start_with_server


def test_results_errors_and_cancellation(start_session, transport, tmp_path):
    session = start_session(**transport)
    (tmp_path / "a.png").write_bytes(build_png())
    sum_call, invalid_call, failed_call, image_call, long_call = session.run_turn(
        custom_call("add", a=2, b=3),
        custom_call("add", a="two"),
        custom_call("raise_error"),
        custom_call("get_image", path=str(tmp_path / "a.png")),
        custom_call("get_long_text"),
    )
    assert (sum_call.text, sum_call.is_error) == ("5", False)
    assert invalid_call.is_error and "validation error" in invalid_call.text
    assert failed_call.is_error and "deliberate failure" in failed_call.text
    [source] = [block["source"] for block in image_call.content]
    assert source["media_type"] == "image/png" and base64.b64decode(source["data"]) == build_png()
    assert len(long_call.text) < 100_000 and long_call.text.startswith("head\n") and long_call.text.endswith("\ntail")

    turn = session.send(custom_call("hang", marker_directory=str(tmp_path)))
    wait_until((tmp_path / "started").exists, "the call to reach the server")
    session.interrupt()
    turn.wait()
    wait_until((tmp_path / "cancelled").exists, "the server to cancel the call")
    assert session.run_turn(custom_call("add", a=1, b=1))[0].text == "2"


def test_oversized_image_is_scaled_and_a_broken_one_is_replaced(start_session, tmp_path):
    (tmp_path / "tall.png").write_bytes(build_png(10, 9000))
    (tmp_path / "broken.png").write_bytes(build_png(10, 9000)[:60])
    tall_call, broken_call = start_session(command=SERVER_COMMAND).run_turn(
        *(custom_call("get_image", path=str(tmp_path / name)) for name in ("tall.png", "broken.png"))
    )
    png_header = base64.b64decode(tall_call.content[0]["source"]["data"])[16:24]
    assert png_header == (2).to_bytes(4) + (2000).to_bytes(4) and "scaled from 10 x 9000" in tall_call.text
    assert [block["type"] for block in broken_call.content] == ["text"] and "it is damaged" in broken_call.text


def test_stdio_server_gets_no_credential_and_is_restarted_after_a_crash(start_session, tmp_path):
    log_path = tmp_path / "crashes"
    secret_call, crashed_call, next_call = start_session(command=SERVER_COMMAND).run_turn(
        custom_call("get_variable", key="ANTHROPIC_WORK_SECRET"),
        custom_call("crash", log_path=str(log_path)),
        custom_call("add", a=1, b=2),
    )
    assert secret_call.text == "unset"
    assert crashed_call.is_error and "exit code 3" in crashed_call.text and "fatal error" in crashed_call.text
    assert log_path.read_text() == "ran\n"
    assert next_call.text == "3"


def test_sidecar_credential_is_hidden_from_the_shell_and_the_sidecar_may_restart(start_session, sidecar, tmp_path):
    session, log_path = start_session(url=sidecar.url), tmp_path / "crashes"
    sidecar_call, shell_call = session.run_turn(
        custom_call("get_variable", key="SIDECAR_TOKEN"), bash("echo ${SIDECAR_TOKEN-unset}")
    )
    assert (sidecar_call.text, shell_call.text) == ("dummy-token", "unset")

    sidecar.stop()
    sidecar.start()
    assert session.run_turn(custom_call("add", a=1, b=2))[0].text == "3"

    turn = session.send(custom_call("crash", log_path=str(log_path)), custom_call("add", a=2, b=2))
    sidecar.process.wait(60)
    sidecar.start()
    crashed_call, next_call = turn.wait()
    assert crashed_call.is_error and "may have run" in crashed_call.text
    assert log_path.read_text() == "ran\n"
    assert next_call.text == "4"


def test_only_the_listed_tools_are_served(start_session):
    session = start_session(command=SERVER_COMMAND, tools=["add"])
    turn = session.send(custom_call("add", a=1, b=2), custom_call("raise_error"), custom_call("add", a=2, b=2))
    session.answer_call(turn.wait_call(1), "the application's")
    assert [call.text for call in turn.wait()] == ["3", "the application's", "4"]
    assert [call.results_received for call in session.get_snapshot().calls] == [1, 1, 1]
