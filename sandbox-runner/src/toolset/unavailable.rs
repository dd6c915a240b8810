//! The MCP servers and the resources that a session cannot use, as notes for the agent and as problems for the report.

use std::collections::HashSet;
use std::sync::Mutex;

use agents_api::{Session, UnsupportedResource};
use runner_protocol::{Problem, ProblemReason};

use crate::tool_client::ToolClient;

/// The subject of the note about unsupported resources.
const RESOURCES_SUBJECT: &str = "resources";

pub(super) struct UnavailableComponents {
    tool_client: ToolClient,
    /// Lists the session's unsupported resources, if it has any.
    resource_message: Option<String>,
    /// The subjects about which the agent has received a note.
    noted_subjects: Mutex<HashSet<String>>,
}

impl UnavailableComponents {
    pub fn new(session: &Session, tool_client: ToolClient) -> Self {
        let resources = Vec::from_iter(session.unsupported_resources().map(describe_resource));
        let resource_message = (!resources.is_empty())
            .then(|| format!("This worker cannot provide these resources of the session: {}", resources.join(", ")));
        Self { tool_client, resource_message, noted_subjects: Mutex::default() }
    }

    pub fn list_problems(&self) -> impl Iterator<Item = Problem> {
        let mcp_failures = Vec::from_iter(self.tool_client.list_mcp_failures().into_values());
        let mcp_message = (!mcp_failures.is_empty()).then(|| mcp_failures.join("; "));
        [
            (ProblemReason::McpServerUnavailable, mcp_message),
            (ProblemReason::ResourceUnsupported, self.resource_message.clone()),
        ]
        .into_iter()
        .filter_map(|(reason, message)| Some(Problem { reason, message: message? }))
    }

    /// Returns one note for each failure that no earlier call has returned, and logs it.
    pub fn take_notes(&self) -> Vec<String> {
        let mut failures = self.tool_client.list_mcp_failures();
        failures.extend(self.resource_message.clone().map(|message| (RESOURCES_SUBJECT.to_owned(), message)));
        let mut noted_subjects = self.noted_subjects.lock().expect("no code panics while it holds the lock");
        failures.retain(|subject, _| noted_subjects.insert(subject.clone()));
        let messages = failures.into_values().inspect(|message| tracing::warn!("{message}"));
        messages.map(|message| format!("[{message}]")).collect()
    }
}

fn describe_resource(UnsupportedResource { kind, mount_path }: &UnsupportedResource) -> String {
    match mount_path {
        Some(path) => format!("{kind:?} at {path:?}"),
        None => format!("{kind:?}"),
    }
}
