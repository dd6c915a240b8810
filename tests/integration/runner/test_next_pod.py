"""What a session's next Pod inherits from the previous one."""

import pytest

from harness.script import bash
from integration.runner.pod import Pod


@pytest.mark.parametrize("ending", ["idle", "killed"])
def test_directory_and_exported_variables_are_restored_with_one_note(env, workers, pod, ending):
    session = env.session()
    set_up = "mkdir repo; cd repo; export VIRTUAL_ENV='/a b' PATH=/venv/bin:$PATH; plain=1; sleep 600 &"
    show_state = bash("echo ${PWD##*/} $VIRTUAL_ENV ${PATH%%:*} plain=$plain")
    if ending == "idle":
        turn = session.send(bash(set_up))
        pod.start("--max-idle", "50ms")
        turn.wait()
        assert pod.wait_report()[0] == "Idle"
        turn = session.send(show_state, bash("echo second"))
        Pod(env, workers).start()
    else:
        turn = session.send(
            bash(set_up), bash("sleep 0.5; touch ../started; sleep 600"), show_state, bash("echo second")
        )
        pod.start()
        pod.wait_file("started")
        pod.runner.kill()
        start_replacement(pod)

    *_, first, second = (call.text for call in turn.wait())
    output, note = first.split("\n")
    assert output == "repo /a b /venv/bin plain="
    assert note.startswith("[This is a new shell") and "Background processes ended" in note
    assert second == "second"


def test_shell_with_nothing_to_restore_gets_no_note(env, workers, pod):
    session = env.session()
    turn = session.send(bash("cd /; cd -"))
    pod.start("--max-idle", "50ms")
    turn.wait()
    assert pod.wait_report()[0] == "Idle"
    turn = session.send(bash("echo plain"))
    Pod(env, workers).start()
    assert turn.wait()[0].text == "plain"


def test_call_after_an_eviction_runs_although_the_report_was_lost(env, pod):
    turn = env.session().send(
        bash("touch first; sleep 600"), bash("echo ran"), bash("echo once >> second; sleep 600"), bash("cat second")
    )
    pod.start()
    pod.wait_file("first")
    pod.runner.terminate()
    pod.wait_report()
    turn.wait_call(1)

    replacement = start_replacement(pod, notice="[evicted]")
    assert turn.wait_call(1, answered=True).text == "ran\n\n[evicted]"

    # The proof of a clean exit is valid for one successor only.
    replacement.wait_file("second")
    replacement.runner.kill()
    start_replacement(pod)
    *_, repeated, log = turn.wait()
    assert "interrupted" in repeated.text and log.text == "once"


def start_replacement(pod: Pod, **fields: object) -> Pod:
    """Starts another Pod for the work item of `pod`, as the operator does when it finds no report."""
    replacement = Pod(pod.env, pod.workers)
    replacement.claim = pod.claim
    replacement.write_assignment(openCallsMayHaveStarted=True, **fields)
    replacement.start_runner()
    replacement.start_sandbox()
    return replacement
