"""Which calls run, in what order, and how many times."""

import json
import sys

from differential.fixture import NO_OUTPUT, Matches, error_matching, is_running
from harness import faults, wait_until
from harness.script import (
    bash,
    build_file_wait_command,
    call,
    custom_call,
    emit,
    parallel,
    pause,
    read,
    start,
    threads,
    with_confirmation,
    write,
)


def wait_results(comparison, turn):
    return [(comparison.format_result(call), call.results_received) for call in turn.wait()]


def read_markers(comparison):
    """Returns the names that the calls from `build_marker_call` appended, in order."""
    path = comparison.workdir / "ran"
    return path.read_text().split() if path.exists() else []


def build_marker_call(name):
    return bash(f"echo {name} >> ran")


def test_only_confirmed_or_permitted_calls_run(comparison):
    session = comparison.environment.session()
    turn = session.send(
        parallel(with_confirmation(build_marker_call("allowed")), build_marker_call("queued")),
        with_confirmation(build_marker_call("denied")),
        call("bash", {"command": "echo forbidden >> ran"}, permission="deny"),
        call("bash", {"command": "echo unknown >> ran"}, permission="unknown"),
        call("bash", {"command": "echo unmarked >> ran"}, permission="none"),
    )
    comparison.start_worker()
    wait_until(
        lambda: [request for request in session.requests("history") if request.status], "the initial history request"
    )
    session.confirm_call(turn.wait_call(0))
    session.confirm_call(turn.wait_call(2), allow=False)
    session.confirm_call(turn.wait_call(2))
    session.confirm_call(turn.wait_call(4))

    assert [call.results_received for call in turn.wait()] == [1, 1, 0, 0, 1, 1]
    assert read_markers(comparison) == ["allowed", "queued", "unknown", "unmarked"]


def test_declared_custom_tools_run_and_undeclared_tools_are_ignored(comparison):
    echo_command = [sys.executable, "-c", "import json, sys; print(json.load(sys.stdin)['word'], end='')"]
    tools = [
        {"name": "echo", "command": echo_command},
        {"name": "fails", "command": ["sh", "-c", "echo broke; exit 1"]},
    ]
    comparison.write_files({"../tools.json": json.dumps({"tools": tools})})
    session = comparison.environment.session(custom_tools=["echo", "fails", "application_tool", "bash"])
    turn = session.send(
        custom_call("echo", word="héllo"),
        custom_call("fails"),
        emit({"type": "agent.something_new", "detail": {"nested": True}}),
        call("web_search", {"query": "q"}, server_answers_after=0.1),
        parallel(
            custom_call("application_tool"),
            call("future_tool"),
            custom_call("bash", command="echo shell"),
            bash("echo ours"),
        ),
    )
    comparison.start_worker("--tools-file", comparison.workdir / "../tools.json")
    turn.wait_call(6, answered=True)
    for open_call in turn.get_snapshot().calls:
        if open_call.answered_at is None:
            session.answer_call(open_call, "the application")

    assert [comparison.format_result(call) for call in turn.wait()] == [
        *("héllo", error_matching("broke"), "The server ran this tool.", "the application", "the application"),
        comparison.differs("custom-tool-named-bash", ours="the application", official="shell"),
        "ours",
    ]
    assert [call.results_received for call in turn.wait()] == [1, 1, 0, 1, 1, 1, 1]


def test_threads_have_separate_shells_and_run_concurrently(comparison):
    session = comparison.environment.session()
    turn = session.send(
        bash("x=primary"),
        threads(
            a=[
                bash(
                    f"x=a; touch a; {build_file_wait_command('b')}",
                    timeout_ms=comparison.differs("concurrency", ours=60_000, official=300),
                )
            ],
            b=[bash("x=b; touch b"), bash("echo $x")],
        ),
        threads(b=[bash("echo $x")], c=[bash("echo ${x-unset}")]),
        bash("echo $x"),
    )
    comparison.start_worker()
    blocked_result = comparison.differs("concurrency", ours=NO_OUTPUT, official=error_matching("timed out"))
    assert wait_results(comparison, turn) == [
        (text, 1) for text in (NO_OUTPUT, blocked_result, NO_OUTPUT, "b", "b", "unset", "primary")
    ]


def test_async_file_tool_runs_during_a_command_and_commands_stay_ordered(comparison):
    turn = comparison.environment.session(async_tools=True).send(
        start(bash(f"{build_file_wait_command('go')}; echo first >> ran")),
        start(build_marker_call("second")),
        start(with_confirmation(read("never"))),
        start(write("go", "")),
        pause(600),
    )
    comparison.start_worker(*comparison.differs("concurrency", ours=[], official=["--max-concurrent-calls", 8]))
    turn.wait_call(1, answered=True)
    assert read_markers(comparison) == ["first", "second"]
    assert turn.wait_call(2).results_received == 0


def test_interrupt_kills_the_running_command_and_skips_the_queued_call(comparison):
    # With the default 409, the official worker would retry its late result indefinitely.
    comparison.environment.set(duplicate_result_status=200)
    session = comparison.environment.session()
    turn = session.send(
        parallel(bash("sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 600'"), build_marker_call("queued"))
    )
    comparison.start_worker(max_idle="600s")
    wait_until((comparison.workdir / "pid").exists, "the command to start")
    session.interrupt()
    wait_until(lambda: not is_running(comparison.workdir / "pid"), "the command to exit")

    assert session.run_turn(bash("echo next", restart=True))[0].text.endswith("next")
    assert read_markers(comparison) == []
    assert [call.results_received for call in turn.wait()] == [comparison.differs("late-result", ours=0, official=1), 0]


def test_reconnects_and_failed_posts_repeat_no_call(comparison):
    comparison.environment.set(duplicate_result_status=200)
    session = comparison.environment.session(history_events=3000)
    session.fault(faults.status(503, retry_after=0.05), "history", count=1)
    session.fault(faults.cut_stream(5), count=1)
    session.fault(faults.cut_stream(2, error_frame=True), count=1)
    session.fault(faults.status(429, retry_after=0.05), "send", skip=1, count=1)
    session.fault(faults.DROP, "send", skip=2, count=1)
    session.fault(faults.LOSE_RESPONSE, "send", skip=4, count=1)
    markers = [str(number) for number in range(8)]
    turn = session.send(
        *map(build_marker_call, markers),
        threads(a=[build_marker_call("a1"), bash(f"touch waiting; {build_file_wait_command('go')}; echo a2 >> ran")]),
    )
    worker = comparison.start_worker()
    wait_until((comparison.workdir / "waiting").exists, "the last command to start")
    session.cut_streams()
    session.wait_stream()
    (comparison.workdir / "go").touch()

    assert worker.wait() == 0
    assert [comparison.format_result(call) for call in turn.wait()] == [NO_OUTPUT] * 10
    assert read_markers(comparison) == [*markers, "a1", "a2"]


def test_rejected_result_is_replaced_by_an_error(comparison):
    comparison.environment.set(max_send_bytes=5000)
    session = comparison.environment.session()
    session.fault(faults.status(400), "send", count=1)
    session.fault(faults.status(422), "send", skip=4, count=1)
    turn = session.send(
        build_marker_call("once"), bash("seq 3000"), bash("echo fine"), parallel(bash("echo lost"), bash("true"))
    )
    comparison.start_worker()
    turn.wait_call(4, answered=True)
    if comparison.is_ours:
        turn.wait()

    rejected_result = comparison.differs("refused-result", ours=Matches(".+"), official="")
    expected = [error_matching("injected fault"), error_matching("over 5000 bytes"), "fine", rejected_result, NO_OUTPUT]
    assert [comparison.format_result(call) for call in turn.get_snapshot().calls] == expected
    assert read_markers(comparison) == ["once"]
