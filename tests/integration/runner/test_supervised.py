"""`run --supervised`, as a Pod runs it, with local processes for the containers."""

import os
import subprocess

import pytest

from harness import faults, find_binary, wait_until
from harness.script import bash, parallel, with_confirmation


def test_warm_pod_takes_over_the_lease_serves_calls_and_exits_when_released(env, pod):
    published_binary = pod.shared_directory / "sandbox-runner"
    pod.start_runner("--publish-binary", published_binary, "--max-idle", "0")
    pod.runner.wait_output("waiting for an assignment")
    pod.start_sandbox(published_binary)
    session = env.session()
    turn = session.send(bash("echo one"), bash("echo two"))
    pod.claim_work()
    pod.write_assignment(notice="[a notice]")
    assert [call.text for call in turn.wait()] == ["one\n\n[a notice]", "two"]
    pod.write_assignment(releaseWhenIdle=True)
    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})
    assert pod.sandbox.wait() == 0
    assert session.wait_stopped().stopped_by == "sessions_token"

    # A restarted container writes the same report and sends no request.
    request_count = len(session.requests())
    pod.start_runner()
    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})
    assert len(session.requests()) == request_count


def test_sigterm_before_an_assignment_stops_both_containers(pod):
    pod.start_runner()
    pod.start_sandbox()
    pod.runner.wait_output("waiting for an assignment")
    pod.runner.terminate()
    assert pod.wait_report() == ("Cancelled", {"clean"})
    assert pod.sandbox.wait() == 0


def test_no_call_is_answered_until_the_sandbox_connects(env, pod):
    session = env.session()
    session.send(bash("true"))
    pod.claim_work()
    pod.write_assignment()
    pod.start_runner("--session-check-interval", "100ms")
    wait_until(lambda: len(session.requests("session")) >= 2, "the runner's first periodic session check")
    pod.runner.terminate()
    assert pod.wait_report() == ("Cancelled", {"clean"})
    assert session.get_snapshot().calls[0].results_received == 0
    assert session.get_work_item().state == "active"


def test_sigterm_during_a_turn_answers_the_call_and_keeps_the_lease(env, pod):
    session = env.session()
    turn = session.send(bash("touch started; sleep 600"), bash("true"))
    pod.start()
    pod.wait_file("started")
    pod.runner.terminate()
    assert pod.wait_report() == ("Cancelled", {"clean", "ranTools"})
    assert "stopped" in turn.wait_call(0).text
    assert session.get_work_item().state == "active"


def test_report_lists_a_mount_failure_and_a_missing_skill(sim, env, pod, tmp_path):
    (tmp_path / "file").touch()
    mount = sim.store().at(tmp_path / "file/notes")
    env.session(memory=[mount], skills=[sim.skill("broken", b"not a zip")]).send(bash("true"))
    pod.start("--max-idle=200ms")
    assert pod.wait_report()[0] == "Idle"
    assert pod.problems.keys() == {"MemoryUnavailable", "SkillsMissing"}
    assert "cannot be mounted" in pod.problems["MemoryUnavailable"] and "broken" in pod.problems["SkillsMissing"]


def test_report_lists_unsaved_memory(sim, env, pod, tmp_path):
    session = env.session(memory=[sim.store().at(tmp_path / "notes")])
    session.fault(faults.status(400), "memory_create")
    session.send(bash(f"echo unsaved > {tmp_path}/notes/a.md"))
    pod.start("--max-idle", "50ms")
    assert pod.wait_report()[0] == "Idle"
    assert "notes/a.md" in pod.problems["MemoryNotSaved"]


def test_sigterm_between_turns_stops_the_work_item(env, pod):
    session = env.session()
    turn = session.send(bash("true"))
    pod.start("--session-check-interval", "100ms")
    turn.wait()
    ended_at = turn.get_snapshot().ended_at
    wait_until(lambda: session.requests("session")[-1].at > ended_at + 0.05, "a session check after the turn ended")
    pod.runner.terminate()
    assert pod.wait_report() == ("Cancelled", {"stopped", "clean", "ranTools"})


def test_undelivered_result_makes_the_exit_unclean(env, pod):
    session = env.session()
    session.send(bash("true"))
    session.fault(faults.status(401), "send")
    pod.start()
    assert pod.wait_report() == ("TokenRefused", {"ranTools"})
    assert session.get_work_item().state == "active"


def test_restarted_runner_does_not_repeat_a_started_call(env, pod):
    turn = env.session().send(parallel(bash("echo once >> log; sleep 600"), bash("cat log")))
    pod.start()
    pod.wait_file("log")
    pod.runner.kill()
    pod.start_runner("--max-idle", "50ms")
    started_call, queued_call = turn.wait()
    assert "interrupted" in started_call.text and queued_call.text == "once"
    assert pod.wait_report() == ("Idle", {"stopped", "clean", "ranTools"})


def test_after_an_unclean_exit_open_calls_are_skipped_but_unconfirmed_and_later_calls_run(env, pod):
    session = env.session()
    turn = session.send(parallel(bash("touch repeated"), with_confirmation(bash("touch confirmed"))), bash("ls"))
    turn.wait_call(1)
    pod.start(openCallsMayHaveStarted=True)
    assert "interrupted" in turn.wait_call(0, answered=True).text
    session.confirm_call(turn.wait_call(1))
    assert turn.wait()[2].text == "confirmed"


def test_lease_is_taken_over_only_at_startup(env, pod):
    env.set(lease_ttl_seconds=6)
    turn = env.session().send(bash("true"))
    pod.start()
    turn.wait()
    pod.claim.send_heartbeat()
    assert pod.wait_report() == ("LeaseLost", {"clean", "ranTools"})


@pytest.mark.parametrize(("secret", "expected_error"), [("", "no sessions token"), (None, "--assignment-file")])
def test_missing_token_fails_the_run_without_using_the_environment_key(env, pod, secret, expected_error):
    session = env.session()
    pod.claim_work()
    pod.write_assignment(secret=secret)
    request_count = len(session.requests())
    pod.start_runner(env={"ANTHROPIC_ENVIRONMENT_KEY": env.key})
    assert pod.wait_report() == ("Failed", set())
    assert expected_error in pod.report_message
    assert len(session.requests()) == request_count


def test_liveness_probe_fails_unless_the_runner_updates_the_file(pod):
    liveness_file = pod.shared_directory / "alive"

    def is_alive():
        return subprocess.run([find_binary("sandbox-runner"), "alive", liveness_file], check=False).returncode == 0

    assert not is_alive()
    liveness_file.touch()
    os.utime(liveness_file, (0, 0))
    assert not is_alive()
    pod.start_runner()
    pod.runner.wait_output("waiting for an assignment")
    os.utime(liveness_file, (0, 0))
    wait_until(is_alive, "the runner to touch the file", interval=0.2)
