//! The lexical rules for the paths that the file tools accept. Nothing here accesses the file system.

use std::path::{Component, Path, PathBuf};

use runner_protocol::is_unprintable;

const MAX_PATH_BYTES: usize = 4096;
/// The maximum number of components in a path.
pub const MAX_PATH_DEPTH: usize = 128;

/// Why a file tool rejects a path. The model reads the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("the path is empty")]
    Empty,
    #[error("the path is longer than {MAX_PATH_BYTES} bytes")]
    TooLong,
    #[error("the path is deeper than {MAX_PATH_DEPTH} levels")]
    TooDeep,
    #[error("the path has a control or text-direction character")]
    UnprintableCharacter,
    #[error("the path names a directory")]
    TrailingSlash,
}

/// Joins `path` to `base`, and collapses `.` and `..` without following symlinks.
pub fn normalize_path(base: &Path, path: impl AsRef<Path>) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in base.join(path).components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            Component::CurDir => {}
            other => normalized.push(other),
        }
    }
    normalized
}

/// Rejects a path that no file tool accepts.
pub fn validate_path(path: &str) -> Result<(), PathError> {
    if path.is_empty() {
        Err(PathError::Empty)
    } else if path.len() > MAX_PATH_BYTES {
        Err(PathError::TooLong)
    } else if Path::new(path).components().count() > MAX_PATH_DEPTH {
        Err(PathError::TooDeep)
    } else if path.contains(is_unprintable) {
        Err(PathError::UnprintableCharacter)
    } else {
        Ok(())
    }
}

/// Like [`validate_path`], but also rejects a path that can only name a directory.
pub(crate) fn validate_file_path(path: &str) -> Result<(), PathError> {
    validate_path(path)?;
    if path.ends_with('/') { Err(PathError::TrailingSlash) } else { Ok(()) }
}
