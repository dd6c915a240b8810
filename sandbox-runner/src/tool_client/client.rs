//! The runner's handle to the tool server.

use std::collections::BTreeMap;
use std::io;
use std::mem::DropGuard;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tool_protocol::bash::get_timeout_extension;
use tool_protocol::{CallRequest, CallResult, McpStatus, SessionConfig};

use super::connection_task::{ClientCommand, ConnectionTask, ShellStates};
use super::endpoint::Endpoint;
use super::error::ToolClientError;
use super::tool_result::ToolResult;

/// The server ends every call within 300 s, unless it is a `bash` call that requests more. This timeout applies when
/// the server itself is unresponsive.
const CALL_TIMEOUT: Duration = Duration::from_secs(310);
/// A server that does not reply to a cancelled call within this time is disconnected.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

/// The client of one session's tool server. Clones share the server.
#[derive(Clone, Debug)]
pub struct ToolClient {
    commands: mpsc::UnboundedSender<ClientCommand>,
    failure: watch::Receiver<Option<ToolClientError>>,
    mcp_status: watch::Receiver<McpStatus>,
    shell_states: watch::Receiver<ShellStates>,
    next_call_id: Arc<AtomicU64>,
}

impl ToolClient {
    /// Runs `program serve-tools` as a child process, and restarts it whenever it exits.
    pub fn spawn(program: impl Into<PathBuf>) -> Self {
        Self::new(Endpoint::spawn_child_process(program.into()))
    }

    /// Listens at `socket` for a server that another process, such as the kubelet, starts and restarts.
    pub fn listen(socket: &Path) -> io::Result<Self> {
        Endpoint::listen(socket).map(Self::new)
    }

    fn new(endpoint: Endpoint) -> Self {
        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (failure_sender, failure) = watch::channel(None);
        let (mcp_status_sender, mcp_status) = watch::channel(McpStatus::default());
        let (shell_states_sender, shell_states) = watch::channel(ShellStates::new());
        let task = ConnectionTask::new(command_receiver, mcp_status_sender, shell_states_sender);
        tokio::spawn(task.run(endpoint, failure_sender));
        Self { commands, failure, mcp_status, shell_states, next_call_id: Arc::default() }
    }

    /// Sends the session's configuration, and returns the names of the custom tools that are known by then. Call it
    /// once, before any call.
    ///
    /// It waits for a server to connect. In a Pod, that includes the pull of the sandbox image.
    pub async fn configure(&self, mut config: SessionConfig) -> Result<Vec<String>, ToolClientError> {
        let root_paths = config.roots.iter_mut().flat_map(|root| [&mut root.path, &mut root.target]);
        for path in root_paths.chain([&mut config.workdir]) {
            *path = path::absolute(&path)
                .map_err(|error| ToolClientError::Configuration(format!("cannot make {path:?} absolute: {error}")))?;
        }
        let (reply_sender, reply) = oneshot::channel();
        self.send_command(ClientCommand::Configure(config, reply_sender));
        match reply.await {
            Ok(tool_names) => tool_names.map_err(ToolClientError::Configuration),
            Err(_) => Err(self.wait_for_failure().await),
        }
    }

    /// Runs one call. Every failure is returned as an error result.
    ///
    /// Dropping the future cancels the call, as `cancel` does, but does not wait for the server to stop it.
    pub async fn call_tool(&self, request: CallRequest, cancel: CancellationToken) -> ToolResult {
        if cancel.is_cancelled() {
            return CallResult::cancelled().into();
        }
        let call_id = self.next_call_id.fetch_add(1, Ordering::Relaxed);
        let timeout_result = CallResult::timed_out(format!("tool '{}' timed out", request.name));
        let extension = request.is_bash().then(|| get_timeout_extension(&request.input, Duration::MAX));
        let call_timeout = CALL_TIMEOUT.saturating_add(extension.unwrap_or_default());
        let (reply_sender, mut reply) = oneshot::channel();
        self.send_command(ClientCommand::Call(call_id, request, reply_sender));

        let cancel_guard = DropGuard::new(call_id, |call_id| self.send_command(ClientCommand::Cancel(call_id)));
        let reply_or_fallback = tokio::select! {
            reply = timeout(call_timeout, &mut reply) => reply.map_err(|_| timeout_result),
            () = cancel.cancelled() => Err(CallResult::cancelled()),
        };
        DropGuard::dismiss(cancel_guard);

        let reply = match reply_or_fallback {
            Ok(reply) => reply,
            Err(fallback_result) => {
                // The server's own result is preferred, because it includes the output so far.
                self.send_command(ClientCommand::Cancel(call_id));
                let Ok(reply) = timeout(CANCEL_TIMEOUT, reply).await else {
                    self.send_command(ClientCommand::DisconnectIfPending(call_id));
                    return fallback_result.into();
                };
                reply
            }
        };
        match reply {
            Ok(result) => result,
            Err(_) => CallResult::interrupted(self.wait_for_failure().await.to_string()).into(),
        }
    }

    /// Whether an MCP server has reported the tool `name`, or may have it because its tools are still unknown.
    pub fn may_serve_mcp_tool(&self, name: &str) -> bool {
        let status = self.mcp_status.borrow();
        status.discovered_tools.contains(name) || !status.unlisted_servers.is_empty()
    }

    /// Returns a message for each MCP server or tool that cannot be used, keyed by that server or tool.
    pub fn list_mcp_failures(&self) -> BTreeMap<String, String> {
        self.mcp_status.borrow().failures.clone()
    }

    /// Returns the receiver of the shells' states, which is closed once no further call can run.
    pub fn watch_shell_states(&self) -> watch::Receiver<ShellStates> {
        self.shell_states.clone()
    }

    /// Kills a thread's shell and every process that it started.
    pub fn close_thread(&self, thread_id: &str) {
        self.send_command(ClientCommand::CloseThread(thread_id.to_owned()));
    }

    /// Resolves when no further call can run, which is also the case after [`Self::shutdown`].
    pub async fn wait_for_failure(&self) -> ToolClientError {
        let mut receiver = self.failure.clone();
        let failure = receiver.wait_for(Option::is_some).await.ok().and_then(|failure| failure.clone());
        failure.unwrap_or_else(|| ToolClientError::Unavailable("it was shut down".into()))
    }

    /// Stops the server and every process that the tools started.
    pub async fn shutdown(&self) {
        self.send_command(ClientCommand::Shutdown);
        self.wait_for_failure().await;
    }

    fn send_command(&self, command: ClientCommand) {
        // If the connection task has exited, the command is dropped, and its caller sees a closed reply channel.
        let _ = self.commands.send(command);
    }
}
