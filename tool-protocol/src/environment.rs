//! What the runner and a server agree on outside the socket: environment variables and the done file.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// Variables with these prefixes, in any letter case, configure the runner and may hold its credentials.
const PRIVATE_PREFIXES: [&str; 2] = ["ANTHROPIC_", "SANDBOX_RUNNER_"];

/// Lists the environment variables of this process that a tool may inherit.
pub fn list_public_variables() -> impl Iterator<Item = (OsString, OsString)> {
    env::vars_os().filter(|(name, _)| !is_private_variable(name))
}

fn is_private_variable(name: &OsStr) -> bool {
    let name = name.to_string_lossy().to_ascii_uppercase();
    PRIVATE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Returns the path of the file that tells a disconnected server that no runner will listen at `socket` again.
pub fn done_file_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("done")
}
