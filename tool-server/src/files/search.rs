//! The input and output conventions that `glob` and `grep` share.

use std::path::Path;

use runner_protocol::is_unprintable;
use tool_protocol::input::{InputError, ToolInput};

/// The output of a search that found nothing.
pub const NO_MATCHES: &str = "no matches";

/// Returns the `path` field, or `.` if it is absent or empty.
pub fn get_search_path(input: &ToolInput) -> Result<&str, InputError> {
    Ok(input.get_optional::<&str>("path")?.filter(|path| !path.is_empty()).unwrap_or("."))
}

/// Formats `path` for one line of output. A path with unprintable characters is escaped and quoted.
pub fn format_path(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(is_unprintable) { format!("{text:?}") } else { text.into_owned() }
}
