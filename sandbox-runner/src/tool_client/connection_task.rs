//! The task behind a `ToolClient`. It keeps a tool server connected, and matches the server's replies to calls.
//!
//! A call is sent at most once. If the connection is lost before the reply, the call gets an error result.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};
use tool_protocol::bash::{MAX_STATE_BYTES, ShellState};
use tool_protocol::framing::{encode_frame, write_frames};
use tool_protocol::notes::describe_memory_limit;
use tool_protocol::{CallId, CallRequest, CallResult, McpStatus, Reply, Request, SessionConfig, ThreadId};

use super::endpoint::{Connection, Endpoint};
use super::error::ToolClientError;
use super::mcp_status::merge_mcp_status;
use super::result_budget::{Reservation, ResultBudget};
use super::tool_result::ToolResult;

/// Covers the kubelet's first restart delays: 0 s, 10 s, 20 s and 40 s.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// The task fails once this many servers have disconnected without replying to the configuration.
const MAX_CONFIGURE_ATTEMPTS: u32 = 3;
/// Bounds the memory that a faulty server can occupy with shell states.
const MAX_SHELL_STATE_COUNT: usize = 64;
const MAX_THREAD_ID_BYTES: usize = 256;

/// Linux ignores a SIGKILL that a container's process sends to its process 1, but gVisor delivers it.
const SERVER_LOST_MESSAGE: &str = "The sandbox ended during this call: either it ran out of memory, or a \
    command killed its process 1. The call may have done part or all of its work. Files are kept, but \
    background processes have ended, and the next command starts a new shell.";

/// The latest state of each thread's shell.
pub type ShellStates = BTreeMap<ThreadId, ShellState>;

/// Receives the names of the custom tools, or the server's error message.
type ConfigureReplySender = oneshot::Sender<Result<Vec<String>, String>>;

/// A message from a `ToolClient` to its task.
pub enum ClientCommand {
    Configure(SessionConfig, ConfigureReplySender),
    Call(CallId, CallRequest, oneshot::Sender<ToolResult>),
    Cancel(CallId),
    /// Drops the connection, so that the server is replaced, if the server has not replied to this call.
    DisconnectIfPending(CallId),
    CloseThread(String),
    Shutdown,
}

/// Why the task stopped using a connection.
enum Disconnect {
    Lost { cause: String },
    Shutdown,
}

/// Why the task cannot get a working connection.
#[derive(Debug, thiserror::Error)]
enum ConnectError {
    #[error(transparent)]
    Endpoint(io::Error),
    #[error("it exited, most likely out of memory, and did not reconnect within {0:?}")]
    ReconnectTimeout(Duration),
    #[error("it disconnected {MAX_CONFIGURE_ATTEMPTS} times while it was being configured: {cause}")]
    ConfigureAttemptsExhausted { cause: String },
}

/// A call that was sent to the server and has no reply yet.
struct PendingCall {
    reply_sender: oneshot::Sender<ToolResult>,
    transfer: ResultTransfer,
}

/// The progress of receiving a large result. A small result arrives without an announcement.
enum ResultTransfer {
    NotAnnounced,
    AwaitingBudget,
    Requested(Reservation),
}

pub struct ConnectionTask {
    commands: mpsc::UnboundedReceiver<ClientCommand>,
    /// The commands that arrived while no server was connected.
    backlog: VecDeque<ClientCommand>,
    /// Kept so that it can be sent again to each replacement server.
    config: Option<SessionConfig>,
    /// Set until a server has replied to `config`.
    configure_reply_sender: Option<ConfigureReplySender>,
    pending_calls: HashMap<CallId, PendingCall>,
    result_budget: ResultBudget,
    /// One future for each announced result that waits for `result_budget`.
    pending_reservations: FuturesUnordered<BoxFuture<'static, (CallId, Reservation)>>,
    mcp_status: watch::Sender<McpStatus>,
    /// Sent to each replacement server, which restores them.
    shell_states: watch::Sender<ShellStates>,
}

impl ConnectionTask {
    pub fn new(
        commands: mpsc::UnboundedReceiver<ClientCommand>,
        mcp_status: watch::Sender<McpStatus>,
        shell_states: watch::Sender<ShellStates>,
    ) -> Self {
        Self {
            commands,
            backlog: VecDeque::new(),
            config: None,
            configure_reply_sender: None,
            pending_calls: HashMap::new(),
            result_budget: ResultBudget::new(),
            pending_reservations: FuturesUnordered::new(),
            mcp_status,
            shell_states,
        }
    }

    /// Runs until shutdown or a permanent failure. A failure is published through `failure_sender`.
    pub async fn run(mut self, mut endpoint: Endpoint, failure_sender: watch::Sender<Option<ToolClientError>>) {
        let result = self.serve_connections(&mut endpoint).await;
        endpoint.close().await;
        failure_sender.send_replace(result.err().map(|error| ToolClientError::Unavailable(error.to_string())));
    }

    async fn serve_connections(&mut self, endpoint: &mut Endpoint) -> Result<(), ConnectError> {
        // The first connection has no timeout: it waits for an image pull, which only the Pod's supervisor can monitor.
        let mut connect_timeout = Duration::MAX;
        let mut failed_configure_count = 0;
        while let Some(connection) = self.wait_for_connection(endpoint, connect_timeout).await? {
            let Disconnect::Lost { cause } = self.serve_connection(connection).await else {
                break;
            };
            tracing::warn!(cause, calls = self.pending_calls.len(), "lost the connection to the tool server");
            failed_configure_count += u32::from(self.configure_reply_sender.is_some());
            if failed_configure_count == MAX_CONFIGURE_ATTEMPTS {
                return Err(ConnectError::ConfigureAttemptsExhausted { cause });
            }
            self.fail_pending_calls();
            connect_timeout = RECONNECT_TIMEOUT;
        }
        Ok(())
    }

    fn fail_pending_calls(&mut self) {
        let memory_limit = self.config.as_ref().and_then(|config| describe_memory_limit(&config.limits));
        let message = match memory_limit {
            Some(memory_limit) => format!("{SERVER_LOST_MESSAGE} {memory_limit}"),
            None => SERVER_LOST_MESSAGE.to_owned(),
        };
        self.pending_reservations.clear();
        for (_, call) in self.pending_calls.drain() {
            let _ = call.reply_sender.send(CallResult::interrupted(&message).into());
        }
    }

    /// Queues commands until a server connects. Returns `None` if the client shuts down first.
    async fn wait_for_connection(
        &mut self,
        endpoint: &mut Endpoint,
        connect_timeout: Duration,
    ) -> Result<Option<Connection>, ConnectError> {
        let mut connect = pin!(timeout(connect_timeout, endpoint.connect()));
        loop {
            tokio::select! {
                result = &mut connect => {
                    let connection = result.map_err(|_| ConnectError::ReconnectTimeout(connect_timeout))?;
                    return connection.map(Some).map_err(ConnectError::Endpoint);
                }
                command = self.commands.recv() => match command {
                    None | Some(ClientCommand::Shutdown) => return Ok(None),
                    Some(ClientCommand::Cancel(call_id)) => self.cancel_queued_call(call_id),
                    Some(command) => self.backlog.push_back(command),
                },
            }
        }
    }

    fn cancel_queued_call(&mut self, call_id: CallId) {
        let index =
            self.backlog.iter().position(|command| matches!(command, ClientCommand::Call(id, ..) if *id == call_id));
        if let Some(ClientCommand::Call(.., reply_sender)) = index.and_then(|index| self.backlog.remove(index)) {
            let _ = reply_sender.send(CallResult::cancelled().into());
        }
    }

    async fn serve_connection(&mut self, Connection { mut replies, writer }: Connection) -> Disconnect {
        let (frame_sender, frame_receiver) = mpsc::unbounded_channel();
        let requests = RequestSender(frame_sender);
        let mut write_loop = pin!(write_frames(writer, frame_receiver));
        self.send_config(&requests);
        loop {
            let command = match self.backlog.pop_front() {
                Some(command) => command,
                None => tokio::select! {
                    // The socket is checked first, so that no call is sent to a server that has already closed it.
                    biased;
                    reply = replies.next() => match reply {
                        Some(Ok(reply)) => {
                            self.handle_reply(reply);
                            continue;
                        }
                        Some(Err(error)) => return Disconnect::Lost { cause: error.kind().to_string() },
                        None => return Disconnect::Lost { cause: "the server closed the socket".into() },
                    },
                    Err(error) = &mut write_loop => return Disconnect::Lost { cause: error.to_string() },
                    Some((call_id, reservation)) = self.pending_reservations.next() => {
                        if let Some(call) = self.pending_calls.get_mut(&call_id) {
                            call.transfer = ResultTransfer::Requested(reservation);
                            requests.send_control(&Request::SendResult(call_id));
                        }
                        continue;
                    }
                    command = self.commands.recv() => command.unwrap_or(ClientCommand::Shutdown),
                },
            };
            match self.handle_command(command, &requests) {
                ControlFlow::Continue(()) => {}
                ControlFlow::Break(Disconnect::Shutdown) => break,
                ControlFlow::Break(lost) => return lost,
            }
        }
        // The server closes the socket after it has killed the tools' processes.
        requests.send_control(&Request::Shutdown);
        tokio::select! {
            () = async { while let Some(Ok(_)) = replies.next().await {} } => {}
            _ = write_loop => {}
            () = sleep(SHUTDOWN_TIMEOUT) => {}
        }
        Disconnect::Shutdown
    }

    fn handle_command(&mut self, command: ClientCommand, requests: &RequestSender) -> ControlFlow<Disconnect> {
        match command {
            ClientCommand::Configure(config, reply_sender) => {
                self.shell_states.send_replace(config.shell_states.iter().cloned().collect());
                self.config = Some(config);
                self.configure_reply_sender = Some(reply_sender);
                self.send_config(requests);
            }
            ClientCommand::Call(call_id, request, reply_sender) => {
                match requests.send(&Request::Call(call_id, request)) {
                    Ok(()) => {
                        let call = PendingCall { reply_sender, transfer: ResultTransfer::NotAnnounced };
                        self.pending_calls.insert(call_id, call);
                    }
                    Err(error) => {
                        let _ =
                            reply_sender.send(CallResult::failed(format!("the input is too large: {error}")).into());
                    }
                }
            }
            ClientCommand::Cancel(call_id) => requests.send_control(&Request::Cancel(call_id)),
            ClientCommand::DisconnectIfPending(call_id) => {
                if self.pending_calls.contains_key(&call_id) {
                    let cause = format!("the server did not reply to cancelled call {call_id}");
                    return ControlFlow::Break(Disconnect::Lost { cause });
                }
            }
            ClientCommand::CloseThread(thread_id) => {
                self.set_shell_state(Some(thread_id.clone()), None);
                requests.send_control(&Request::CloseThread(thread_id));
            }
            ClientCommand::Shutdown => return ControlFlow::Break(Disconnect::Shutdown),
        }
        ControlFlow::Continue(())
    }

    fn send_config(&mut self, requests: &RequestSender) {
        let Some(config) = self.config.clone() else { return };
        let shell_states = Vec::from_iter(self.shell_states.borrow().clone());
        if let Err(error) = requests.send(&Request::Configure(SessionConfig { shell_states, ..config })) {
            self.handle_reply(Reply::Configured(Err(error.to_string())));
        }
    }

    /// Forgets the thread's state if `state` is `None` or exceeds a limit.
    fn set_shell_state(&self, thread_id: ThreadId, state: Option<ShellState>) {
        self.shell_states.send_modify(|states| {
            states.remove(&thread_id);
            if let Some(state) = state
                && state.count_bytes() <= MAX_STATE_BYTES
                && thread_id.as_ref().is_none_or(|id| id.len() <= MAX_THREAD_ID_BYTES)
                // The primary thread's state is kept however many subagents there are.
                && (thread_id.is_none() || states.len() < MAX_SHELL_STATE_COUNT)
            {
                states.insert(thread_id, state);
            }
        });
    }

    /// Forwards `reply` to the caller that waits for it. An unsolicited reply is discarded.
    fn handle_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Ready => {}
            Reply::Configured(tool_names) => {
                if let Some(reply_sender) = self.configure_reply_sender.take() {
                    let _ = reply_sender.send(tool_names);
                }
            }
            Reply::CallResult(call_id, result) => {
                if let Some(call) = self.pending_calls.remove(&call_id) {
                    let mut result = ToolResult::from(result);
                    if let ResultTransfer::Requested(reservation) = call.transfer {
                        result.reservation = Some(reservation);
                    }
                    let _ = call.reply_sender.send(result);
                }
            }
            Reply::ResultReady(call_id, byte_count) => {
                if let Some(PendingCall { transfer: transfer @ ResultTransfer::NotAnnounced, .. }) =
                    self.pending_calls.get_mut(&call_id)
                {
                    *transfer = ResultTransfer::AwaitingBudget;
                    let reservation = self.result_budget.reserve_bytes(byte_count);
                    self.pending_reservations.push(reservation.map(move |reservation| (call_id, reservation)).boxed());
                }
            }
            Reply::McpStatus(reported) => {
                if let Some(config) = &self.config {
                    self.mcp_status.send_modify(|current| merge_mcp_status(current, reported, config));
                }
            }
            Reply::ShellState(thread_id, state) => self.set_shell_state(thread_id, state),
        }
    }
}

/// Queues requests for a connection's write loop.
struct RequestSender(mpsc::UnboundedSender<Vec<u8>>);

impl RequestSender {
    /// Fails only if `request` cannot be encoded. `serve_connection` detects a closed socket.
    fn send(&self, request: &Request) -> io::Result<()> {
        let _ = self.0.send(encode_frame(request)?);
        Ok(())
    }

    /// Sends a request that carries at most an ID, and so cannot exceed the frame size limit.
    fn send_control(&self, request: &Request) {
        let _ = self.send(request);
    }
}
