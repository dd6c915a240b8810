//! Where a session's tools work, and what they may access.

use std::path::PathBuf;
use std::time::Duration;

use runner_protocol::{CustomTools, ResourceLimits, SyncDeletions};
use tool_protocol::bash;

use crate::memory::MountLifetime;

/// Where a session's tools work, and what they may access.
#[derive(Clone, Debug)]
pub struct ToolOptions {
    /// The directory in which shells start, and against which relative paths are resolved. It is created if it does
    /// not exist. Default: the current directory.
    pub workdir: PathBuf,
    /// The directory for state that must outlive a killed run: the memory sync baselines and the journal of started
    /// calls. Default: `sandbox-runner` in the user's XDG state directory.
    pub state_dir: Option<PathBuf>,
    /// The `sandbox-runner` program, which executes the tools in a child process. Default: the one on `PATH`.
    pub tool_server: PathBuf,
    /// Directories that the file tools may read and write, in addition to the workdir. With `/` among them, the file
    /// tools reach whatever bash can reach.
    pub allowed_roots: Vec<PathBuf>,
    /// Directories that the file tools may read but not write.
    pub read_only_roots: Vec<PathBuf>,
    /// The limit of a `bash` call's `timeout_ms`. Default: 1 h.
    pub max_bash_timeout: Duration,
    /// The limits that something else enforces on the tools, for the notes that explain them. Default: unknown.
    pub limits: ResourceLimits,
    /// Executables and MCP servers that the tool server offers as custom tools.
    pub custom_tools: CustomTools,
    /// The interval between syncs of the memory stores while the session is active. Default: 15 s.
    pub memory_sync_interval: Duration,
    /// Whether deleting a file also deletes its memory from the store. Default: [`SyncDeletions::Enabled`].
    pub memory_sync_deletions: SyncDeletions,
    /// If set, read-only memory stores are downloaded to this directory, and their mount paths become symlinks.
    pub read_only_store_dir: Option<PathBuf>,
    /// Whether downloaded memory stores and skills, and the shells' directories and exported variables, are kept for
    /// the session's next run. Default: [`MountLifetime::Run`], which removes them.
    pub download_lifetime: MountLifetime,
}

// The command line's flags share these defaults.
impl ToolOptions {
    pub(crate) const DEFAULT_WORKDIR: &str = ".";
    pub(crate) const DEFAULT_MAX_BASH_TIMEOUT: Duration = bash::DEFAULT_MAX_TIMEOUT;
    pub(crate) const DEFAULT_MEMORY_SYNC_INTERVAL: Duration = Duration::from_secs(15);
}

impl Default for ToolOptions {
    fn default() -> Self {
        Self {
            workdir: Self::DEFAULT_WORKDIR.into(),
            state_dir: None,
            tool_server: "sandbox-runner".into(),
            allowed_roots: Vec::new(),
            read_only_roots: Vec::new(),
            max_bash_timeout: Self::DEFAULT_MAX_BASH_TIMEOUT,
            limits: ResourceLimits::default(),
            custom_tools: CustomTools::default(),
            memory_sync_interval: Self::DEFAULT_MEMORY_SYNC_INTERVAL,
            memory_sync_deletions: SyncDeletions::default(),
            read_only_store_dir: None,
            download_lifetime: MountLifetime::Run,
        }
    }
}
