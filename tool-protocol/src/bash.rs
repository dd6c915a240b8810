//! What both sides know about the `bash` tool: a call's timeout, and the state that outlives a shell.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::input::{InputError, ToolInput};

/// The timeout of a call without `timeout_ms`.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(295);
/// The limit of `timeout_ms`, unless the environment sets another.
pub const DEFAULT_MAX_TIMEOUT: Duration = Duration::from_hours(1);
/// The limit of [`ShellState::count_bytes`].
pub const MAX_STATE_BYTES: usize = 128 << 10;

/// Returns `timeout_ms`, or `None` if it is absent or not positive.
pub fn get_requested_timeout(input: &ToolInput) -> Result<Option<Duration>, InputError> {
    let millis = input.get_optional::<f64>("timeout_ms")?.filter(|&millis| millis > 0.0);
    Ok(millis.map(|millis| Duration::from_millis(millis.ceil() as u64)))
}

/// Returns by how much a call may outlast [`DEFAULT_TIMEOUT`]. The runner extends its own timeouts by as much.
pub fn get_timeout_extension(input: &RawValue, max_timeout: Duration) -> Duration {
    if !input.get().contains("timeout_ms") {
        return Duration::ZERO;
    }
    let requested = ToolInput::parse(input).and_then(|input| get_requested_timeout(&input));
    requested.ok().flatten().unwrap_or_default().min(max_timeout).saturating_sub(DEFAULT_TIMEOUT)
}

/// How a shell differs from a new one. The runner stores it, and never interprets or executes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShellState {
    /// The working directory, unless it is the workdir.
    pub directory: Option<String>,
    /// One bash command for each variable that the agent has exported, changed or unset.
    pub variable_commands: Vec<String>,
    /// The variables exceeded [`MAX_STATE_BYTES`], so `variable_commands` omits the largest.
    pub has_omitted_variables: bool,
    pub has_background_processes: bool,
}

impl ShellState {
    /// Returns the approximate size in memory.
    pub fn count_bytes(&self) -> usize {
        self.directory.iter().chain(&self.variable_commands).map(|text| text.len() + size_of::<String>()).sum()
    }
}
