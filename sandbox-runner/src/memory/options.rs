//! The settings that apply to all memory stores of a session.

use std::path::PathBuf;
use std::time::Duration;

use runner_protocol::SyncDeletions;

#[derive(Clone, Debug)]
pub struct MemoryOptions {
    pub session_id: String,
    /// An absolute path. A store without a mount path is mounted under `<workdir>/memory`.
    pub workdir: PathBuf,
    /// Holds the baselines between runs. Sessions that share mount paths should share this directory too.
    pub state_dir: PathBuf,
    /// If set, read-only stores are downloaded here, and their mount paths become symlinks.
    pub read_only_store_dir: Option<PathBuf>,
    /// The time between full syncs.
    pub sync_interval: Duration,
    /// Whether deleting a file deletes its memory.
    pub sync_deletions: SyncDeletions,
    pub mount_lifetime: MountLifetime,
}

/// How long a session keeps the directories of its memory stores and skills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountLifetime {
    /// For one run. The user and other sessions may use the same paths. The directories are removed when the run
    /// ends, except for a memory store that has unsaved changes.
    Run,
    /// For the whole session, as in a Pod. The paths must belong to this session alone, and the directories stay
    /// for its next run.
    Session,
}
