"""The runner's flags, environment variables, exit codes, credential handling and logging."""

import json
import os
import shutil
import subprocess

import pytest

from harness import faults, find_binary
from harness.script import bash, write


@pytest.mark.parametrize(
    ("flags", "variables", "expected_error"),
    [
        (["--no-such-flag"], {}, "--no-such-flag"),
        (["--max-idle", "60"], {}, "not a duration"),
        (["--unrestricted-paths"], {}, "--allowed-root"),
        (["--tools-file", "missing.yaml"], {}, "missing.yaml"),
        (["--workdir", "/dev/null/work"], {}, "workdir"),
        (["--base-url", "127.0.0.1:1"], {}, "base URL"),
        ([], {"ANTHROPIC_SESSION_ID": None}, "--session-id"),
        ([], {"ANTHROPIC_WORK_ID": ""}, "--work-id"),
        ([], {"ANTHROPIC_WORK_SECRET": ""}, "no credential"),
        ([], {"ANTHROPIC_WORK_SECRET": "e30"}, "no sessions token"),
        ([], {"SANDBOX_RUNNER_TOOLS": "tolls: []"}, "tolls"),
        ([], {"SANDBOX_EXTRA_CA_FILE": "/dev/null"}, "PEM"),
    ],
)
def test_invalid_input_exits_1_with_the_cause_before_any_heartbeat(env, workers, flags, variables, expected_error):
    session = env.session()
    worker = workers.run(env.claim(), *flags, env=variables)
    assert worker.wait() == 1
    assert expected_error in worker.read_output()
    assert not session.requests("heartbeat")


def test_rejected_token_and_failed_session_read_exit_1(env, workers):
    session = env.session()
    claim = env.claim()
    with session.fault(faults.PROXY_404, "session"):
        assert workers.run(claim).wait() == 1
    session.revoke_tokens()
    worker = workers.run(claim)
    assert worker.wait() == 1
    assert "TokenRefused" in worker.read_output()


def test_ant_cli_command_name_and_flags_are_accepted(sim, env, workers, tmp_path):
    session = env.session()
    turn = session.send(bash("pwd"))
    claim = env.claim()
    secret_file = tmp_path / "secret"
    secret_file.write_text(f"\ufeff{claim.secret}\r\n")
    secret_file.chmod(0o640)
    command = [find_binary("sandbox-runner"), "beta:worker", "run", f"--environment-id={env.id}", "--base-url", sim.url]
    command += ["--session-id", session.id, "--work-id", claim.work_id, "--work-secret-file", secret_file]
    command += ["--max-idle", "0.1s", "--log-format", "json"]
    worker = workers.start(command, "http://127.0.0.1:1", env={"ANTHROPIC_WORK_SECRET": "overridden by the file"})
    assert turn.wait()[0].text == str(workers.workdir)
    assert worker.wait() == 0


@pytest.mark.parametrize(
    ("mode", "is_empty", "expected_error"), [(0o644, False, "other users"), (0o600, True, "empty")]
)
def test_world_readable_or_empty_secret_file_is_rejected(env, workers, tmp_path, mode, is_empty, expected_error):
    env.session()
    claim = env.claim()
    secret_file = tmp_path / "secret"
    secret_file.write_text("\n" if is_empty else claim.secret)
    secret_file.chmod(mode)
    worker = workers.run(claim, env={"ANTHROPIC_WORK_SECRET_FILE": str(secret_file)})
    assert worker.wait() == 1
    assert expected_error in worker.read_output()


def test_environment_key_without_a_work_secret_serves_calls_but_cannot_mount_memory(sim, env, workers, tmp_path):
    env.set(issue_secret=False)
    workers.poll(env, "--max-sessions", 2)
    call_without_memory = env.session().run_turn(bash("echo served"))[0]
    assert (call_without_memory.text, call_without_memory.answered_by) == ("served", "environment_key")
    call_with_memory = env.session(memory=[sim.store().at(tmp_path / "notes")]).run_turn(bash("true"))[0]
    assert not call_with_memory.is_error and "sessions token" in call_with_memory.text


def test_root_flags_control_file_tool_access(env, workers, tmp_path):
    for name in ("allowed", "reference", "other"):
        (tmp_path / name).mkdir()
    turn = env.session().send(*(write(tmp_path / name / "file", "text") for name in ("allowed", "reference", "other")))
    workers.run(env.claim(), "--allowed-root", "../allowed", "--read-only-root", tmp_path / "reference")
    allowed_call, read_only_call, outside_call = turn.wait()
    assert not allowed_call.is_error and outside_call.is_error
    assert read_only_call.is_error and "read-only" in read_only_call.text


@pytest.mark.parametrize("flag_format", ["--environment-key {}", "--environment-key={}"])
def test_credentials_are_absent_from_proc_the_tool_environment_and_the_log(env, workers, flag_format):
    session = env.session()
    claim = env.claim()
    variables = {"ANTHROPIC_ENVIRONMENT_KEY": env.key, "ANTHROPIC_API_KEY": env.key, "RUST_LOG": "trace"}
    worker = workers.run(claim, *flag_format.format(env.key).split(), env=variables)
    proc_directory = f"/proc/{worker.process.pid}"
    [call] = session.run_turn(
        bash(f"env; cat {proc_directory}/environ {proc_directory}/cmdline /proc/$PPID/environ | tr '\\0' ' '")
    )
    assert "--environment-key" in call.text
    worker.terminate()
    help_process = workers.run(claim, "--help", env=variables)
    assert help_process.wait() == 0
    for credential in (env.key, claim.secret, claim.token):
        assert credential not in call.text + worker.read_output() + help_process.read_output()


def test_misplaced_credential_is_redacted_from_the_error(env, workers):
    env.session()
    claim = env.claim()
    with_positional_key = workers.run(claim, "--environment-key=", env.key)
    with_secret_as_path = workers.run(claim, "--work-secret-file", claim.secret)
    assert with_positional_key.wait() == with_secret_as_path.wait() == 1
    assert "unexpected argument '[redacted]'" in with_positional_key.read_output()
    assert (
        "the name of a file" in with_secret_as_path.read_output()
        and claim.secret not in with_secret_as_path.read_output()
    )


def test_runner_memory_is_unreadable_by_its_own_uid(sim, env, workers, tmp_path):
    """The kernel makes root the owner of the /proc files of a non-dumpable process."""
    uid = os.getuid() or 65534
    variables = {"ANTHROPIC_ENVIRONMENT_ID": env.id, "ANTHROPIC_ENVIRONMENT_KEY": env.key}
    with open(find_binary("sandbox-runner"), "rb") as executable:
        # Execute through a file descriptor, because `uid` may have no access to the build directory.
        command = [f"/proc/self/fd/{executable.fileno()}", "poll", "--base-url", sim.url, "--on-work", "/bin/true"]
        process = subprocess.Popen(
            command, user=uid, env=variables, pass_fds=[executable.fileno()], stderr=subprocess.PIPE
        )
    with process:
        try:
            assert b"polling" in process.stderr.readline()
            assert os.stat(f"/proc/{process.pid}/mem").st_uid == 0
        finally:
            process.terminate()


def test_runner_starts_in_an_empty_chroot(sim, env, tmp_path):
    shutil.copy(find_binary("sandbox-runner"), tmp_path / "runner")
    chroot = ["chroot", tmp_path] if os.getuid() == 0 else ["unshare", "--map-root-user", f"--root={tmp_path}"]
    variables = {"PATH": os.environ["PATH"], "ANTHROPIC_ENVIRONMENT_KEY": env.key}

    def start_poller(url):
        flags = ["--environment-id", env.id, "--base-url", url, "--drain", "--block-ms", "0"]
        return subprocess.Popen([*chroot, "/runner", "poll", *flags], env=variables, stderr=subprocess.PIPE, text=True)

    work_id = env.inject_work()
    with start_poller(sim.url) as process:
        assert process.wait(60) == 0, process.stderr.read()
    assert env.list_work_items()[work_id].state == "stopped"

    # Without a CA file the runner must reach the TLS handshake, and without NSS it must read /etc/hosts itself.
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (tmp_path / "etc/nsswitch.conf").write_text("hosts: absent\n")
    with start_poller(sim.url.replace("http://127.0.0.1", "https://localhost")) as process:
        log_lines = process.stderr.readline() + process.stderr.readline()
        process.terminate()
    assert "corrupt message" in log_lines


LOG_INJECTION = 'x"}\n{"level":"INFO","message":"forged"}\r\x1b[2K\u2028\u0085INFO forged'


def run_log_injection(env, workers, *flags):
    turn = env.session(id=f"sesn_{env.id}").send(
        write(LOG_INJECTION, LOG_INJECTION), bash(f"echo '{LOG_INJECTION}' >&2; echo done")
    )
    worker = workers.run(env.claim(), "--max-idle", "50ms", *flags)
    calls = turn.wait()
    assert worker.wait() == 0
    return calls, worker.read_output()


def test_each_call_has_one_audit_line_without_its_input(env, workers):
    calls, output = run_log_injection(env, workers, "--log-format", "json")
    audit_lines = [line for line in map(json.loads, output.splitlines()) if line["target"] == "audit"]
    assert [(line["call_id"], line["tool"], line["outcome"], line["delivery"]) for line in audit_lines] == [
        (calls[0].id, "write", "error", "posted"),
        (calls[1].id, "bash", "ok", "posted"),
    ]
    assert audit_lines[1]["session_id"] == f"sesn_{env.id}"
    assert audit_lines[1]["output_bytes"] == len(calls[1].text.encode())
    assert audit_lines[1]["input_bytes"] > len(LOG_INJECTION) and audit_lines[1]["duration_ms"] > 0
    assert "forged" not in output


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logged_input_cannot_inject_a_log_line(env, workers, log_format):
    calls, output = run_log_injection(env, workers, "--log-format", log_format, "--log-tool-inputs")
    input_lines = [line for line in output.splitlines() if "forged" in line]
    assert len(input_lines) == 2
    assert all(call.id in line and line.isprintable() for call, line in zip(calls, input_lines, strict=True))
    if log_format == "json":
        assert [json.loads(json.loads(line)["input"]) for line in input_lines] == [call.input for call in calls]
