//! The lock that gives one session at a time the use of a mount path.
//!
//! Sessions on one machine can have the same mount path, even for different stores. The lock is an advisory lock on
//! the file `.<name>.lock` beside the directory, so it works between processes and is released when one is killed.
//!
//! The file also records whether the directory is a read-only copy, and in that case stays as long as the directory
//! does: a later session with write access must not upload the edits that were made to such a copy, even if it has
//! another state directory. The agent can write this file, so its content never justifies removing anything.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use agents_api::Access;
use tokio::time::{Instant, sleep};

use super::mount_config::ResolvedMountPoint;
use crate::fs::confined_dir::{ConfinedDir, file_type};

/// The content of the lock file for a read-only copy. For a writable copy the file is empty.
const READ_ONLY_CONTENT: &[u8] = b"read-only\n";
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What happens to the directory at a mount path when its lock is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryDisposal {
    Keep,
    Remove,
}

pub struct MountLock {
    mount_point: ResolvedMountPoint,
    file: File,
}

impl MountLock {
    /// Returns `None` if another session still holds the lock at `deadline`.
    pub async fn acquire(mount_point: &ResolvedMountPoint, deadline: Instant) -> io::Result<Option<Self>> {
        let mut lock = Self::try_acquire(mount_point)?;
        if lock.is_none() && Instant::now() < deadline {
            tracing::warn!(directory = mount_point.name, "waiting for another session to release a memory directory");
        }
        while lock.is_none() && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
            lock = Self::try_acquire(mount_point)?;
        }
        Ok(lock)
    }

    fn try_acquire(mount_point: &ResolvedMountPoint) -> io::Result<Option<Self>> {
        let parent = mount_point.open_parent()?;
        let file_name = lock_file_name(mount_point);
        // The agent must not be able to block later runs by putting something else at this name.
        if parent.stat_if_exists(&file_name)?.is_some_and(|stat| !file_type(&stat).is_file() || stat.st_nlink > 1) {
            parent.remove_tree(&file_name)?;
        }
        let file = parent.open_or_create_file(&file_name)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            other => other?,
        }
        // The previous holder may have unlinked the file after it was opened here. A lock on it would exclude nobody.
        Ok(is_linked(&file)?.then(|| Self { mount_point: mount_point.clone(), file }))
    }

    /// The mount path that is locked.
    pub fn mount_point(&self) -> &ResolvedMountPoint {
        &self.mount_point
    }

    /// Reads the access that the directory was last mounted with, unless the agent has changed the file.
    pub fn read_access(&self) -> io::Result<Access> {
        Ok(if self.file.metadata()?.len() > 0 { Access::ReadOnly } else { Access::ReadWrite })
    }

    pub fn write_access(&self, access: Access) -> io::Result<()> {
        match access {
            Access::ReadOnly => self.file.write_all_at(READ_ONLY_CONTENT, 0),
            Access::ReadWrite => self.file.set_len(0),
        }
    }

    /// Releases the lock and removes its file from `parent`, unless the file marks a read-only copy that is kept.
    pub fn release(self, parent: &ConfinedDir, disposal: DirectoryDisposal) -> io::Result<()> {
        let marks_kept_copy = disposal == DirectoryDisposal::Keep && self.read_access()? == Access::ReadOnly;
        if is_linked(&self.file)? && !marks_kept_copy {
            parent.remove_file(lock_file_name(&self.mount_point))?;
        }
        Ok(())
    }
}

fn lock_file_name(mount_point: &ResolvedMountPoint) -> String {
    format!(".{}.lock", mount_point.name)
}

fn is_linked(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.nlink() > 0)
}
