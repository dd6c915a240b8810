//! Merges the tool server's untrusted reports about MCP servers into the runner's view of them.

use tool_protocol::{McpStatus, SessionConfig};

const MAX_FAILURE_COUNT: usize = 16;
const MAX_MESSAGE_BYTES: usize = 8 << 10;
const MAX_TOOL_COUNT: usize = 10_000;
const MAX_NAME_BYTES: usize = 256;

/// Discovered tools are never removed, so that a call which is running when the tool server restarts is still answered.
pub fn merge_mcp_status(current: &mut McpStatus, reported: McpStatus, config: &SessionConfig) {
    let McpStatus { discovered_tools, mut unlisted_servers, failures } = reported;
    let servers = config.custom_tools.mcp_servers.iter();
    let discoverable_servers =
        Vec::from_iter(servers.filter(|server| server.tools.is_none()).map(|server| &server.name));
    // Otherwise the tool server could take the calls of the application's own tools.
    if !discoverable_servers.is_empty() {
        let free_count = MAX_TOOL_COUNT.saturating_sub(current.discovered_tools.len());
        let valid_names = discovered_tools.into_iter().filter(|name| name.len() <= MAX_NAME_BYTES);
        current.discovered_tools.extend(valid_names.take(free_count));
    }
    unlisted_servers.retain(|name| discoverable_servers.contains(&name));
    current.unlisted_servers = unlisted_servers;

    let truncate_text = |text: String| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
    let failures = failures.into_iter().take(MAX_FAILURE_COUNT);
    current.failures = failures.map(|(subject, message)| (truncate_text(subject), truncate_text(message))).collect();
}
