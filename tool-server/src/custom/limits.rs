//! The limits that executables and MCP tools share.

use std::time::Duration;

/// The API truncates text at 100,000 characters, and a note may be appended to the output.
pub const MAX_OUTPUT_UTF16_UNITS: usize = 90_000;

pub fn format_timeout_message(tool_name: &str, timeout: Duration) -> String {
    let seconds = timeout.as_secs_f64();
    format!("tool '{tool_name}' timed out after {seconds}s, and may have done part or all of its work")
}
