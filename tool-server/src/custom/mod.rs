//! Custom tools: executables, and the tools of MCP servers.

mod executable;
mod http_client;
mod limits;
mod mcp;
mod mcp_content;
mod mcp_failure;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use runner_protocol::{CustomTools, Executable};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tool_protocol::{CallRequest, CallResult, McpStatus};

use self::executable::call_executable;
pub use self::http_client::HttpClientFactory;
use self::mcp::McpClient;
use crate::context::ExecutionContext;

/// How long the first call of a run waits for the MCP servers' tool lists. Slower servers delay only their own tools.
const DISCOVERY_WAIT: Duration = Duration::from_secs(2);
/// How long the application has to answer a call that may instead belong to a failed MCP server.
const APPLICATION_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// The custom tools of one session.
pub struct CustomToolset {
    context: ExecutionContext,
    executables: Vec<Executable>,
    mcp_clients: Vec<McpClient>,
    mcp_status: watch::Sender<McpStatus>,
}

enum Provider<'a> {
    Executable(&'a Executable),
    Mcp(&'a McpClient),
}

impl Provider<'_> {
    fn describe(&self) -> String {
        match self {
            Self::Executable(_) => "an executable".to_owned(),
            Self::Mcp(client) => client.describe(),
        }
    }
}

impl CustomToolset {
    pub fn new(
        declarations: CustomTools,
        context: ExecutionContext,
        build_http_client: HttpClientFactory,
        mcp_status: watch::Sender<McpStatus>,
    ) -> Self {
        let CustomTools { executables, mcp_servers } = declarations;
        let create_client = |server| McpClient::new(server, context.clone(), build_http_client, mcp_status.clone());
        Self { mcp_clients: mcp_servers.into_iter().map(create_client).collect(), executables, context, mcp_status }
    }

    /// Requests the tool list of each MCP server whose declaration has none. Failures are published in the status.
    pub async fn discover_tools(self: Arc<Self>) {
        join_all(self.mcp_clients.iter().map(|client| self.list_server_tools(client))).await;
    }

    /// Returns the sorted names of the tools that are known once [`Self::discover_tools`] has had [`DISCOVERY_WAIT`].
    pub async fn wait_for_tool_names(&self) -> Vec<String> {
        let is_settled = |client: &McpClient, status: &McpStatus| {
            client.cached_tools().is_some() || status.failures.contains_key(&client.describe())
        };
        let mut receiver = self.mcp_status.subscribe();
        let all_settled = receiver.wait_for(|status| self.mcp_clients.iter().all(|client| is_settled(client, status)));
        let _ = timeout(DISCOVERY_WAIT, all_settled).await;
        let server_tools = self.mcp_clients.iter().filter_map(McpClient::cached_tools).flatten();
        let names = BTreeSet::from_iter(self.executables.iter().map(|executable| &executable.name).chain(server_tools));
        names.into_iter().cloned().collect()
    }

    pub async fn call_tool(&self, call: CallRequest, cancel: CancellationToken) -> CallResult {
        cancel.run_until_cancelled(self.route_call(&call)).await.unwrap_or_else(CallResult::cancelled)
    }

    async fn route_call(&self, call: &CallRequest) -> CallResult {
        match self.wait_for_provider(&call.name).await {
            Ok(Provider::Executable(executable)) => call_executable(executable, &call.input, &self.context).await,
            Ok(Provider::Mcp(client)) => client.call_tool(call).await,
            Err(message) => CallResult::failed(message),
        }
    }

    /// If `tool_name` is unknown, requests the tool lists that are still missing. The error is a message for the agent.
    async fn wait_for_provider(&self, tool_name: &str) -> Result<Provider<'_>, String> {
        let grace_period_end = Instant::now() + APPLICATION_GRACE_PERIOD;
        let unlisted_clients = self.mcp_clients.iter().filter(|client| client.cached_tools().is_none());
        let mut listings = FuturesUnordered::from_iter(unlisted_clients.map(|client| self.list_server_tools(client)));
        let mut failures = Vec::<String>::new();
        loop {
            if let Some(provider) = self.find_provider(tool_name)? {
                return Ok(provider);
            }
            match listings.next().await {
                Some(result) => failures.extend(result.err()),
                None if failures.is_empty() => return Err(format!("there is no custom tool {tool_name:?}")),
                None => break,
            }
        }
        // Nothing shows whether the tool is a failed server's or the application's, whose answer cancels this call.
        sleep_until(grace_period_end).await;
        Err(format!("tool '{tool_name}' did not run: {}", failures.join("\n")))
    }

    /// Fails if `tool_name` is ambiguous.
    fn find_provider(&self, tool_name: &str) -> Result<Option<Provider<'_>>, String> {
        let executables = self.executables.iter().filter(|executable| executable.name == tool_name);
        let has_tool = |client: &&McpClient| client.cached_tools().is_some_and(|names| names.contains(tool_name));
        let clients = self.mcp_clients.iter().filter(has_tool);
        let mut providers = executables.map(Provider::Executable).chain(clients.map(Provider::Mcp));
        match (providers.next(), providers.next()) {
            (Some(first), Some(second)) => Err(format!(
                "the tool {tool_name:?} is offered by {} and by {}; choose with the server's `tools` list",
                first.describe(),
                second.describe()
            )),
            (provider, _) => Ok(provider),
        }
    }

    /// Lists the tools of `client`, and publishes a failure for each name that this makes ambiguous.
    async fn list_server_tools(&self, client: &McpClient) -> Result<(), String> {
        for name in client.list_tools().await? {
            if let Err(message) = self.find_provider(name) {
                self.mcp_status.send_modify(|status| _ = status.failures.insert(format!("tool {name:?}"), message));
            }
        }
        Ok(())
    }

    /// Disconnects from the MCP servers, and waits briefly for those that are child processes to exit.
    pub async fn close(&self) {
        join_all(self.mcp_clients.iter().map(McpClient::close)).await;
    }
}
