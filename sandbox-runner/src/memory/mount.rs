//! The directory of one mounted store: creating it, verifying that the agent has not replaced it, and removing it.

use std::io;
use std::sync::Arc;

use agents_api::Access;

use super::error::MountError;
use super::marker;
use super::mount_config::{MountConfig, ResolvedMountPoint};
use super::mount_lock::{DirectoryDisposal, MountLock};
use super::options::MountLifetime;
use super::takeover::{Takeover, UnmarkedFiles, clear_mount_path, remove_if_symlink, restore_stashed_copy};
use crate::fs::confined_dir::{ConfinedDir, DirectoryId};

pub struct Mount {
    pub directory: Arc<ConfinedDir>,
    pub directory_id: DirectoryId,
    pub initial_content: InitialContent,
    pub takeover: Takeover,
    store_id: String,
    unmarked_files: UnmarkedFiles,
    /// Where the directory is, if the mount path is a symlink to it.
    symlink_target: Option<ResolvedMountPoint>,
    lock: MountLock,
}

/// What the directory held when it was mounted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InitialContent {
    Empty,
    /// An earlier run's copy of the store.
    PreviousCopy,
}

/// The result of [`Mount::verify_and_repair`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryIntegrity {
    Intact,
    /// The directory was recreated after [`Mount::remove_if_empty`], so no file is missing.
    Recreated,
    /// The directory or its marker file had to be recreated, so files may be missing that nobody meant to delete.
    Repaired,
}

impl Mount {
    /// Takes over the mount path that `lock` protects. `baseline_directory` is the directory that the store's
    /// baseline was recorded for, if there is a baseline.
    pub fn open(
        config: &MountConfig,
        lock: MountLock,
        lifetime: MountLifetime,
        unmarked_files: UnmarkedFiles,
        baseline_directory: Option<DirectoryId>,
    ) -> Result<Self, MountError> {
        let wrap_io_error = |cause| config.wrap_io_error(cause);
        let takeover =
            clear_mount_path(config, &lock, lifetime, unmarked_files, baseline_directory).map_err(wrap_io_error)?;
        if takeover == Takeover::Refused {
            let parent = lock.mount_point().open_parent().map_err(wrap_io_error)?;
            lock.release(&parent, DirectoryDisposal::Keep).map_err(wrap_io_error)?;
            return Err(MountError::Occupied { path: config.mount_path().to_owned() });
        }
        Self::open_directory(config, lock, takeover).map_err(wrap_io_error)
    }

    fn open_directory(config: &MountConfig, lock: MountLock, takeover: Takeover) -> io::Result<Self> {
        lock.write_access(config.access())?;
        let mount_point = lock.mount_point();
        let symlink_target = if config.is_symlinked() {
            mount_point.open_parent()?.create_symlink(&mount_point.name, &config.root.target)?;
            Some(config.resolve_mount_point(&config.root.target)?)
        } else {
            None
        };
        let location = symlink_target.as_ref().unwrap_or(mount_point);
        let parent = location.open_parent()?;
        if config.access() == Access::ReadWrite && takeover != Takeover::PreviousCopy {
            restore_stashed_copy(&parent, &location.name, &config.store_id)?;
        }
        let directory = parent.ensure_subdir(&location.name)?;
        let initial_content = if directory.is_empty()? {
            marker::write_store_id(&directory, &config.store_id)?;
            InitialContent::Empty
        } else {
            InitialContent::PreviousCopy
        };
        Ok(Self {
            directory_id: directory.read_id()?,
            directory: Arc::new(directory),
            initial_content,
            takeover,
            store_id: config.store_id.clone(),
            unmarked_files: UnmarkedFiles::Foreign,
            symlink_target,
            lock,
        })
    }

    /// Checks that the directory is still this store's, and recreates it or its marker file where that is safe.
    pub fn verify_and_repair(&mut self) -> io::Result<DirectoryIntegrity> {
        let location = self.location();
        let directory = location.open_parent()?.ensure_subdir(&location.name)?;
        let directory_id = directory.read_id()?;
        let is_same_directory = directory_id == self.directory_id;
        let (was_removed, repaired) = match self.unmarked_files {
            UnmarkedFiles::WrittenByAgent => (true, DirectoryIntegrity::Recreated),
            UnmarkedFiles::Foreign => (false, DirectoryIntegrity::Repaired),
        };
        let mut integrity = DirectoryIntegrity::Intact;
        match marker::read_store_id(&directory) {
            Some(store_id) if store_id == self.store_id => {}
            None if is_same_directory || was_removed || directory.is_empty()? => {
                // A directory with the marker's name is removed only if it is empty, since its files are the agent's.
                let _ = directory.remove_empty_dir(marker::FILE_NAME);
                marker::write_store_id(&directory, &self.store_id)?;
                integrity = repaired;
            }
            // The origin of these files is unknown, so they must not be uploaded to this store.
            _ => {
                return Err(io::Error::other(format!(
                    "the directory was replaced by one that is not marked as this store's. If its files \
                     belong in the store, put the two lines `{}` and `{}` in {}",
                    marker::VERSION_LINE,
                    self.store_id,
                    marker::FILE_NAME
                )));
            }
        }
        if !is_same_directory {
            self.directory = Arc::new(directory);
            self.directory_id = directory_id;
            integrity = repaired;
        }
        self.unmarked_files = UnmarkedFiles::Foreign;
        Ok(integrity)
    }

    /// Removes the directory if it holds only the marker file, so that a command fails to write into a store that is
    /// not mounted. The mount path stays locked, and the next [`verify_and_repair`](Self::verify_and_repair) adopts
    /// whatever the agent creates there.
    pub fn remove_if_empty(&mut self) -> io::Result<()> {
        let has_files = self.directory.list_names()?.any(|name| !name.is_ok_and(|name| name == marker::FILE_NAME));
        if has_files || self.takeover == Takeover::EmptyUserDirectory {
            return Ok(());
        }
        self.unmarked_files = UnmarkedFiles::WrittenByAgent;
        self.directory.remove_tree(marker::FILE_NAME)?;
        let location = self.location();
        location.open_parent()?.remove_empty_dir(&location.name)
    }

    /// Releases the mount path. Blocks while it removes files.
    pub fn close(self, disposal: DirectoryDisposal) -> io::Result<()> {
        if disposal == DirectoryDisposal::Remove {
            self.remove_directory()?;
        }
        let mount_point = self.lock.mount_point();
        let mount_parent = mount_point.open_parent()?;
        if disposal == DirectoryDisposal::Remove && self.symlink_target.is_some() {
            remove_if_symlink(&mount_parent, &mount_point.name)?;
        }
        self.lock.release(&mount_parent, disposal)
    }

    fn remove_directory(&self) -> io::Result<()> {
        let location = self.location();
        let parent = location.open_parent()?;
        // Remove the marker last, so that the next run still recognizes the directory if this one is killed.
        for name in self.directory.list_names()? {
            let name = name?;
            if name != marker::FILE_NAME {
                self.directory.remove_tree(name)?;
            }
        }
        self.directory.remove_tree(marker::FILE_NAME)?;
        if self.takeover != Takeover::EmptyUserDirectory {
            parent.remove_empty_dir(&location.name)?;
        }
        Ok(())
    }

    /// Where the directory itself is.
    fn location(&self) -> &ResolvedMountPoint {
        self.symlink_target.as_ref().unwrap_or(self.lock.mount_point())
    }
}
