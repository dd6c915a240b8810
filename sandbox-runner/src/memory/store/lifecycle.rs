//! Opening a store with what an earlier run left, and closing it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use agents_api::Access;

use super::MountedStore;
use super::delete::PendingDelete;
use super::state::{BaselineStatus, LastSync, SyncTrigger};
use crate::fs::confined_dir::ConfinedDir;
use crate::fs::paths::split_parent;
use crate::memory::activity::{SessionActivity, Shutdown};
use crate::memory::baseline::{Baseline, BaselineEntries, BaselineOrigin, StoredBaseline};
use crate::memory::error::MountError;
use crate::memory::mount::{DirectoryIntegrity, InitialContent, Mount};
use crate::memory::mount_config::MountConfig;
use crate::memory::mount_lock::{DirectoryDisposal, MountLock};
use crate::memory::notes::SyncEvent;
use crate::memory::options::{MemoryOptions, MountLifetime};
use crate::memory::remote::RemoteStore;
use crate::memory::scan::{DirectoryScan, FileState};
use crate::memory::seen::{SeenVersions, prune_records};
use crate::memory::takeover::{Takeover, UnmarkedFiles};
use crate::memory::unsaved::UnsavedFile;

impl<R: RemoteStore> MountedStore<R> {
    /// Takes over the directory and the baseline that an earlier run left. Sends no request.
    pub fn open(
        remote: R,
        config: MountConfig,
        lock: MountLock,
        unmarked_files: UnmarkedFiles,
        options: &MemoryOptions,
        activity: SessionActivity,
    ) -> Result<Self, MountError> {
        let stored_baseline = StoredBaseline::load(&config.baseline_path);
        let baseline_directory = stored_baseline.as_ref().map(|baseline| baseline.origin.directory_id);
        let mount = Mount::open(&config, lock, options.mount_lifetime, unmarked_files, baseline_directory)?;
        if let Takeover::ForeignFilesMoved { new_name } = &mount.takeover {
            let new_path = config.mount_path().with_file_name(new_name);
            let event = SyncEvent::ForeignFilesMoved { store_id: config.store_id.clone(), new_path };
            activity.report_event(&config.store_id, config.mount_path().to_owned(), event);
        }

        let cached_scan = DirectoryScan::load_hash_cache(&config.hash_cache_path);
        let scan =
            DirectoryScan::capture(&mount.directory, &cached_scan).map_err(|cause| config.wrap_io_error(cause))?;
        remove_temporary_files(&mount.directory, &scan);
        let origin = BaselineOrigin::for_current_boot(mount.directory_id);
        let entries = match stored_baseline {
            Some(stored) if mount.initial_content == InitialContent::PreviousCopy => {
                select_valid_entries(stored, &origin, &scan, config.access())
            }
            _ => BaselineEntries::new(),
        };
        let pending_deletes = entries
            .iter()
            .filter(|(_, entry)| entry.is_deleted_locally)
            .map(|(path, _)| (path.clone(), PendingDelete::new(Arc::default())))
            .collect();
        let baseline = Baseline::create(config.baseline_path.clone(), origin, entries)
            .map_err(|cause| MountError::Baseline { path: config.baseline_path.clone(), cause })?;

        // A directory that is kept for one run only may have been left by another session.
        let initial_versions = baseline.iter_hashes().filter(|_| options.mount_lifetime == MountLifetime::Session);
        let seen_versions = SeenVersions::open(&config.seen_path, mount.directory.clone(), initial_versions);

        Ok(Self {
            remote,
            config,
            mount,
            mount_lifetime: options.mount_lifetime,
            sync_deletions: options.sync_deletions,
            activity,
            baseline,
            baseline_status: BaselineStatus::NeedsListing,
            last_sync: LastSync::Never,
            generation: 0,
            upload_failures: HashMap::new(),
            seen_versions,
            undownloaded_paths: HashSet::new(),
            scan,
            scan_error: None,
            pending_deletes,
            settled_unsaved_files: Arc::default(),
            directory_integrity: DirectoryIntegrity::Intact,
            handled_interruption_count: 0,
        })
    }

    /// While the initial download has not completed, tells the agent which files are unsaved, and removes the
    /// directory if it is empty.
    pub fn suspend_directory(&mut self) {
        // An error is published as an unsaved change.
        let result = self.rescan_directory();
        self.publish_unsaved_files();
        if result.is_ok() {
            let _ = self.mount.remove_if_empty();
        }
    }

    /// Whether the directory has a change that the store lacks.
    pub fn needs_final_sync(&mut self, shutdown: Shutdown) -> bool {
        self.scan.invalidate_read_files();
        self.detect_deletions(SyncTrigger::Unmount(shutdown)).is_ok() && !self.list_changes_to_keep().is_empty()
    }

    /// Releases the mount path, and returns the changes that the store lacks. If there are any, the directory and the
    /// baseline stay for the next run.
    pub fn close(mut self) -> Vec<UnsavedFile> {
        // A background process may have written during the final sync. An error is returned as an unsaved change.
        let _ = self.rescan_directory();
        let unsaved_files = self.list_changes_to_keep();
        self.commit_state();
        let disposal = if self.mount_lifetime == MountLifetime::Run && unsaved_files.is_empty() {
            self.baseline.remove_file();
            let _ = std::fs::remove_file(&self.config.hash_cache_path);
            DirectoryDisposal::Remove
        } else {
            self.write_hash_cache();
            DirectoryDisposal::Keep
        };
        if self.mount_lifetime == MountLifetime::Run && self.is_writable() {
            let _ = prune_records(&self.config.seen_path);
        }
        if let Err(error) = self.mount.close(disposal) {
            tracing::warn!(path = ?self.config.mount_path(), %error, "cannot clean up a memory directory");
        }
        unsaved_files
    }

    /// An error is only logged, because the next run then reads the files instead.
    pub(super) fn write_hash_cache(&self) {
        if let Err(error) = self.scan.write_hash_cache(&self.config.hash_cache_path) {
            tracing::warn!(path = ?self.config.hash_cache_path, %error, "cannot write the memory hash cache");
        }
    }
}

fn remove_temporary_files(root: &ConfinedDir, scan: &DirectoryScan) {
    for path in &scan.temporary_paths {
        let (parent_path, name) = split_parent(path);
        let _ = root.open_nested_dir(parent_path).and_then(|parent| parent.remove_file(name));
    }
}

/// Returns the entries of an earlier run's baseline that still describe the files. A path that loses its entry is
/// downloaded if its file is missing, and is a conflict if its file differs from the memory.
fn select_valid_entries(
    stored: StoredBaseline,
    current_origin: &BaselineOrigin,
    scan: &DirectoryScan,
    access: Access,
) -> BaselineEntries {
    // In another directory or after a reboot, a file that differs from its entry may be older than the entry.
    let are_differences_edits = stored.origin == *current_origin && access == Access::ReadWrite;
    let mut entries = stored.entries;
    entries.retain(|path, entry| match scan.get_state(path) {
        // The earlier run may have been killed during a command that was moving the file.
        FileState::Missing => entry.is_deleted_locally,
        state => are_differences_edits || state.has_hash(entry.synced_hash()),
    });
    entries
}
