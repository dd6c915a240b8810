//! The tool server's process lifecycle: as a child process, and as PID 1 of a namespace that simulates its container.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{assert_matches, fs};

use runner_protocol::SHELL_INIT_VARIABLE;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};
use tool_protocol::{CallStatus, SessionConfig};

use crate::fixture::{
    RUNNER_BINARY, TestSession, assert_contains, build_bash_call, create_temp_dir, encode_frame, get_text, wait_until,
    with_timeout,
};
use crate::tool_client::{ToolClient, ToolClientError};

const START_DAEMONS: &str = "sleep 600 & (setsid sh -c 'trap \"\" TERM HUP; sleep 601 &' &)";

fn build_server_command(socket: &Path) -> Command {
    let mut command = Command::new(RUNNER_BINARY);
    command.args(["serve-tools", "--socket"]).arg(socket);
    command
}

/// Starts the server as PID 1 of a new namespace, as a user with no capabilities. Killing the returned process kills
/// every process in the namespace.
fn start_container(socket: &Path) -> Child {
    let unshare_flags = "--user --map-user=1000 --pid --kill-child --mount-proc";
    let mut command = Command::new("unshare");
    command.args(unshare_flags.split(' '));
    command.args([RUNNER_BINARY, "serve-tools", "--socket"]).arg(socket);
    command.kill_on_drop(true).spawn().unwrap()
}

/// Returns the session, its container and the path of its socket.
async fn start_container_session() -> (TestSession, Child, PathBuf) {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let container = start_container(&socket);
    let session = TestSession::start_with_client(ToolClient::listen(&socket).unwrap(), temp_dir, |_, _| {}).await;
    (session, container, socket)
}

#[tokio::test]
async fn shutdown_kills_every_process() {
    let session = TestSession::start().await;
    session.run_bash(START_DAEMONS).await;
    session.wait_for_sleep_processes(&["600", "601"]).await;
    with_timeout(session.client.shutdown()).await;
    assert_eq!(session.list_sleep_processes(), [""; 0]);
    assert_contains(&session.run_failing_bash("true").await, "shut down");
}

#[tokio::test]
async fn killed_server_leaves_no_process_and_is_replaced() {
    let session = TestSession::start().await;
    session.run_bash_in_thread("other", "cd /").await;
    session.run_bash(START_DAEMONS).await;
    session.wait_for_sleep_processes(&["600", "601"]).await;
    assert_eq!(session.run_bash("kill $PPID; kill -STOP $PPID; echo on").await, "on");
    let result = session.send_call(build_bash_call("kill -9 $PPID; sleep 602")).await;
    assert_eq!(result.status, CallStatus::Interrupted);
    assert_contains(&get_text(&result), "out of memory");
    assert!(session.run_bash("echo again").await.starts_with("again\n[This is a new shell"));
    assert_eq!(session.list_sleep_processes(), [""; 0]);
    assert!(session.run_bash_in_thread("other", "pwd").await.starts_with("/\n[This is a new shell"));
    assert_eq!(session.run_bash_in_thread("other", "pwd").await, "/");
}

#[tokio::test]
async fn error_names_a_server_that_cannot_start() {
    for program in ["/no/such/runner", "false"] {
        let client = ToolClient::spawn(program);
        let config = SessionConfig { workdir: "/".into(), ..SessionConfig::default() };
        let error = with_timeout(client.configure(config)).await.unwrap_err();
        assert_matches!(error, ToolClientError::Unavailable(_));
        assert_contains(&error.to_string(), "serve-tools` did not start");
    }
}

#[tokio::test]
async fn tools_inherit_the_environment_without_credentials_or_relative_paths() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let environment = [
        ("ANTHROPIC_API_KEY", "dummy"),
        ("anthropic_other", "dummy"),
        ("SANDBOX_RUNNER_TOOLS", "dummy"),
        ("NO_PROXY", "kept"),
        ("EDITOR", "vim"),
        ("VISUAL", "kept"),
        ("SANDBOX_RUNNER_USER_VARIABLES", "NO_PROXY VISUAL"),
        ("PATH", ":/usr/bin:.:bin:/bin"),
        ("LD_LIBRARY_PATH", "lib:"),
        ("LD_PRELOAD", "./a.so libc.so.6"),
    ];
    let mut server = build_server_command(&socket).env_clear().envs(environment).spawn().unwrap();
    let session = TestSession::start_with_client(ToolClient::listen(&socket).unwrap(), temp_dir, |_, _| {}).await;
    let actual = session.run_bash("env | grep -Ev '^(PWD|SHLVL|_|OLDPWD)=' | sort | xargs").await;
    let expected = "EDITOR=true GIT_EDITOR=true GIT_TERMINAL_PROMPT=0 HISTFILE= LD_PRELOAD=libc.so.6 NO_PROXY=kept \
                    PATH=/usr/bin:/bin TERM=dumb VISUAL=kept";
    assert_eq!(actual, expected);
    session.client.shutdown().await;
    assert!(with_timeout(server.wait()).await.unwrap().success());
}

#[tokio::test]
async fn only_an_installed_editor_is_wrapped_and_it_cannot_read_keys_from_stderr() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    std::os::unix::fs::symlink("/bin/readlink", temp_dir.path().join("vim")).unwrap();
    let mut server = build_server_command(&socket).env("PATH", temp_dir.path()).spawn().unwrap();
    let session = TestSession::start_with_client(ToolClient::listen(&socket).unwrap(), temp_dir, |_, _| {}).await;
    assert_eq!(session.run_bash("vim /proc/self/fd/2; command -v vi || echo absent").await, "/dev/null\nabsent");
    session.client.shutdown().await;
    assert!(with_timeout(server.wait()).await.unwrap().success());
}

#[tokio::test]
async fn each_shell_sources_the_init_file_and_survives_it() {
    let temp_dir = create_temp_dir();
    let (socket, init_file) = (temp_dir.path().join("tools.sock"), temp_dir.path().join("init"));
    fs::write(&init_file, "export A=profile B=profile; greet() { echo hello; }; echo note; set -e; exit 1").unwrap();
    let mut server = build_server_command(&socket).env(SHELL_INIT_VARIABLE, &init_file).spawn().unwrap();
    let session = TestSession::start_with_client(ToolClient::listen(&socket).unwrap(), temp_dir, |_, _| {}).await;
    assert_eq!(session.run_bash("false; greet; A=agent").await, "note\nhello");

    // Only the agent's change is restored, so the new value of the other variable applies.
    fs::write(&init_file, "export A=new B=new").unwrap();
    session.run_failing_bash("kill -9 $$").await;
    assert!(session.run_bash("echo $A $B").await.starts_with("agent new\n"));

    fs::write(&init_file, "exec true").unwrap();
    assert_contains(&session.run_bash_in_thread("other", "echo on").await, "on\n[The profile scripts ended the shell");
    session.client.shutdown().await;
    assert!(with_timeout(server.wait()).await.unwrap().success());
}

#[tokio::test]
async fn file_tools_expand_the_home_directory() {
    let temp_dir = create_temp_dir();
    let (socket, home) = (temp_dir.path().join("tools.sock"), temp_dir.path().join("work/home"));
    let mut server = build_server_command(&socket).env("HOME", &home).spawn().unwrap();
    let session = TestSession::start_with_client(ToolClient::listen(&socket).unwrap(), temp_dir, |_, _| {}).await;
    for path in ["~/a", "$HOME/b", "~c", "./~/d"] {
        session.expect_success("write", json!({"file_path": path, "content": ""})).await;
    }
    assert_eq!(session.run_bash("find . -type f | LC_ALL=C sort | xargs").await, "./home/a ./home/b ./~/d ./~c");
    let output = session.expect_success("glob", json!({"pattern": "a", "path": "~"})).await;
    assert_eq!(session.expect_success("glob", json!({"pattern": "~/a", "path": "unused"})).await, output);
    assert_eq!(Path::new(&output), home.join("a"));
    session.client.shutdown().await;
    assert!(with_timeout(server.wait()).await.unwrap().success());
}

/// It runs in a container because permissions do not apply to root, who may be running the tests.
#[tokio::test]
async fn file_tools_have_the_write_permissions_of_bash() {
    let (session, _container, _) = start_container_session().await;
    session.run_bash("printf old >f; chmod 444 f; mkdir d; printf old >d/f; chmod 555 d").await;
    let build_input =
        |path: &str| json!({"file_path": path, "content": "new", "old_string": "old", "new_string": "new"});
    for tool_name in ["edit", "write"] {
        let output = session.expect_error(tool_name, build_input("f")).await;
        assert_contains(&output, "permission denied");
        assert_contains(&output, "chmod");
        session.expect_success(tool_name, build_input("d/f")).await;
    }
    assert_eq!(session.run_bash("chmod 755 d; cat f d/f").await, "oldnew");
}

#[tokio::test]
async fn image_without_bash_fails_only_the_bash_tool() {
    let temp_dir = create_temp_dir();
    let root = temp_dir.path().to_owned();
    fs::copy(RUNNER_BINARY, root.join("runner")).unwrap();
    let client = ToolClient::listen(&root.join("tools.sock")).unwrap();
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--root"]).arg(&root);
    command.args(["/runner", "serve-tools", "--socket", "/tools.sock"]);
    let mut server = command.spawn().unwrap();
    let session = TestSession::start_with_client(client, temp_dir, |_, config| config.workdir = "/work".into()).await;
    assert_contains(&session.run_failing_bash("true").await, "/bin/bash: No such file");
    session.write_file("f", "hit");
    assert_eq!(session.expect_success("grep", json!({"pattern": "hit"})).await, "/work/f:1:hit");
    session.client.shutdown().await;
    assert!(with_timeout(server.wait()).await.unwrap().success());
}

#[tokio::test]
async fn commands_cannot_inspect_kill_or_replace_a_pid_1_server() {
    let (session, mut container, socket) = start_container_session().await;
    assert_eq!(session.run_bash("echo $PPID").await, "1");
    assert_contains(&session.run_failing_bash("cat /proc/1/environ").await, "Permission denied");
    assert_contains(&session.run_failing_bash("ls -L /proc/1/fd/0").await, "Permission denied");
    session.run_bash("for s in HUP INT QUIT TERM STOP KILL SEGV ABRT CHLD; do kill -$s 1; done").await;
    let mut second_connection = UnixStream::connect(&socket).await.unwrap();
    second_connection.write_all(&encode_frame(json!("Ready"))).await.unwrap();
    assert_eq!(session.run_bash("echo served").await, "served");
    assert_eq!(session.run_bash("cat /proc/self/oom_score_adj").await, "1000");
    assert_contains(&session.run_failing_bash("sh -c 'kill -9 $$'").await, "ran out of memory");
    session.client.shutdown().await;
    assert!(with_timeout(container.wait()).await.unwrap().success());
}

#[tokio::test]
async fn calls_wait_for_a_killed_container_to_restart() {
    let (session, mut container, socket) = start_container_session().await;
    let kill_container = async {
        session.wait_for_sleep_processes(&["600"]).await;
        container.kill().await.unwrap();
    };
    let (error_text, ()) = tokio::join!(session.run_failing_bash("echo once >>log; sleep 600"), kill_container);
    assert_contains(&error_text, "ran out of memory");

    session.write_file("started", "");
    let cancelled_result = session.send_and_cancel(build_bash_call("echo never >>log")).await;
    assert_eq!(cancelled_result.status, CallStatus::Interrupted);
    let (log, _restarted_container) = tokio::join!(session.run_bash("cat log"), async { start_container(&socket) });
    assert_eq!(log, "once");
}

#[tokio::test]
async fn client_fails_if_the_container_does_not_restart() {
    let (session, mut container, socket) = start_container_session().await;
    container.kill().await.unwrap();
    tokio::time::pause();
    assert_contains(&session.client.wait_for_failure().await.to_string(), "did not reconnect within 60s");
    tokio::time::resume();
    assert!(with_timeout(start_container(&socket).wait()).await.unwrap().success());
}

#[tokio::test]
async fn runner_disconnect_kills_commands_and_a_new_runner_can_connect() {
    let session = TestSession::start().await;
    let socket = session.temp_dir.path().join("tools.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let mut container = start_container(&socket);
    let (mut runner, _) = with_timeout(listener.accept()).await.unwrap();
    let config = SessionConfig { workdir: session.workdir.clone(), ..SessionConfig::default() };
    let call = build_bash_call(&format!("kill 1; {START_DAEMONS}; sleep 602"));
    let requests = [json!({"Configure": config}), json!({"Call": [1, call]})];
    runner.write_all(&requests.map(encode_frame).concat()).await.unwrap();
    session.wait_for_sleep_processes(&["600", "601", "602"]).await;
    drop((listener, runner));
    session.wait_for_sleep_processes(&[]).await;

    let new_client = ToolClient::listen(&socket).unwrap();
    with_timeout(new_client.configure(config)).await.unwrap();
    new_client.shutdown().await;
    assert!(with_timeout(container.wait()).await.unwrap().success());
}

#[tokio::test]
async fn sigterm_stops_a_server_that_has_no_runner() {
    let temp_dir = create_temp_dir();
    let socket = temp_dir.path().join("tools.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    let mut server = build_server_command(&socket).stdin(Stdio::null()).spawn().unwrap();
    drop((with_timeout(listener.accept()).await.unwrap(), listener));
    let pid = Pid::from_raw(server.id().unwrap() as i32).unwrap();
    // The signal is repeated, because the server ignores one that arrives before it has detected the disconnect.
    wait_until(|| {
        kill_process(pid, Signal::TERM).unwrap();
        server.try_wait().unwrap().is_some()
    })
    .await;
    assert!(server.wait().await.unwrap().success());
}
