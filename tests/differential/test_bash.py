"""The bash tool."""

import os

from differential.fixture import NO_OUTPUT, Matches, error_matching, is_running
from harness import wait_until
from harness.script import bash, call, grep, read

RESTART = call("bash", {"restart": True})


def test_shell_state_and_output_formatting(comparison):
    comparison.assert_results(
        (bash("echo hello"), "hello"),
        (bash("true"), NO_OUTPUT),
        (bash("pwd"), "~"),
        (bash("mkdir sub; cd sub; x=1; f() { echo function; }; sleep 600 & job=$!"), NO_OUTPUT),
        (bash("pwd; echo $x; f; kill $job && echo alive; wait $job 2>/dev/null; true"), "~/sub\n1\nfunction\nalive"),
        (bash("cat <<'END'\n$x 'a' \"b\" \\\nEND\n# a comment"), "$x 'a' \"b\" \\"),
        (bash("if then"), error_matching("syntax error")),
        (bash("echo 'unclosed"), error_matching("EOF")),
        (bash("echo $x"), "1"),
        (bash("cat; cat /dev/stdin; read line || echo no input"), "no input"),
        (bash("test -t 0 || test -t 1 || echo no terminal"), "no terminal"),
        (bash("printf '  a\\n\\nb \\n\\n\\n'"), "  a\n\nb "),
        (bash("printf 'é😀 \\xff.'"), "é😀 \ufffd."),
        (bash("printf '\\e[31mred\\e[0m\\e]0;title\\a\\ta\\r\\nb\\0\\bc'"), "red\ta\nbc"),
        (bash("printf '1%%\\r2%%'"), comparison.differs("carriage-return", ours="2%", official="1%2%")),
        (bash("echo editor=$GIT_EDITOR"), comparison.differs("editor", ours="editor=true", official="editor=vim")),
        (bash("echo $TERM; env | grep -c ^ANTHROPIC_; echo $OTHER"), "dumb\n0\nkept"),
        (bash("echo $PATH $LD_LIBRARY_PATH"), f"/a:{os.environ['PATH']} /b"),
        (bash("echo warning >&2"), Matches("\n?warning")),
        (bash("no-such-command"), error_matching("command not found")),
        (bash("echo slow; sleep 0.1", timeout_ms=0), "slow"),
        (bash("echo capped", timeout_ms=10**9), "capped"),
        (call("bash"), error_matching("command is required")),
        (call("bash", {"command": 7}), error_matching()),
        (RESTART, "bash session restarted"),
        (bash("pwd; echo ${x-unset}; x=2"), "~\nunset"),
        (bash("echo ${x-unset}", restart=True), Matches("(bash session restarted\n+)?unset")),
        (
            bash("echo 1; echo 2 >&2; echo 3"),
            comparison.differs("output-order", ours="1\n2\n3", official="1\n3\n\n2"),
        ),
        (
            bash("echo out; (exit 42)"),
            comparison.differs("exit-code", ours=error_matching("out.*42"), official="ERROR out"),
        ),
        (
            bash("echo hi", description="greets"),
            comparison.differs("unknown-fields", ours="hi", official=error_matching()),
        ),
        env={
            "OTHER": "kept",
            "GIT_EDITOR": "vim",
            "PATH": f".:/a::bin:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": "lib:/b",
        },
    )


def test_long_output_is_truncated_and_saved_to_a_file(comparison):
    session = comparison.environment.session()
    turn = session.send(bash("printf %030000d 0"), bash("seq 20000"))
    comparison.start_worker(max_idle="60s")
    limit_text, truncated_text = (call.text for call in turn.wait())

    assert limit_text == "0" * 30_000
    assert truncated_text.startswith("1\n2\n3\n") and len(truncated_text) < 31_000
    assert ("\n19999\n20000" in truncated_text) == comparison.differs("long-output", ours=True, official=False)
    [saved_path] = [word.rstrip(".,;)]") for word in truncated_text.split() if word.startswith("/")]
    read_call, grep_call = session.run_turn(
        read(saved_path, view_range=[9999, 10000]), grep("^12345$", path=saved_path)
    )
    assert (read_call.text.split(), grep_call.text.split()) == (["9999", "10000"], [Matches("(.*:)?12345:12345")])


def test_command_timeout_and_shell_exit(comparison):
    restart_required = error_matching("restart")
    comparison.assert_results(
        (bash("x=1; sleep 600 & echo $! > earlier"), NO_OUTPUT),
        (
            bash("echo started; sh -c 'echo $$ > child; exec sleep 600'", timeout_ms=1500),
            error_matching("started.*timed out|timed out.*started"),
        ),
        (
            bash("echo $x; kill -0 $(<earlier)"),
            comparison.differs("shell-survives", ours="1", official=restart_required),
        ),
        (RESTART, "bash session restarted"),
        (bash("echo bye; exit 3"), error_matching("bye")),
        (bash("echo next"), comparison.differs("exit-survives", ours="next", official=restart_required)),
        (RESTART, "bash session restarted"),
        (bash("sleep 600 & echo $! > last"), NO_OUTPUT),
    ).wait()
    for name in ("earlier", "child", "last"):
        wait_until(lambda name=name: not is_running(comparison.workdir / name), f"the {name} process to exit")
