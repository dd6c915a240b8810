"""Which calls the runner starts, in what order, and which calls it ignores."""

import json

from harness import wait_until
from harness.script import (
    bash,
    build_file_wait_command,
    call,
    custom_call,
    end,
    parallel,
    read,
    start,
    threads,
    with_confirmation,
    write,
)


def test_calls_of_one_thread_run_in_order(env, workers):
    session = env.session()
    turn = session.send(parallel(bash("sleep 0.2; echo a >> log"), bash("echo b >> log"), read("log")))
    workers.run(env.claim())
    assert turn.wait()[2].text.split() == ["a", "b"]


def test_no_call_runs_before_confirmation_and_a_denied_call_gets_no_result(env, workers):
    session = env.session()
    turn = session.send(
        parallel(with_confirmation(bash("touch allowed")), bash("ls")),
        with_confirmation(bash("touch denied")),
        bash("ls"),
    )
    workers.run(env.claim(), "--session-check-interval", "100ms")
    wait_until(lambda: len(session.requests("session")) >= 2, "the runner's first periodic session check")
    assert not list(workers.workdir.iterdir())
    session.confirm_call(turn.wait_call(0))
    session.confirm_call(turn.wait_call(2), allow=False)
    _, queued_call, denied_call, last_call = turn.wait()
    assert queued_call.text == last_call.text == "allowed"
    assert (denied_call.answered_by, denied_call.results_received) == ("server", 0)


def test_threads_run_concurrently_in_separate_shells(env, workers):
    session = env.session()
    rendezvous_scripts = {
        thread_name: [
            bash(f"name={thread_name}; touch {thread_name}; {build_file_wait_command(peer_name)}"),
            bash("echo $name"),
        ]
        for thread_name, peer_name in ("ab", "ba")
    }
    turn = session.send(threads(**rendezvous_scripts), bash("echo ${name:-unset}"))
    workers.run(env.claim())
    calls = turn.wait()
    assert sorted(call.text for call in calls if "echo" in call.input["command"]) == ["a", "b", "unset"]
    assert {call.results_received for call in calls} == {1}


def test_max_concurrent_calls_applies_across_threads(env, workers):
    exclusive_steps = [bash("mkdir lock && sleep 0.2 && rmdir lock")]
    turn = env.session().send(threads(a=exclusive_steps, b=exclusive_steps, c=exclusive_steps))
    workers.run(env.claim(), "--max-concurrent-calls", 1)
    assert [call.is_error for call in turn.wait()] == [False] * 3


def test_processes_of_a_terminated_thread_are_killed(env, workers):
    session = env.session()
    turn = session.send(
        threads(a=[bash("sleep 600 & echo $! > pid"), end("terminated")]),
        bash("while kill -0 $(cat pid) 2>/dev/null; do sleep 0.02; done; echo gone"),
    )
    workers.run(env.claim())
    assert turn.wait()[1].text == "gone"


def test_async_file_tool_runs_concurrently_with_a_command(env, workers):
    turn = env.session(async_tools=True).send(
        start(bash(f"{build_file_wait_command('go')}; cat go")), write("go", "went")
    )
    workers.run(env.claim())
    assert turn.wait()[0].text == "went"


def test_undeclared_tools_are_ignored_even_if_named_bash(env, workers):
    session = env.session(custom_tools=["bash"])
    search_step = call("web_search", server_answers_after=0.1)
    turn = session.send(parallel(custom_call("bash", command="touch escaped"), search_step, bash("echo ours")))
    workers.run(env.claim())
    assert turn.wait_call(2, answered=True).text == "ours"
    session.answer_call(turn.wait_call(0), "the application's")
    assert [call.answered_by for call in turn.wait()] == ["api_key", "server", "sessions_token"]
    assert not (workers.workdir / "escaped").exists()


def test_declared_custom_tool_named_bash_does_not_run_the_shell(env, workers):
    turn = env.session(custom_tools=["bash"]).send(custom_call("bash", command="echo shell"), bash("echo shell"))
    tools_config = json.dumps({"tools": [{"name": "bash", "command": ["echo", "declared"]}]})
    workers.run(env.claim(), env={"SANDBOX_RUNNER_TOOLS": tools_config})
    assert [call.text.strip() for call in turn.wait()] == ["declared", "shell"]


def test_interrupt_kills_the_command_and_no_result_is_posted(env, workers):
    session = env.session()
    turn = session.send(parallel(bash("touch started; sleep 600"), bash("touch second")))
    workers.run(env.claim())
    wait_until((workers.workdir / "started").exists, "the command to start")
    session.interrupt()
    turn.wait()
    assert session.run_turn(bash("ls", restart=True))[0].text.split()[-1] == "started"
    assert [call.results_received for call in session.get_snapshot().calls] == [0, 0, 1]


def test_long_history_is_not_read_at_startup_reconnect_or_idle_check(env, workers):
    session = env.session(history_events=5000)
    turn = session.send(bash("true"))
    worker = workers.run(env.claim(), "--max-idle", "1s")
    turn.wait()
    session.cut_streams()
    assert worker.wait() == 0
    assert sum(int(request.query["limit"][0]) for request in session.requests("history")) < 200


def test_mount_failure_fails_only_the_calls_in_its_store(sim, env, workers, tmp_path):
    (tmp_path / "file").touch()
    session = env.session(memory=[sim.store({"/a.md": "a"}).at(tmp_path / "file/notes")])
    turn = session.send(bash("touch ran"), read(tmp_path / "file/notes/a.md"))
    worker = workers.run(env.claim(), "--max-idle", "200ms")
    assert [(call.is_error, "cannot be mounted" in call.text) for call in turn.wait()] == [(False, True), (True, True)]
    assert worker.wait() == 0
    assert not session.wait_stopped().stopped_mid_turn
    assert (workers.workdir / "ran").exists()
