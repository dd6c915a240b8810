//! The `bash` tool.

use std::path::Path;
use std::time::Duration;

use runner_protocol::ResourceLimits;
use serde_json::json;
use tool_protocol::{CallRequest, CallStatus};

use crate::fixture::{TestSession, assert_contains, build_bash_call, build_call, get_text, wait_until};

#[tokio::test]
async fn shell_state_persists_and_output_streams_stay_ordered() {
    let session = TestSession::start().await;
    assert_eq!(session.run_bash("pwd").await, session.workdir.to_str().unwrap());
    session.run_bash("mkdir d; cd d; x=\"it's\"; f() { echo \"$x\"; }").await;
    assert_eq!(session.run_bash("f; basename $PWD").await, "it's\nd");
    let interleaved_command = "echo 1; echo 2 >&2; echo 3; echo 4 >/dev/stderr; echo; (exit 7)";
    assert_eq!(session.run_failing_bash(interleaved_command).await, "1\n2\n3\n4\n[exit code 7]");
    assert_eq!(session.run_failing_bash("false").await, "[exit code 1]");
    let escape_sequence_command = r"printf '\033[1;31mred\033[0m\r\n\ta\377b\0\033]0;title\a.'";
    assert_eq!(session.run_bash(escape_sequence_command).await, "red\n\ta\u{fffd}b.");
    assert_eq!(session.run_bash("ls /proc/self/fd | xargs").await, "0 1 2 3");
}

#[tokio::test]
async fn first_call_gets_a_new_shell_if_the_one_that_was_started_early_has_exited() {
    let session = TestSession::start().await;
    // The only other child of the server is the main thread's unused shell.
    let kill_command = r#"pid=$(grep -lx "PPid:.$PPID" /proc/[0-9]*/status 2>/dev/null | cut -d/ -f3 | grep -vx $$)
        kill -9 $pid && while [[ -e /proc/$pid ]]; do :; done"#;
    let call = CallRequest { thread_id: Some("subagent".into()), ..build_bash_call(kill_command) };
    let result = session.send_call(call).await;
    assert!(!result.output.is_error, "{result:?}");

    assert_eq!(session.run_bash("echo served").await, "served");
}

#[tokio::test]
async fn disruptive_commands_leave_the_shell_usable() {
    let session = TestSession::start().await;
    session.run_bash("kept=yes").await;
    for (command, expected_is_error) in [
        ("cat /dev/stdin; cat", false),
        ("read line", true),
        ("exec >&-", false),
        ("exec 2>&- <&-", false),
        ("exec >/dev/null </dev/zero 10>/dev/null", false),
        ("exec 10>&-", false),
        ("if then", true),
        ("echo 'open", true),
        ("echo $(", true),
        ("cat <<END\nnever closed", false),
        ("echo \\", false),
        ("# only a comment", false),
        ("--help", true),
        ("echo $(if)", true),
        ("return", true),
        ("break; continue", false),
        ("echo :1:0; printf junk >&62", false),
        ("eval() { :; }; echo() { printf '%s\\n' \"$1\"; }", false),
        ("PATH= IFS=0; set -u -C", false),
    ] {
        let result = session.send_call(build_bash_call(command)).await;
        assert_eq!(result.output.is_error, expected_is_error, "{command}: {result:?}");
        assert_eq!(session.run_bash("echo $kept").await, "yes", "after {command}");
    }
    session.run_bash("set -x").await;
    assert_eq!(session.run_bash("true").await.trim_start_matches('+'), " true");
}

#[tokio::test]
async fn progress_output_keeps_only_its_last_frame() {
    let session = TestSession::start().await;
    let command = r"echo start; for i in {1..9000}; do printf '\rframe %s' $i; done; echo; echo end";
    assert_eq!(session.run_bash(command).await, "start\nframe 9000\nend");
}

#[tokio::test]
async fn git_waits_for_no_editor_pager_or_password() {
    let session = TestSession::start().await;
    let create_conflict = "set -e; git init -qb main; git config user.name n; git config user.email n@example.com
        echo 0 >f; git add f; git commit -qm base; git branch topic
        echo 1 >f; git commit -qam one; git checkout -q topic; echo 2 >f; git commit -qam two; git rebase main";
    assert_contains(&session.run_failing_bash(create_conflict).await, "CONFLICT");
    session.run_bash("echo 3 >f; git add f; EDITOR='sleep 600' git rebase --continue").await;
    assert_eq!(session.run_bash("PAGER='sleep 600' git log --format=%s").await, "two\none\nbase");
    assert_contains(&session.run_failing_bash("git commit --allow-empty").await, "empty commit message");
    let request_password = "echo url=https://example.invalid | git -c credential.helper= credential fill";
    assert_contains(&session.run_failing_bash(request_password).await, "terminal prompts disabled");
}

#[tokio::test]
async fn large_command_reaches_the_shell_unchanged() {
    let session = TestSession::start().await;
    let body = "it's \"é\" $HOME \\ `x`\n".repeat(10_000);
    session.run_bash(&format!("cat >big <<'END'\n{body}END")).await;
    assert_eq!(session.read_file("big"), body.as_bytes());
}

#[tokio::test]
async fn exit_and_strict_mode_end_only_their_call() {
    let session = TestSession::start().await;
    session.run_bash("set -euo pipefail; mkdir d; cd d; kept=yes; f() { echo $kept; }; sleep 600 &").await;
    assert_eq!(session.run_bash("grep x /dev/null | cat; false; echo on$unset").await, "on");
    for (command, expected) in [
        ("echo bye; exit 3; touch ran", "bye\n[exit code 3]"),
        ("cd /nope 2>/dev/null || exit 1\ntouch ran", "[exit code 1]"),
        ("(exit 4) || exit; touch ran", "[exit code 4]"),
        ("set -e; false; touch ran", "[exit code 1]"),
        ("kill $$; touch ran", "[exit code 143]"),
        ("set -e; false && true", "[exit code 1]"),
        ("set -eo pipefail; g() { for i in 1 2; do (exit 7) | cat; touch ran; done; }; g", "[exit code 7]"),
        ("echo 'exit 5' >../script; source ../script; touch ran", "[exit code 5]"),
        ("set -e; trap 'echo cleanup $?' EXIT; (exit 6); touch ran", "cleanup 6\n[exit code 6]"),
    ] {
        assert_eq!(session.run_failing_bash(command).await, expected, "{command}");
        // If the shell were still in a trap handler, a bare `return` would give a stale status.
        let check_command = "h() { true; return; }; h && f; basename $PWD; ls; jobs -r | wc -l";
        assert_eq!(session.run_bash(check_command).await, "yes\nd\n1", "after {command}");
    }
    assert_eq!(session.run_bash("exit 0; touch ran").await, "");
    assert_eq!(session.run_bash("(exit 2); echo $?; x=$(exit 3); echo $?; ls").await, "2\n3");
}

#[tokio::test]
async fn exit_trap_does_not_run_in_a_later_call() {
    let session = TestSession::start().await;
    session.run_bash("path=temporary; trap 'rm -f $path' EXIT").await;
    session.run_failing_bash("path=result; touch $path; exit 1").await;
    session.run_bash("trap : EXIT").await;
    session.run_failing_bash("set -u; echo $missing").await;
    assert_eq!(session.run_bash("ls $path").await, "result");
}

#[tokio::test]
async fn fatal_shell_errors_keep_the_state_and_the_background_processes() {
    let session = TestSession::start().await;
    let pid = session
        .run_bash("mkdir d; cd d; declare -A map=([k]='a b'); f() { echo ${map[k]}; }; sleep 600 & echo $!")
        .await;
    let output = session.run_failing_bash("set -euo pipefail; echo $missing\ntouch ran").await;
    assert_contains(&output, "missing: unbound variable");
    assert_contains(&output, &format!("Use their PIDs: {pid}]"));
    for command in ["echo ${missing:?}; touch ran", "builtin exit 1", "set -e; trap : ERR; false; touch ran"] {
        assert!(session.run_failing_bash(command).await.ends_with("[exit code 1]"), "{command}");
    }
    assert_eq!(session.run_bash("f; basename $PWD; ls; ls /proc/self/fd | xargs").await, "a b\nd\n0 1 2 3");
    session.wait_for_sleep_processes(&["600"]).await;
}

#[tokio::test]
async fn unclosed_command_substitution_does_not_corrupt_the_shell() {
    let session = TestSession::start().await;
    session.run_failing_bash("kept=yes\necho \"$(ls").await;
    assert_eq!(session.run_bash("/bin/echo $kept | cat").await, "yes");
}

#[tokio::test]
async fn killed_shell_is_replaced_with_its_directory_and_exported_variables() {
    let session = TestSession::start().await;
    for (fatal_command, expected) in [("kill -9 $$", "ran out of memory"), ("exec false", "[exit code 1]")] {
        session.run_bash("mkdir d; cd d; export A=$'1\\n\"2'; unset TERM; plain=1; setsid sleep 600 &").await;
        session.wait_for_sleep_processes(&["600"]).await;
        let output = session.run_failing_bash(fatal_command).await;
        assert_contains(&output, expected);
        assert_contains(&output, "[The shell has ended.");
        session.wait_for_sleep_processes(&[]).await;

        let output = session.run_bash("basename $PWD; printenv A TERM; echo plain=$plain").await;
        assert!(output.starts_with("d\n1\n\"2\nplain=\n[This is a new shell"), "{output}");
        assert_contains(&output, "Background processes ended");
        assert_eq!(session.run_bash("rmdir $PWD").await, "");
        session.run_failing_bash("kill -9 $$").await;
        assert_contains(&session.run_bash("true").await, "/d no longer exists");
    }
}

#[tokio::test]
async fn restart_discards_the_state_and_the_processes() {
    let session = TestSession::start().await;
    session.run_bash("sleep 600 & cd /; export A=1").await;
    session.wait_for_sleep_processes(&["600"]).await;
    assert_eq!(session.expect_success("bash", json!({"restart": true})).await, "bash session restarted");
    session.wait_for_sleep_processes(&[]).await;
    assert!(session.client.watch_shell_states().borrow().is_empty());
    assert_eq!(session.run_bash("echo $A$PWD").await, session.workdir.to_str().unwrap());
}

#[tokio::test]
async fn timeout_is_capped_and_its_result_names_the_limit() {
    let session =
        TestSession::start_with_config(|_, config| config.max_bash_timeout = Some(Duration::from_millis(200))).await;
    for timeout_ms in [json!(null), json!(600_000)] {
        let output = session.expect_error("bash", json!({"command": "sleep 600", "timeout_ms": timeout_ms})).await;
        assert_contains(&output, "timed out after 0.2s");
        assert_contains(&output, "timeout_ms can be at most 200;");
    }
}

#[tokio::test]
async fn reached_limits_are_explained() {
    let limits = ResourceLimits { memory_bytes: Some(2 << 30), tmp_bytes: Some(1024), workspace_bytes: Some(2048) };
    let session = TestSession::start_with_config(|_, config| config.limits = limits).await;
    assert_contains(&session.run_failing_bash("sh -c 'kill -9 $$'").await, "memory limit of 2 GiB");
    let output = session.run_bash("LC_ALL=C /bin/echo x 2>&1 >/dev/full | cat").await;
    assert_contains(&output, &format!("[Disk space: {} may hold 2 KiB in all; ", session.workdir.display()));
    assert_contains(&output, "may hold 1 KiB in all");
    assert_eq!(session.run_bash("echo Killed").await, "Killed");
    assert_contains(&session.run_failing_bash("kill -9 $PPID; sleep 600").await, "memory limit of 2 GiB");
}

#[tokio::test]
async fn invalid_input_runs_no_command() {
    let session = TestSession::start().await;
    for (input, expected) in [
        (json!({}), "bash: command is required"),
        (json!("touch ran"), "must be an object"),
        (json!({"command": ["touch", "ran"]}), "command: invalid type"),
        (json!({"command": "touch ran\0"}), "NUL"),
        (json!({"command": "touch ran", "timeout_ms": "9"}), "timeout_ms"),
    ] {
        assert_contains(&session.expect_error("bash", input).await, expected);
    }
    for timeout_ms in [json!(0), json!(-1), json!(1e300), json!(null)] {
        let input = json!({"command": "ls", "timeout_ms": timeout_ms, "unknown": 1});
        assert_eq!(session.expect_success("bash", input).await, "");
    }
}

#[tokio::test]
async fn background_jobs_neither_delay_a_result_nor_block_between_calls() {
    let session = TestSession::start().await;
    assert_eq!(session.run_bash("sleep 600 & echo started").await, "started");
    session.run_bash("(until [ -e go ]; do sleep 0.01; done; seq 400000; touch done) &").await;
    session.write_file("go", "");
    session.wait_for_file("done").await;
    assert!(session.run_bash("echo mine").await.ends_with("400000\nmine"));
    session.run_bash("yes &").await;
    assert!(session.run_bash("kill $!").await.len() < 31_000);
}

#[tokio::test]
async fn cancellation_kills_only_the_processes_of_the_command() {
    let session = TestSession::start().await;
    session.run_bash("kept=yes; sleep 600 & (setsid sleep 601 &)").await;
    session.wait_for_sleep_processes(&["600", "601"]).await;
    for blocking_command in [
        "sleep 700 & (setsid nohup sleep 701 &); sh -c 'trap \"\" TERM; >started; sleep 702' | cat",
        "f() { >started; while :; do :; done; }; for i in 1 2; do f; done",
        ">started; while :; do sleep 703 || :; done",
        ">started; x=$(sleep 704)",
        ">started; wait",
        "mkfifo fifo; >started; read x <fifo",
        ">started; kill -STOP $$; sleep 705",
    ] {
        let result = session.send_and_cancel(build_bash_call(&format!("set -eu; {blocking_command}\ntouch ran"))).await;
        assert_eq!(result.status, CallStatus::Interrupted);
        assert_contains(&get_text(&result), "may have done part or all");
        session.wait_for_sleep_processes(&["600", "601"]).await;
        // If the shell were still in its trap handler, a bare `return` would give a stale status.
        let check_command = "set -e; g() { true; return; }; g; test ! -e ran; /bin/echo $kept";
        assert_eq!(session.run_bash(check_command).await, "yes", "after {blocking_command}");
    }
}

#[tokio::test]
async fn timeout_returns_partial_output() {
    let session = TestSession::start().await;
    session.run_bash("kept=yes").await;
    let input = json!({"command": "echo early; sleep 600", "timeout_ms": 1500});
    let result = session.send_call(build_call("bash", &input)).await;
    assert_eq!(result.status, CallStatus::TimedOut);
    assert!(result.output.is_error);
    assert_contains(&get_text(&result), "early\n[command timed out after 1.5s");
    assert_eq!(session.run_bash("echo $kept").await, "yes");
}

#[tokio::test]
async fn shell_that_cannot_be_interrupted_is_killed() {
    let session = TestSession::start().await;
    let result = session.send_and_cancel(build_bash_call(">started; exec sleep 600")).await;
    assert_contains(&get_text(&result), "The shell has ended");
    assert_eq!(session.list_sleep_processes(), [""; 0]);
}

#[tokio::test]
async fn long_output_is_truncated_and_saved_to_a_file() {
    let session = TestSession::start().await;
    let output = session.run_bash("seq 100000").await;
    assert!(output.starts_with("1\n2\n") && output.ends_with("99999\n100000"));
    assert!(output.len() < 30_300);
    let (_, file_note) = output.split_once("Full output saved to: ").unwrap();
    let saved_path = file_note.split_whitespace().next().unwrap();
    let read_input = json!({"file_path": saved_path, "view_range": [50000, 50001]});
    assert_eq!(session.expect_success("read", read_input).await, "50000\n50001");
    let grep_output = session.expect_success("grep", json!({"pattern": "^77777$", "path": saved_path})).await;
    assert_eq!(grep_output, format!("{saved_path}:77777:77777"));
    let write_input = json!({"file_path": saved_path, "content": ""});
    assert_contains(&session.expect_error("write", write_input).await, "read-only");
    session.client.shutdown().await;
    assert!(!Path::new(saved_path).parent().unwrap().exists());
}

#[tokio::test]
async fn unbounded_output_uses_bounded_server_memory() {
    let session = TestSession::start().await;
    let output = session.run_bash("echo first; yes | head -c 300000000; echo last").await;
    assert!(output.starts_with("first\ny\n") && output.ends_with("y\nlast"));
    assert_contains(&output, "300000011 bytes of output");
    let input = json!({"command": "yes", "timeout_ms": 300});
    assert_contains(&session.expect_error("bash", input).await, "timed out");
    let peak_rss_kb = session.run_bash("awk '/VmHWM/ {print $2}' /proc/$PPID/status").await;
    assert!(peak_rss_kb.parse::<u32>().unwrap() < 40_000, "{peak_rss_kb} kB");
}

#[tokio::test]
async fn threads_have_separate_concurrent_shells() {
    let session = TestSession::start().await;
    session.run_bash("mkfifo meet; who=primary").await;
    let (output_a, output_b) = tokio::join!(
        session.run_bash_in_thread("a", "cat meet; echo who=$who; sleep 600 &"),
        session.run_bash_in_thread("b", "who=b; echo hello >meet; sleep 601 &"),
    );
    assert_eq!([output_a, output_b], ["hello\nwho=", ""]);
    session.wait_for_sleep_processes(&["600", "601"]).await;
    session.client.close_thread("a");
    session.wait_for_sleep_processes(&["601"]).await;
    assert_eq!(session.run_bash_in_thread("b", "echo $who").await, "b");
    assert_eq!(session.run_bash("echo $who").await, "primary");
}

#[tokio::test]
async fn orphan_processes_are_reaped() {
    let session = TestSession::start().await;
    let pid = session.run_bash("(sleep 0.05 & echo $!)").await;
    wait_until(|| !Path::new("/proc").join(&pid).exists()).await;
}

#[tokio::test]
async fn dropping_a_call_cancels_its_command() {
    let session = TestSession::start().await;
    tokio::select! {
        result = session.send_call(build_bash_call("sleep 600")) => panic!("{result:?}"),
        () = session.wait_for_sleep_processes(&["600"]) => {}
    }
    session.wait_for_sleep_processes(&[]).await;
    assert_eq!(session.run_bash("echo next").await, "next");
}
