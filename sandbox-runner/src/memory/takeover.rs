//! Clears a locked mount path of whatever an earlier run, another store or the agent left there, without deleting
//! anything that could be the only copy of an edit.

use std::io::{self, ErrorKind};

use agents_api::Access;

use super::baseline::StoredBaseline;
use super::marker;
use super::mount_config::MountConfig;
use super::mount_lock::MountLock;
use super::options::MountLifetime;
use super::version::ContentHash;
use crate::fs::confined_dir::{ConfinedDir, DirectoryId, file_type};

/// The state of the mount path after [`clear_mount_path`].
#[derive(Debug, PartialEq, Eq)]
pub enum Takeover {
    /// Nothing is at the path.
    Vacant,
    /// Nothing is at the path, because the agent's files were renamed to `new_name`.
    ForeignFilesMoved { new_name: String },
    /// An empty directory is at the path. It is the user's, so it stays when the store is unmounted.
    EmptyUserDirectory,
    /// An earlier run's copy of this store is at the path.
    PreviousCopy,
    /// The user's files are at the path, so the store cannot be mounted.
    Refused,
}

/// Whose files are in a directory at the mount path that has no marker file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnmarkedFiles {
    Foreign,
    /// The path was vacant when a mount failed in this run, so the agent has since written them for this store.
    WrittenByAgent,
}

/// What is known about the access with which a store's copy was mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CopyAccess {
    /// The copy may hold edits that must be uploaded.
    ReadWrite,
    ReadOnly,
    /// Only the lock file says that it is read-only, so its edits can be neither uploaded nor removed.
    Unverified,
}

impl CopyAccess {
    /// `baseline_access` is from the state directory, and `lock_file_access` from a file that the agent can write.
    fn determine(baseline_access: Option<Access>, lock_file_access: Access) -> Self {
        match (baseline_access, lock_file_access) {
            (Some(Access::ReadWrite), _) | (None, Access::ReadWrite) => Self::ReadWrite,
            (Some(Access::ReadOnly), _) => Self::ReadOnly,
            (None, Access::ReadOnly) => Self::Unverified,
        }
    }
}

/// What is at the mount path before [`clear_mount_path`].
enum ExistingEntry {
    Missing,
    EmptyDirectory,
    StoreCopy {
        store_id: String,
        directory_id: DirectoryId,
    },
    /// A directory with files and no marker file.
    UnmarkedDirectory,
    /// A file or a symlink.
    NotDirectory,
}

/// `baseline_directory` is the directory that this store's baseline was recorded for, if there is a baseline.
pub fn clear_mount_path(
    config: &MountConfig,
    lock: &MountLock,
    lifetime: MountLifetime,
    unmarked_files: UnmarkedFiles,
    baseline_directory: Option<DirectoryId>,
) -> io::Result<Takeover> {
    let parent = lock.mount_point().open_parent()?;
    let name = lock.mount_point().name.as_str();
    let lock_file_access = lock.read_access()?;
    if lock_file_access == Access::ReadOnly {
        remove_if_symlink(&parent, name)?;
    }
    let displace_files = || -> io::Result<Takeover> {
        let new_name = rename_to_unused_name(&parent, name, format!("{name}.displaced"))?;
        Ok(Takeover::ForeignFilesMoved { new_name })
    };
    match classify_entry(&parent, name, config, baseline_directory)? {
        ExistingEntry::Missing => {}
        ExistingEntry::EmptyDirectory if config.is_symlinked() => parent.remove_empty_dir(name)?,
        ExistingEntry::EmptyDirectory => return Ok(Takeover::EmptyUserDirectory),
        ExistingEntry::StoreCopy { store_id, directory_id } => {
            let is_same_store = store_id == config.store_id && !config.is_symlinked();
            let baseline_access = if is_same_store && baseline_directory == Some(directory_id) {
                Some(config.access())
            } else {
                find_baseline_access(config, &store_id, directory_id)
            };
            match (CopyAccess::determine(baseline_access, lock_file_access), config.access()) {
                (CopyAccess::ReadWrite, Access::ReadWrite) | (CopyAccess::ReadOnly, Access::ReadOnly)
                    if is_same_store =>
                {
                    return Ok(Takeover::PreviousCopy);
                }
                (CopyAccess::ReadOnly, _) => {
                    parent.remove_tree(name)?;
                    // A new directory can get the same ID on a file system without birth times.
                    let _ = std::fs::remove_file(config.get_baseline_path(&store_id, Access::ReadOnly));
                }
                (CopyAccess::Unverified, _) => return displace_files(),
                (CopyAccess::ReadWrite, _) => {
                    // The next session with write access to the copy's store restores and uploads it.
                    let new_name = rename_to_unused_name(&parent, name, stash_name(name, &store_id))?;
                    tracing::warn!(store_id, new_name, "renamed a memory directory that an earlier run left");
                }
            }
        }
        ExistingEntry::UnmarkedDirectory
            if unmarked_files == UnmarkedFiles::WrittenByAgent && config.access() == Access::ReadWrite =>
        {
            marker::write_store_id(&parent.open_subdir(name)?, &config.store_id)?;
            return Ok(Takeover::PreviousCopy);
        }
        ExistingEntry::UnmarkedDirectory | ExistingEntry::NotDirectory => {
            return if lifetime == MountLifetime::Session { displace_files() } else { Ok(Takeover::Refused) };
        }
    }
    Ok(Takeover::Vacant)
}

/// Returns the access of the mount of `store_id` whose baseline was recorded for `directory_id`, if there is one.
fn find_baseline_access(config: &MountConfig, store_id: &str, directory_id: DirectoryId) -> Option<Access> {
    [Access::ReadWrite, Access::ReadOnly].into_iter().find(|access| {
        let baseline = StoredBaseline::load(&config.get_baseline_path(store_id, *access));
        baseline.is_some_and(|baseline| baseline.origin.directory_id == directory_id)
    })
}

/// Moves the copy of `store_id` back to `name`, if an earlier [`clear_mount_path`] stashed one.
pub fn restore_stashed_copy(parent: &ConfinedDir, name: &str, store_id: &str) -> io::Result<()> {
    let stash_name = stash_name(name, store_id);
    if parent.contains(&stash_name)? {
        parent.rename(&stash_name, parent, name)?;
    }
    Ok(())
}

pub fn remove_if_symlink(parent: &ConfinedDir, name: &str) -> io::Result<()> {
    if parent.stat_if_exists(name)?.is_some_and(|stat| file_type(&stat).is_symlink()) {
        parent.remove_file(name)?;
    }
    Ok(())
}

fn classify_entry(
    parent: &ConfinedDir,
    name: &str,
    config: &MountConfig,
    baseline_directory: Option<DirectoryId>,
) -> io::Result<ExistingEntry> {
    let directory = match parent.open_subdir(name) {
        Ok(directory) => directory,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ExistingEntry::Missing),
        Err(_) => return Ok(ExistingEntry::NotDirectory),
    };
    let directory_id = directory.read_id()?;
    Ok(match marker::read_store_id(&directory) {
        Some(store_id) => ExistingEntry::StoreCopy { store_id, directory_id },
        // The marker is damaged, but the baseline identifies the directory.
        None if baseline_directory.is_some_and(|id| id.is_provably_same(directory_id)) => {
            ExistingEntry::StoreCopy { store_id: config.store_id.clone(), directory_id }
        }
        None if directory.is_empty()? => ExistingEntry::EmptyDirectory,
        None => ExistingEntry::UnmarkedDirectory,
    })
}

/// Renames `name` to `preferred_name`, with a random suffix if that exists. Returns the new name.
fn rename_to_unused_name(parent: &ConfinedDir, name: &str, preferred_name: String) -> io::Result<String> {
    let new_name = if parent.contains(&preferred_name)? {
        format!("{preferred_name}-{:08x}", fastrand::u32(..))
    } else {
        preferred_name
    };
    parent.rename(name, parent, &new_name)?;
    Ok(new_name)
}

/// The name under which a copy of `store_id` is kept while another mount uses `name`.
fn stash_name(name: &str, store_id: &str) -> String {
    format!(".{name}.kept-{}", ContentHash::from_content(store_id).as_short_hex())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn baseline_takes_precedence_over_the_lock_file() {
        // The baseline's access, then the expected result if the lock file says read-write and read-only.
        for (baseline_access, expected) in [
            (Some(Access::ReadWrite), [CopyAccess::ReadWrite; 2]),
            (Some(Access::ReadOnly), [CopyAccess::ReadOnly; 2]),
            (None, [CopyAccess::ReadWrite, CopyAccess::Unverified]),
        ] {
            let determine = |lock_file_access| CopyAccess::determine(baseline_access, lock_file_access);
            assert_eq!([Access::ReadWrite, Access::ReadOnly].map(determine), expected, "{baseline_access:?}");
        }
    }
}
