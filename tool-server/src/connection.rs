//! Serves one connection from a runner: dispatches each request to its tool, and sends the replies.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;

use futures::future::{BoxFuture, ready};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use runner_protocol::ResourceLimits;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio_util::codec::FramedRead;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tool_protocol::bash::DEFAULT_MAX_TIMEOUT;
use tool_protocol::framing::{FrameDecoder, write_frames};
use tool_protocol::{CallId, CallRequest, CallResult, McpStatus, Reply, Request, SessionConfig};

use crate::bash::{BashTool, ShellSettings};
use crate::context::ExecutionContext;
use crate::custom::{CustomToolset, HttpClientFactory};
use crate::files::{Roots, call_file_tool};
use crate::output::OverflowFiles;
use crate::process::children::ChildRegistry;
use crate::reply_sender::ReplySender;

#[derive(PartialEq, Eq)]
pub enum CloseReason {
    Shutdown,
    RunnerDisconnected,
}

/// The resources of the tool server that outlive a connection.
pub struct ConnectionHandler<'a> {
    pub children: &'a ChildRegistry,
    pub overflow_files: &'a OverflowFiles,
    pub build_http_client: HttpClientFactory,
}

impl ConnectionHandler<'_> {
    /// Returns when the runner has requested a shutdown or has disconnected, and every tool process has been killed.
    pub async fn serve(&self, mut stream: UnixStream) -> CloseReason {
        let (reader, writer) = stream.split();
        let mut requests = FramedRead::new(reader, FrameDecoder::<Request>::default());
        let (frame_sender, frame_receiver) = mpsc::unbounded_channel();
        let mut write_loop = pin!(write_frames(writer, frame_receiver));
        let mut replies = ReplySender::new(frame_sender);
        let (mcp_status_sender, mut mcp_status) = watch::channel(McpStatus::default());
        let (shell_state_sender, mut shell_states) = mpsc::unbounded_channel::<Reply>();
        let mut tools: Option<SessionTools> = None;
        let mut cancel_tokens = HashMap::<CallId, CancellationToken>::new();
        let mut pending_replies = FuturesUnordered::<BoxFuture<Reply>>::new();
        pending_replies.push(ready(Reply::Ready).boxed());

        let close_reason = loop {
            let request = tokio::select! {
                biased;
                _ = &mut write_loop => break CloseReason::RunnerDisconnected,
                Some(reply) = shell_states.recv() => {
                    replies.send_reply(&reply);
                    continue;
                }
                Some(reply) = pending_replies.next() => {
                    if mcp_status.has_changed().unwrap_or(false) {
                        replies.send_reply(&Reply::McpStatus(mcp_status.borrow_and_update().clone()));
                    }
                    replies.send_reply(&reply);
                    if let Reply::CallResult(call_id, _) = reply
                        && cancel_tokens.remove(&call_id).is_some_and(|cancel| cancel.is_cancelled())
                    {
                        replies.discard_held_result(call_id);
                    }
                    continue;
                }
                Ok(()) = mcp_status.changed() => {
                    replies.send_reply(&Reply::McpStatus(mcp_status.borrow_and_update().clone()));
                    continue;
                }
                request = requests.next() => match request {
                    Some(Ok(request)) => request,
                    Some(Err(_)) | None => break CloseReason::RunnerDisconnected,
                },
            };
            match request {
                Request::Configure(config) => {
                    let new_tools = self.create_tools(config, mcp_status_sender.clone(), shell_state_sender.clone());
                    let custom = tools.insert(new_tools).custom.clone();
                    pending_replies
                        .push(async move { Reply::Configured(Ok(custom.wait_for_tool_names().await)) }.boxed());
                }
                Request::Call(call_id, call) => {
                    let cancel = cancel_tokens.entry(call_id).or_default().clone();
                    let result = match &mut tools {
                        Some(tools) => tools.start_call(call, cancel),
                        None => ready(CallResult::failed("the tool server has no session configuration")).boxed(),
                    };
                    pending_replies.push(build_call_reply(call_id, result).boxed());
                }
                Request::Cancel(call_id) => {
                    if let Some(cancel) = cancel_tokens.get(&call_id) {
                        cancel.cancel();
                    }
                    replies.discard_held_result(call_id);
                }
                Request::SendResult(call_id) => replies.send_held_result(call_id),
                Request::CloseThread(thread_id) => {
                    if let Some(tools) = &mut tools {
                        tools.bash.close_thread(thread_id);
                    }
                }
                Request::Shutdown => break CloseReason::Shutdown,
            }
        };

        drop(pending_replies);
        if let Some(SessionTools { bash, custom, discovery, .. }) = tools {
            drop((bash, discovery));
            custom.close().await;
        }
        self.children.kill_all();
        self.overflow_files.remove_all();
        close_reason
    }

    fn create_tools(
        &self,
        config: SessionConfig,
        mcp_status: watch::Sender<McpStatus>,
        state_sender: mpsc::UnboundedSender<Reply>,
    ) -> SessionTools {
        let roots = Roots::new(&config.workdir, config.roots, self.overflow_files.directory());
        let context = ExecutionContext {
            workdir: roots.workdir().into(),
            children: self.children.clone(),
            overflow_files: self.overflow_files.clone(),
            limits: config.limits,
        };
        let max_timeout = config.max_bash_timeout.unwrap_or(DEFAULT_MAX_TIMEOUT);
        let bash =
            BashTool::new(ShellSettings { context: context.clone(), max_timeout, state_sender }, config.shell_states);
        let custom = Arc::new(CustomToolset::new(config.custom_tools, context, self.build_http_client, mcp_status));
        let discovery = AbortOnDropHandle::new(tokio::spawn(custom.clone().discover_tools()));
        SessionTools { roots: Arc::new(roots), limits: config.limits, bash, custom, discovery }
    }
}

struct SessionTools {
    roots: Arc<Roots>,
    limits: ResourceLimits,
    bash: BashTool,
    custom: Arc<CustomToolset>,
    /// The task that requests the MCP servers' tool lists.
    discovery: AbortOnDropHandle<()>,
}

impl SessionTools {
    fn start_call(&mut self, call: CallRequest, cancel: CancellationToken) -> BoxFuture<'static, CallResult> {
        if call.is_custom {
            let custom = self.custom.clone();
            async move { custom.call_tool(call, cancel).await }.boxed()
        } else if call.is_bash() {
            self.bash.start_call(call, cancel).boxed()
        } else {
            call_file_tool(self.roots.clone(), self.limits, call, cancel).boxed()
        }
    }
}

/// Catches a panic in a tool, so that it fails one call instead of killing the session's shells.
async fn build_call_reply(call_id: CallId, result: BoxFuture<'static, CallResult>) -> Reply {
    let result = AssertUnwindSafe(result).catch_unwind().await;
    Reply::CallResult(call_id, result.unwrap_or_else(|_| CallResult::interrupted("the tool failed unexpectedly")))
}
