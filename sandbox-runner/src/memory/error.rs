//! The errors of mounting a store, syncing it, and writing to it with a file tool.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use agents_api::AsRequestError;
use tool_protocol::EditError;

use super::notes::ConflictAdvice;
use super::validation::InvalidMemoryFile;

/// Why a memory store cannot be mounted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MountError {
    /// The mount path is relative or contains `..`.
    #[error("mount path {path:?} must be absolute and must not contain `..`")]
    InvalidMountPath {
        /// The mount path.
        path: PathBuf,
    },
    /// The mount path is the workdir or the state directory, or an ancestor of one.
    #[error("mount path {path:?} must not contain the workdir or the state directory")]
    ContainsRunnerDirectory {
        /// The mount path.
        path: PathBuf,
    },
    /// Two stores of the session have the same mount path, or one is inside the other.
    #[error("mount path {path:?} overlaps {other_path:?}, the mount path of another memory store")]
    OverlappingMountPaths {
        /// The inner mount path.
        path: PathBuf,
        /// The outer mount path.
        other_path: PathBuf,
    },
    /// The work item's secret has no sessions token, and the API accepts no other credential of a worker.
    #[error("memory stores need a sessions token, and the work item's secret contains none")]
    MissingSessionsToken,
    /// The mount path holds files that are not from a memory store. They are left unchanged.
    #[error("mount path {path:?} already exists and is not a memory store's directory; move it away")]
    Occupied {
        /// The mount path.
        path: PathBuf,
    },
    /// Another session on this machine did not release the mount path in time.
    #[error("timed out waiting for another session on this machine to release mount path {path:?}")]
    LockTimeout {
        /// The mount path.
        path: PathBuf,
    },
    /// A file operation at the mount path failed.
    #[error("cannot use mount path {path:?}: {cause}")]
    Directory {
        /// The mount path.
        path: PathBuf,
        /// The error of the file operation.
        cause: io::Error,
    },
    /// The sync baseline cannot be written to the state directory.
    #[error("cannot write the memory baseline {path:?}: {cause}")]
    Baseline {
        /// The baseline file.
        path: PathBuf,
        /// The error of the file operation.
        cause: io::Error,
    },
    /// The API rejected the download, or stayed unavailable.
    #[error("cannot download the memory store {store_id:?}: {cause}")]
    Download {
        /// The ID of the memory store.
        store_id: String,
        /// The error of the last attempt.
        cause: agents_api::Error,
    },
}

/// Why a sync did not complete.
#[derive(Debug, thiserror::Error)]
pub enum SyncError {
    #[error(transparent)]
    Api(#[from] agents_api::Error),
    #[error("the directory cannot be synced: {0}")]
    Directory(#[from] io::Error),
}

impl AsRequestError for SyncError {
    fn as_request_error(&self) -> Option<&agents_api::Error> {
        match self {
            Self::Api(error) => Some(error),
            Self::Directory(_) => None,
        }
    }
}

/// Why a `write` or `edit` call in a memory store failed. The message is the tool result that the agent sees.
#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("not saved: the path is not in a mounted memory store")]
    NotMounted,
    #[error("not saved: the memory store cannot be mounted: {0}")]
    StoreUnavailable(Arc<MountError>),
    #[error("not saved: timed out waiting for a running sync; the memory store is not responding")]
    LockTimeout,
    #[error("not saved: the memory store is read-only")]
    ReadOnlyStore,
    #[error("not saved: the file's mode is read-only. If you mean to change it, run chmod u+w first")]
    ReadOnlyFile,
    #[error("not saved: the path is not a regular file")]
    NotRegularFile,
    #[error("not saved: {0}")]
    InvalidFile(#[from] InvalidMemoryFile),
    #[error("not saved: {0}")]
    Io(#[from] io::Error),
    /// The edit does not apply to the file's content. A `write` cannot fail in this way.
    #[error("edit: {0}")]
    InvalidEdit(EditError),
    #[error("not saved: {0}")]
    Conflict(ConflictAdvice),
    #[error("not saved: {0}")]
    Rejected(agents_api::Error),
    #[error(
        "the memory store did not confirm the change, so the file is unchanged. \
         Read it before you try again, in case the store applied the change: {0}"
    )]
    Unconfirmed(agents_api::Error),
    #[error("the memory was saved, but its file could not be written: {0}")]
    FileNotUpdated(io::Error),
}
