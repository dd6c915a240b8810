//! The client of one MCP server, over stdio or streamable HTTP.
//!
//! It connects on first use, and again on the next use after a failure. A call that may have reached the server is
//! never sent again. The model reads every error message, so none contains the server's URL.

use std::collections::BTreeSet;
use std::time::Duration;

use reqwest::Url;
use rmcp::RoleClient;
use rmcp::model::{CallToolRequestParams, CallToolResponse, ProtocolVersion};
use rmcp::service::{ClientLifecycleMode, ClientServiceExt, Peer, RunningService, ServiceError};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use runner_protocol::{McpServer, McpTransport};
use tokio::sync::{Mutex, OnceCell, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tool_protocol::{CallRequest, CallResult, McpStatus};

use super::http_client::{HttpClientFactory, create_client_builder};
use super::limits::format_timeout_message;
use super::mcp_content::convert_result;
use super::mcp_failure::{Failure, FailureKind, MAX_MESSAGE_BYTES};
use crate::context::ExecutionContext;
use crate::process::children::{Child, PipedChild};

/// The delay between attempts to connect to an HTTP server doubles from the first value to the second.
const MIN_CONNECT_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_CONNECT_RETRY_DELAY: Duration = Duration::from_millis(1600);
/// How long to wait for a stdio server to exit, after it was closed or its transport failed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_STDERR_UTF16_UNITS: usize = 4_000;

pub struct McpClient {
    server: McpServer,
    context: ExecutionContext,
    build_http_client: HttpClientFactory,
    status: watch::Sender<McpStatus>,
    tool_names: OnceCell<BTreeSet<String>>,
    connection: Mutex<Option<Connection>>,
}

struct Connection {
    /// `()` is rmcp's client handler with no capabilities.
    service: RunningService<RoleClient, ()>,
    /// `None` for an HTTP server.
    process: Option<ServerProcess>,
}

struct ServerProcess {
    child: Child,
    /// Resolves, when the process exits, to a description of its exit status and its stderr.
    exit_report: AbortOnDropHandle<String>,
}

impl McpClient {
    pub fn new(
        server: McpServer,
        context: ExecutionContext,
        build_http_client: HttpClientFactory,
        status: watch::Sender<McpStatus>,
    ) -> Self {
        if server.tools.is_none() {
            status.send_modify(|status| _ = status.unlisted_servers.insert(server.name.clone()));
        }
        let tool_names = OnceCell::new_with(server.tools.clone().map(BTreeSet::from_iter));
        Self { server, context, build_http_client, status, tool_names, connection: Mutex::default() }
    }

    /// Names the server in a message.
    pub fn describe(&self) -> String {
        format!("MCP server {:?}", self.server.name)
    }

    /// Returns the declaration's `tools` list. If it has none, requests the list from the server and caches it.
    pub async fn list_tools(&self) -> Result<&BTreeSet<String>, String> {
        let deadline = Instant::now() + self.server.timeout();
        let tool_names = self.tool_names.get_or_try_init(|| self.request_tool_names(deadline)).await?;
        self.status.send_if_modified(|status| {
            let was_unlisted = status.unlisted_servers.remove(&self.server.name);
            if was_unlisted {
                status.discovered_tools.extend(tool_names.iter().cloned());
            }
            was_unlisted
        });
        Ok(tool_names)
    }

    /// The tool list, if it is known without a request.
    pub fn cached_tools(&self) -> Option<&BTreeSet<String>> {
        self.tool_names.get()
    }

    /// Calls one of the server's tools. Dropping the future sends the server a cancellation.
    pub async fn call_tool(&self, call: &CallRequest) -> CallResult {
        let Ok(arguments) = serde_json::from_str(call.input.get()) else {
            return CallResult::failed(format!("{}: the input must be an object", call.name));
        };
        let deadline = Instant::now() + self.server.timeout();
        let peer = match self.get_or_connect_peer(deadline).await {
            Ok(peer) => peer,
            Err(message) => return CallResult::failed(message),
        };
        let request = CallToolRequestParams::new(call.name.clone()).with_arguments(arguments);
        let Ok(response) = timeout_at(deadline, peer.call_tool_once(request)).await else {
            return CallResult::timed_out(format_timeout_message(&call.name, self.server.timeout()));
        };
        let server = self.describe();
        match response {
            Ok(CallToolResponse::Complete(result)) => convert_result(result, &self.context).await.into(),
            Ok(_) => CallResult::failed(format!("{server} requested more input, which is not supported")),
            Err(ServiceError::McpError(error)) => CallResult::failed(format!("{server}: {}", error.message)),
            Err(error) => {
                let cause = self.handle_request_error(&error).await;
                CallResult::interrupted(format!("{server} failed during the call, which may have run: {cause}"))
            }
        }
    }

    pub async fn close(&self) {
        let disconnect = async {
            if let Some(Connection { service, process }) = self.connection.lock().await.take() {
                let _ = service.cancel().await;
                if let Some(process) = process {
                    process.child.wait().await;
                }
            }
        };
        let _ = timeout(EXIT_TIMEOUT, disconnect).await;
    }

    async fn request_tool_names(&self, deadline: Instant) -> Result<BTreeSet<String>, String> {
        let peer = self.get_or_connect_peer(deadline).await?;
        let cause = match timeout_at(deadline, peer.list_all_tools()).await {
            Ok(Ok(tools)) => return Ok(tools.into_iter().map(|tool| tool.name.into()).collect()),
            Ok(Err(error)) => self.handle_request_error(&error).await,
            Err(_) => self.describe_timeout(),
        };
        Err(self.publish_failure(&format!("it did not list its tools: {cause}")))
    }

    /// Returns the cause of `error`. After a transport error it removes the connection, so the next call reconnects.
    async fn handle_request_error(&self, error: &ServiceError) -> String {
        let is_broken = matches!(error, ServiceError::TransportSend(_) | ServiceError::TransportClosed);
        // If the mutex is locked, another call is already reconnecting.
        let connection = self.connection.try_lock().ok().and_then(|mut connection| connection.take_if(|_| is_broken));
        match connection.and_then(|connection| connection.process) {
            Some(process) => process.explain_failure(error.into()).await.cause,
            None => Failure::from(error).cause,
        }
    }

    /// The error is a message for the agent.
    async fn get_or_connect_peer(&self, deadline: Instant) -> Result<Peer<RoleClient>, String> {
        let mut last_cause = self.describe_timeout();
        let connect_with_retries = async {
            let mut connection = self.connection.lock().await;
            connection.take_if(|connection| connection.is_closed());
            let mut retry_delay = MIN_CONNECT_RETRY_DELAY;
            loop {
                if let Some(connection) = &*connection {
                    return Ok(connection.service.peer().clone());
                }
                match self.connect().await {
                    Ok(new_connection) => *connection = Some(new_connection),
                    // A sidecar may start after the tool server, or may be restarting.
                    Err(Failure { kind: FailureKind::Disconnected, cause }) => {
                        if retry_delay == MAX_CONNECT_RETRY_DELAY {
                            self.publish_failure(&cause);
                        }
                        last_cause = cause;
                        sleep(retry_delay).await;
                        retry_delay = MAX_CONNECT_RETRY_DELAY.min(retry_delay * 2);
                    }
                    Err(failure) => return Err(failure.cause),
                }
            }
        };
        let result = timeout_at(deadline, connect_with_retries).await.unwrap_or(Err(last_cause));
        let peer = result.map_err(|cause| self.publish_failure(&cause))?;
        self.status.send_if_modified(|status| status.failures.remove(&self.describe()).is_some());
        Ok(peer)
    }

    /// Tries `initialize` first, because a server of an older revision may exit or hang on any other first request.
    /// Revision 2026-07-28 has no `initialize`, so a server that speaks only that revision rejects it.
    async fn connect(&self) -> Result<Connection, Failure> {
        let rejection = match self.connect_with(ClientLifecycleMode::Initialize).await {
            Err(failure) if failure.kind == FailureKind::Rejected => failure,
            result => return result,
        };
        let lifecycle =
            ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::LATEST], legacy_version: None };
        self.connect_with(lifecycle).await.map_err(|failure| match failure.kind {
            FailureKind::Rejected => failure,
            FailureKind::Disconnected | FailureKind::Permanent => rejection,
        })
    }

    async fn connect_with(&self, lifecycle: ClientLifecycleMode) -> Result<Connection, Failure> {
        match self.server.transport().map_err(Failure::permanent)? {
            McpTransport::Stdio(command) => self.connect_stdio(command, lifecycle).await,
            McpTransport::Http(url) => self.connect_http(&url, lifecycle).await,
        }
    }

    async fn connect_stdio(&self, command: &[String], lifecycle: ClientLifecycleMode) -> Result<Connection, Failure> {
        let PipedChild { child, stdin, stdout, stderr } = self.context.spawn(command).map_err(Failure::permanent)?;
        let mut stderr = self.context.capture_output(stderr, MAX_STDERR_UTF16_UNITS);
        let exit_status = child.wait();
        let exit_report = AbortOnDropHandle::new(tokio::spawn(async move {
            let exit_status = stderr.read_during(exit_status).await;
            format!("it ended with {exit_status}\n{}", stderr.take_text())
        }));
        let process = ServerProcess { child, exit_report };
        let transport = AsyncRwTransport::new_client(stdout, stdin).with_max_line_length(MAX_MESSAGE_BYTES);
        match ().serve_with_lifecycle(transport, lifecycle).await {
            Ok(service) => Ok(Connection { service, process: Some(process) }),
            Err(error) => Err(process.explain_failure(Failure::from(&error)).await),
        }
    }

    async fn connect_http(&self, url: &Url, lifecycle: ClientLifecycleMode) -> Result<Connection, Failure> {
        let http_client = (self.build_http_client)(url, &|| create_client_builder(url)).map_err(Failure::permanent)?;
        let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
        config.max_json_response_size = MAX_MESSAGE_BYTES;
        config.max_sse_event_size = MAX_MESSAGE_BYTES;
        let transport = StreamableHttpClientTransport::with_client(http_client, config);
        let service = ().serve_with_lifecycle(transport, lifecycle).await.map_err(|error| Failure::from(&error))?;
        Ok(Connection { service, process: None })
    }

    /// Records in the status that the server is unavailable, and returns the message.
    fn publish_failure(&self, cause: &str) -> String {
        let message = format!("{} is not available: {}", self.describe(), cause.trim_end());
        self.status.send_if_modified(|status| {
            status.failures.insert(self.describe(), message.clone()).is_none_or(|previous| previous != message)
        });
        message
    }

    fn describe_timeout(&self) -> String {
        format!("no response within {:?}", self.server.timeout())
    }
}

impl Connection {
    fn is_closed(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.child.has_exited()) || self.service.is_transport_closed()
    }
}

impl ServerProcess {
    /// If the process closed its pipes, its exit report is the cause. After any other failure it exits only because the
    /// client has closed them.
    async fn explain_failure(mut self, failure: Failure) -> Failure {
        if failure.kind != FailureKind::Disconnected {
            return failure;
        }
        let exit_report = timeout(EXIT_TIMEOUT, &mut self.exit_report).await.ok().and_then(Result::ok);
        Failure::permanent(exit_report.unwrap_or(failure.cause))
    }
}
