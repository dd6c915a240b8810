//! The error of installing one skill.

use std::io;
use std::path::PathBuf;

use agents_api::AsRequestError;

use super::archive::ArchiveError;
use crate::fs::confined_dir::is_disk_full;

/// Why one skill is not installed. The message follows the skill's name and ID in a note.
#[derive(Debug, thiserror::Error)]
pub enum SkillError {
    #[error(transparent)]
    Api(#[from] agents_api::Error),
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error("the skill name {0:?} is not a valid directory name")]
    InvalidName(String),
    #[error("an earlier skill of the session has the name {0:?}")]
    DuplicateName(String),
    #[error("{0:?} already exists and was not created by this worker")]
    Occupied(PathBuf),
    #[error("{path:?} must be a writable directory, and not a link: {cause}")]
    UnusableSkillsDirectory { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl SkillError {
    /// Whether the cause is in the skill itself, so that no retry can succeed.
    pub fn is_permanent(&self) -> bool {
        match self {
            Self::Archive(ArchiveError::Unpack { cause, .. }) => !is_disk_full(cause),
            Self::Archive(_) | Self::InvalidName(_) | Self::DuplicateName(_) => true,
            Self::Api(_) | Self::Occupied(_) | Self::UnusableSkillsDirectory { .. } | Self::Io(_) => false,
        }
    }
}

impl AsRequestError for SkillError {
    fn as_request_error(&self) -> Option<&agents_api::Error> {
        match self {
            Self::Api(error) => Some(error),
            _ => None,
        }
    }
}
