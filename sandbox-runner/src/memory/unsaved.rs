//! Local changes that a memory store does not have.

use std::fmt;
use std::path::{Path, PathBuf};

use runner_protocol::escape_unprintable;

use super::validation::InvalidMemoryFile;
use super::version::ContentHash;

const UPLOAD_PENDING_MESSAGE: &str = "not uploaded yet; the upload will be retried";

/// A change in a memory store's directory that the store does not have. It displays as `<path>: <reason>`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UnsavedFile {
    /// The absolute path of the file, or the mount path if the whole directory is affected.
    pub path: PathBuf,
    /// Why the change is not saved.
    pub reason: UnsavedReason,
    /// Takes part in equality, so that the agent is told again when new content fails for the same reason.
    pub(super) content_hash: Option<ContentHash>,
}

impl UnsavedFile {
    /// Returns a value that is equal for every attempt to save the same content. An API error message is left out,
    /// because it names its request.
    pub(super) fn to_report_key(&self) -> Self {
        let mut key = self.clone();
        if let UnsavedReason::UploadFailed(message) | UnsavedReason::UploadBlocked(message) = &mut key.reason {
            message.clear();
        }
        key
    }
}

impl fmt::Display for UnsavedFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", escape_path(&self.path), self.reason)
    }
}

/// Why a change in a memory store's directory is not saved.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum UnsavedReason {
    /// The file cannot be a memory.
    #[error(transparent)]
    InvalidFile(InvalidMemoryFile),
    /// The session has read-only access to the store.
    #[error("the memory store is read-only")]
    ReadOnlyStore,
    /// The file was written while the store was not mounted.
    #[error("the memory store is not mounted; the file will be uploaded when it is")]
    StoreNotMounted,
    /// The upload has not started or not finished.
    #[error("{UPLOAD_PENDING_MESSAGE}")]
    UploadPending,
    /// The last upload failed with this API error message, and will be retried.
    #[error("{UPLOAD_PENDING_MESSAGE} ({0})")]
    UploadFailed(String),
    /// The API rejected the path or the content with this message. The upload is not retried until the file changes.
    #[error("{0}")]
    UploadRejected(String),
    /// The API reported a conflict, with this message, that no other memory caused. The upload will be retried.
    #[error("{0}")]
    UploadBlocked(String),
    /// The store has a memory at this path, which is an ancestor or a descendant of the file's path.
    #[error("{} must be deleted from the store first", escape_path(.0))]
    OverlapsMemory(PathBuf),
    /// The file was deleted, and its memory still exists.
    #[error("deleted locally, but not yet in the store")]
    DeletePending,
    /// The file was deleted, and the unsaved file at this path may be the only copy of its text.
    #[error("deleted locally, but kept in the store until {} is saved or removed", escape_path(.0))]
    DeleteBlocked(PathBuf),
    /// A change was sent without a response, and the file was then reverted.
    #[error("the store may hold a change that has since been reverted locally")]
    UnconfirmedChangeReverted,
    /// The directory cannot be scanned, for the reason in this message.
    #[error("nothing in it is synced: {0}")]
    ScanFailed(String),
}

/// Formats `path` for one line of a note or a log, escaping the characters that could forge another line.
pub fn escape_path(path: &Path) -> String {
    escape_unprintable(&path.to_string_lossy()).into_owned()
}
