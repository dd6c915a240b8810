"""`run --supervised` with all of its settings in SANDBOX_RUNNER_CONFIG, as the Pod runs it."""

import json

import pytest

from harness import find_binary
from harness.script import bash, custom_call


@pytest.fixture
def paths(tmp_path):
    names = ["stateDir", "readOnlyStoreDir", "assignmentFile", "reportFile", "livenessFile", "publishBinary"]
    # The socket's name is short because a Unix socket path is limited to about 100 bytes.
    return {name: tmp_path / name for name in names} | {"sandboxSocket": tmp_path / "sock", "workdir": tmp_path / "ws"}


def start_runner(env, workers, config):
    command = [find_binary("sandbox-runner"), "run", "--supervised", "--log-format=json"]
    return workers.start(command, env.api.url, env={"SANDBOX_RUNNER_CONFIG": json.dumps(config, default=str)})


def test_runner_serves_calls_with_only_the_config_variable(env, workers, paths):
    custom_tools = {"tools": [{"name": "greet", "command": ["echo", "hello"]}]}
    runner = start_runner(env, workers, {"paths": paths, "maxIdle": "50ms", "customTools": custom_tools})
    runner.wait_output("waiting for an assignment")
    command = [paths["publishBinary"], "serve-tools", "--socket", paths["sandboxSocket"]]
    tool_server = workers.start(command, env.api.url)

    turn = env.session(custom_tools=["greet"]).send(bash("pwd"), custom_call("greet"))
    claim = env.claim()
    claim.send_heartbeat()
    assignment = {"environmentId": env.id, "workId": claim.work_id, "sessionId": claim.session_id}
    # The runner is already polling the file, so it must appear atomically.
    temporary_file = paths["assignmentFile"].with_suffix(".new")
    temporary_file.write_text(json.dumps({**assignment, "secret": claim.secret}))
    temporary_file.rename(paths["assignmentFile"])

    assert [call.text.strip() for call in turn.wait()] == [str(paths["workdir"]), "hello"]
    assert runner.wait() == tool_server.wait() == 0
    report = json.loads(paths["reportFile"].read_text())
    assert (report["outcome"], report["stopped"]) == ("Idle", True)


@pytest.mark.parametrize(
    ("invalid_fields", "field_name"),
    [
        ({"maxIdel": "1s"}, "maxIdel"),
        ({"memory": {"syncInterval": "0s"}}, "memory.syncInterval"),
        ({"customTools": {"tools": [{"name": "greet", "command": []}]}}, "tools[0].command"),
        ({"maxIdle": "60"}, "maxIdle"),
    ],
    ids=["unknown field", "zero interval", "empty command", "duration without a unit"],
)
def test_invalid_config_exits_1_and_names_the_field(env, workers, paths, invalid_fields, field_name):
    runner = start_runner(env, workers, {"paths": paths, **invalid_fields})
    assert runner.wait() == 1
    assert "SANDBOX_RUNNER_CONFIG" in runner.read_output()
    assert field_name in runner.read_output()
