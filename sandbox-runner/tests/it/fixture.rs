//! A configured tool server in a temporary directory, and helpers to call it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use agents_api::Block;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tool_protocol::{CallRequest, SessionConfig};

use crate::tool_client::{ToolClient, ToolResult};

pub const RUNNER_BINARY: &str = env!("CARGO_BIN_EXE_sandbox-runner");
/// Far longer than any step takes on a busy machine, and far shorter than the `sleep 600` in the tests.
const TEST_TIMEOUT: Duration = Duration::from_secs(90);

pub struct TestSession {
    pub client: ToolClient,
    pub temp_dir: TempDir,
    /// The subdirectory `work` of `temp_dir`.
    pub workdir: PathBuf,
    pub custom_tool_names: Vec<String>,
}

impl TestSession {
    pub async fn start() -> Self {
        Self::start_with_config(|_, _| {}).await
    }

    /// `edit_config` also receives the path of the temporary directory.
    pub async fn start_with_config(edit_config: impl FnOnce(&Path, &mut SessionConfig)) -> Self {
        Self::start_with_client(ToolClient::spawn(RUNNER_BINARY), create_temp_dir(), edit_config).await
    }

    pub async fn start_with_client(
        client: ToolClient,
        temp_dir: TempDir,
        edit_config: impl FnOnce(&Path, &mut SessionConfig),
    ) -> Self {
        let workdir = temp_dir.path().join("work");
        fs::create_dir(&workdir).unwrap();
        let mut config = SessionConfig { workdir: workdir.clone(), ..SessionConfig::default() };
        edit_config(temp_dir.path(), &mut config);
        let custom_tool_names = with_timeout(client.configure(config)).await.unwrap();
        Self { client, temp_dir, workdir, custom_tool_names }
    }

    pub async fn send_call(&self, call: CallRequest) -> ToolResult {
        with_timeout(self.client.call_tool(call, CancellationToken::new())).await
    }

    /// Sends `call`, and cancels it once the file `started` exists.
    pub async fn send_and_cancel(&self, call: CallRequest) -> ToolResult {
        let cancel = CancellationToken::new();
        let cancel_when_started = async {
            self.wait_for_file("started").await;
            cancel.cancel();
        };
        let (result, ()) = tokio::join!(with_timeout(self.client.call_tool(call, cancel.clone())), cancel_when_started);
        fs::remove_file(self.workdir.join("started")).unwrap();
        result
    }

    /// Calls a built-in tool, asserts that it succeeds, and returns its text.
    pub async fn expect_success(&self, tool_name: &str, input: Value) -> String {
        let result = self.send_call(build_call(tool_name, &input)).await;
        assert!(!result.output.is_error, "{input}: {result:?}");
        get_text(&result)
    }

    /// Calls a built-in tool, asserts that it fails, and returns its text.
    pub async fn expect_error(&self, tool_name: &str, input: Value) -> String {
        let result = self.send_call(build_call(tool_name, &input)).await;
        assert!(result.output.is_error, "{input}: {result:?}");
        get_text(&result)
    }

    pub async fn run_bash(&self, command: &str) -> String {
        self.expect_success("bash", json!({"command": command})).await
    }

    pub async fn run_failing_bash(&self, command: &str) -> String {
        self.expect_error("bash", json!({"command": command})).await
    }

    pub async fn run_bash_in_thread(&self, thread_id: &str, command: &str) -> String {
        get_text(&self.send_call(CallRequest { thread_id: Some(thread_id.into()), ..build_bash_call(command) }).await)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.workdir.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.workdir.join(name)).unwrap()
    }

    pub async fn wait_for_file(&self, name: &str) {
        wait_until(|| self.workdir.join(name).exists()).await;
    }

    /// Returns the argument of each `sleep` process that runs in the workdir, sorted. The tests give each such process
    /// a distinct duration to identify it.
    pub fn list_sleep_processes(&self) -> Vec<String> {
        let mut arguments: Vec<_> = fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|process| fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(&self.workdir)))
            .filter_map(|process| fs::read_to_string(process.join("cmdline")).ok())
            .filter_map(|command_line| Some(command_line.strip_prefix("sleep\0")?.replace('\0', "")))
            .collect();
        arguments.sort();
        arguments
    }

    pub async fn wait_for_sleep_processes(&self, expected: &[&str]) {
        wait_until(|| self.list_sleep_processes() == expected).await;
    }
}

/// The directory's path contains no symlink, so it equals what `pwd` and `/proc` report.
pub fn create_temp_dir() -> TempDir {
    TempDir::new_in(fs::canonicalize(env::temp_dir()).unwrap()).unwrap()
}

pub fn build_call(tool_name: &str, input: &Value) -> CallRequest {
    CallRequest { name: tool_name.into(), input: to_raw_value(input).unwrap(), is_custom: false, thread_id: None }
}

pub fn build_bash_call(command: &str) -> CallRequest {
    build_call("bash", &json!({"command": command}))
}

/// Encodes a frame independently of `tool_protocol::framing`, so that the tests also pin the wire format.
pub fn encode_frame(message: Value) -> Vec<u8> {
    let body = message.to_string();
    [&(body.len() as u32).to_be_bytes(), body.as_bytes()].concat()
}

pub fn get_text(result: &ToolResult) -> String {
    match &result.output.content[..] {
        [Block::Text { text }] => text.clone(),
        blocks => panic!("expected one text block, got {blocks:?}"),
    }
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{text:?} does not contain {expected:?}");
}

pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    timeout(TEST_TIMEOUT, future).await.expect("the step exceeded TEST_TIMEOUT")
}

pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    with_timeout(async {
        while !condition() {
            sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
