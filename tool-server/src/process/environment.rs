//! The environment variables of a shell or a custom tool.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use runner_protocol::USER_VARIABLES_VARIABLE;
use tool_protocol::list_public_variables;

/// Turn off prompts, editors, the history file and terminal escape sequences. The editor `true` accepts a file as it
/// is. Without a terminal, no program starts a pager or can ask for a password.
const NON_INTERACTIVE_VARIABLES: [(&str, &str); 8] = [
    ("PS1", ""),
    ("PS2", ""),
    ("HISTFILE", ""),
    ("TERM", "dumb"),
    ("EDITOR", "true"),
    ("VISUAL", "true"),
    ("GIT_EDITOR", "true"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

/// Returns this process's variables, without the runner's own and without relative entries in search paths, followed by
/// those of [`NON_INTERACTIVE_VARIABLES`] that the user has not set.
pub fn build_tool_environment() -> impl Iterator<Item = (OsString, OsString)> {
    let inherited = list_public_variables().filter_map(|(name, value)| {
        let value = remove_relative_entries(&name, value)?;
        Some((name, value))
    });
    let user_names = env::var(USER_VARIABLES_VARIABLE).unwrap_or_default();
    let overrides = NON_INTERACTIVE_VARIABLES
        .into_iter()
        .filter(move |&(name, _)| !user_names.split(' ').any(|user_name| user_name == name));
    inherited.chain(overrides.map(|(name, value)| (name.into(), value.into())))
}

/// Removes empty and relative entries from a search path, because they would run or load files from the workdir.
///
/// Returns `None` if no entry is left, because an empty search path also means the working directory.
fn remove_relative_entries(name: &OsStr, value: OsString) -> Option<OsString> {
    let filtered = match name.to_str() {
        Some("PATH" | "LD_LIBRARY_PATH") => filter_entries(&value, b":", is_absolute_path),
        Some("LD_AUDIT") => filter_entries(&value, b":", is_safe_library),
        Some("LD_PRELOAD") => filter_entries(&value, b": ", is_safe_library),
        _ => return Some(value),
    };
    filtered.filter(|value| !value.is_empty())
}

fn filter_entries(list: &OsStr, separators: &[u8], should_keep: fn(&[u8]) -> bool) -> Option<OsString> {
    let entries = list.as_bytes().split(|byte| separators.contains(byte));
    env::join_paths(entries.filter(|entry| should_keep(entry)).map(OsStr::from_bytes)).ok()
}

fn is_absolute_path(entry: &[u8]) -> bool {
    entry.starts_with(b"/")
}

/// The dynamic loader looks up a name without a slash in its own directories, not in the working directory.
fn is_safe_library(entry: &[u8]) -> bool {
    is_absolute_path(entry) || (!entry.is_empty() && !entry.contains(&b'/'))
}
