//! Why a session's tools cannot be set up.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::tool_client::ToolClientError;

/// Why a session's tools cannot be set up.
///
/// The message includes the underlying cause, because the agent receives it as the result of each tool call.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// [`ToolOptions::workdir`](crate::ToolOptions::workdir) cannot be created or resolved.
    #[error("cannot use {path:?} as the workdir: {cause}")]
    Workdir {
        /// The configured path.
        path: PathBuf,
        /// The file system's error.
        cause: Arc<io::Error>,
    },
    /// [`ToolOptions::state_dir`](crate::ToolOptions::state_dir) cannot be created or resolved.
    #[error("cannot use {path:?} as the state directory: {cause}")]
    StateDir {
        /// The configured path.
        path: PathBuf,
        /// The file system's error.
        cause: Arc<io::Error>,
    },
    /// No state directory is configured, and none of the default locations is writable and owned by this user.
    #[error("none of the default state directories {candidates:?} is writable; set one with --state-dir")]
    NoDefaultStateDir {
        /// The locations that were tried.
        candidates: Vec<PathBuf>,
    },
    /// The tool server did not start, or could not start the custom tools.
    #[error(transparent)]
    ToolServer(#[from] ToolClientError),
    /// The `setup` hook failed. Hooks run only under a supervisor.
    #[error("{message}")]
    SetupHook {
        /// How the hook failed. It excludes the hook's output, which the agent must not see.
        message: String,
    },
}
