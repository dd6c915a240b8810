//! The messages between the runner and the tool server.
//!
//! The server sends [`Reply::Ready`] first. The runner then sends [`Request::Configure`] once, followed by calls.
//! The server replies to the calls in any order.
//!
//! The server holds back a large result and sends [`Reply::ResultReady`] instead, so that the runner can wait until it
//! has memory for that result and still receive the other replies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use runner_protocol::{CustomTools, ResourceLimits};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::bash::ShellState;
use crate::tool_output::ToolOutput;

/// Matches a reply to its call. The runner assigns it.
pub type CallId = u64;

/// Identifies a thread of the session. `None` is the primary thread.
pub type ThreadId = Option<String>;

/// A message from the runner to the tool server.
#[derive(Debug, Deserialize, Serialize)]
pub enum Request {
    Configure(SessionConfig),
    Call(CallId, CallRequest),
    /// Stops a running call. The server still replies to the call.
    Cancel(CallId),
    /// Requests the result that [`Reply::ResultReady`] announced.
    SendResult(CallId),
    /// Kills the shell of the thread with this ID, and every process that the shell started.
    CloseThread(String),
    /// The server kills every tool process, closes the socket and exits.
    Shutdown,
}

/// A message from the tool server to the runner.
#[derive(Debug, Deserialize, Serialize)]
pub enum Reply {
    Ready,
    /// The names of the custom tools that are known so far, or why the configuration cannot be applied.
    Configured(Result<Vec<String>, String>),
    #[serde(rename = "Answer")]
    CallResult(CallId, CallResult),
    /// The call's result has this many bytes. It is held until [`Request::SendResult`] or [`Request::Cancel`].
    ResultReady(CallId, usize),
    /// Sent whenever the status changes, before any reply that depends on the change.
    McpStatus(McpStatus),
    /// Sent when a command has changed the state of the thread's shell. `None` follows a restart.
    ShellState(ThreadId, Option<ShellState>),
}

/// What the tool server knows about the session's MCP servers.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct McpStatus {
    /// The tools that the servers without a declared `tools` list have reported.
    pub discovered_tools: BTreeSet<String>,
    /// The servers whose tools are unknown, so that any custom tool may be one of theirs.
    pub unlisted_servers: BTreeSet<String>,
    /// A message for each server or tool that cannot be used, keyed by a description of that server or tool.
    pub failures: BTreeMap<String, String>,
}

/// The directories and custom tools of one session.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct SessionConfig {
    /// The initial working directory of each shell, and the base of relative paths.
    pub workdir: PathBuf,
    /// The directories besides `workdir` that the file tools may access. They need not exist yet.
    pub roots: Vec<Root>,
    pub custom_tools: CustomTools,
    /// The limit of a `bash` call's timeout. `None` means [`DEFAULT_MAX_TIMEOUT`](crate::bash::DEFAULT_MAX_TIMEOUT).
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_bash_timeout: Option<Duration>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub limits: ResourceLimits,
    /// The state of the shells that ended with an earlier tool server.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shell_states: Vec<(ThreadId, ShellState)>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A directory that the file tools may access. Where roots are nested, the innermost one applies.
///
/// If `/` is a root, the file tools reach whatever bash can reach, and follow every symlink.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Root {
    /// The path that the agent uses.
    pub path: PathBuf,
    /// The directory that `path` refers to, which is usually `path` itself.
    pub target: PathBuf,
    pub read_only: bool,
}

/// One tool call.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CallRequest {
    pub name: String,
    pub input: Box<RawValue>,
    /// Custom tools have a separate namespace: a custom tool named `bash` is not the built-in shell.
    #[serde(rename = "custom")]
    pub is_custom: bool,
    /// Each thread has its own shell.
    #[serde(rename = "thread")]
    pub thread_id: ThreadId,
}

impl CallRequest {
    /// Whether this is a call of the built-in `bash` tool.
    pub fn is_bash(&self) -> bool {
        !self.is_custom && self.name == "bash"
    }
}

/// The result of a [`CallRequest`].
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CallResult {
    pub output: ToolOutput,
    #[serde(rename = "ending")]
    pub status: CallStatus,
}

/// Whether a call ran to completion. [`ToolOutput::is_error`] says whether it succeeded.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum CallStatus {
    Completed,
    TimedOut,
    /// The call was cancelled, or the process that ran it exited.
    Interrupted,
}

impl CallResult {
    /// An error result for a call that was rejected, or that ran to completion and failed.
    pub fn failed(message: impl Into<String>) -> Self {
        Self { output: ToolOutput::error(message), status: CallStatus::Completed }
    }

    /// An error result for a call that exceeded its timeout.
    pub fn timed_out(message: impl Into<String>) -> Self {
        Self { output: ToolOutput::error(message), status: CallStatus::TimedOut }
    }

    /// An error result for a call that did not run to completion.
    pub fn interrupted(message: impl Into<String>) -> Self {
        Self { output: ToolOutput::error(message), status: CallStatus::Interrupted }
    }

    /// The error result for a cancelled call that has no output to report.
    pub fn cancelled() -> Self {
        Self::interrupted("The call was stopped, and may have done part or all of its work.")
    }
}

impl From<ToolOutput> for CallResult {
    fn from(output: ToolOutput) -> Self {
        Self { output, status: CallStatus::Completed }
    }
}
