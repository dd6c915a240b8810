//! The sync of one mounted store. The `impl` of [`MountedStore`] is split by step:
//!
//! | Module | Step |
//! |---|---|
//! | `lifecycle` | Opens the store with what an earlier run left, and closes it |
//! | `rescan` | Verifies and scans the directory |
//! | `delete` | Decides which missing files were deleted on purpose, and deletes their memories |
//! | `download` | Applies the store's changes to the files |
//! | `upload` | Sends the files' changes to the store |
//! | `write` | Runs a `write` or `edit` call |
//! | `report` | Tells the agent about events and unsaved files |
//!
//! Every method does blocking file I/O.
//!
//! Any method's future may be dropped at any `await`, and the process may be killed at any point. Three rules make
//! that safe:
//!
//! 1. An upload or delete is committed to the baseline before it is sent.
//! 2. Every update and delete request is conditional on the baseline's version.
//! 3. A file is read again immediately before it is replaced or removed.

mod delete;
mod download;
mod lifecycle;
mod report;
mod rescan;
mod state;
mod upload;
mod write;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use agents_api::Access;
use runner_protocol::SyncDeletions;

use self::delete::{PendingDelete, UnsavedStates};
pub use self::state::SyncTrigger;
use self::state::{BaselineStatus, LastSync, UploadFailure};
use super::activity::SessionActivity;
use super::baseline::Baseline;
use super::error::SyncError;
use super::mount::{DirectoryIntegrity, Mount};
use super::mount_config::MountConfig;
use super::options::MountLifetime;
use super::remote::{Listing, RemoteStore, RetryPolicy, fetch_listing};
use super::scan::DirectoryScan;
use super::seen::SharedSeenVersions;

/// A conflict takes one round to detect and one to resolve, and one more each time another session wins again.
const MAX_SYNC_ROUNDS: usize = 4;

pub struct MountedStore<R> {
    remote: R,
    config: MountConfig,
    mount: Mount,
    mount_lifetime: MountLifetime,
    sync_deletions: SyncDeletions,
    activity: SessionActivity,

    baseline: Baseline,
    baseline_status: BaselineStatus,
    last_sync: LastSync,
    /// Increases whenever a listing that started earlier may no longer match the baseline.
    generation: u64,
    upload_failures: HashMap<String, UploadFailure>,
    /// Unused in a read-only store.
    seen_versions: SharedSeenVersions,
    /// The paths of the memories that could not be downloaded. The agent has been told of each.
    undownloaded_paths: HashSet<String>,

    /// The last successful scan.
    scan: DirectoryScan,
    /// The error message of the last scan, if it failed.
    scan_error: Option<String>,

    /// The paths that the baseline marks as deleted.
    pending_deletes: HashMap<String, PendingDelete>,
    /// The files that were unsaved at the last settled scan.
    settled_unsaved_files: Arc<UnsavedStates>,
    /// `Repaired` from a repair until the next [`detect_deletions`](Self::detect_deletions).
    directory_integrity: DirectoryIntegrity,
    /// The number of interrupted commands before the last [`detect_deletions`](Self::detect_deletions).
    handled_interruption_count: u64,
}

impl<R: RemoteStore> MountedStore<R> {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn seen_versions(&self) -> &SharedSeenVersions {
        &self.seen_versions
    }

    /// Uploads the local changes. Given a `listing`, it also downloads and deletes. Without one, it fetches one only
    /// if the baseline needs it or a delete is due.
    pub async fn sync(&mut self, trigger: SyncTrigger, listing: Option<Listing>) -> Result<(), SyncError> {
        let result = self.run_sync_rounds(trigger, listing).await;
        self.last_sync = self.last_sync.after_sync(trigger, &result);
        self.commit_state();
        self.publish_unsaved_files();
        result
    }

    async fn run_sync_rounds(&mut self, trigger: SyncTrigger, mut listing: Option<Listing>) -> Result<(), SyncError> {
        for round in 1..=MAX_SYNC_ROUNDS {
            self.detect_deletions(trigger)?;
            let has_listing = listing.is_some();
            if let Some(listing) = listing.take() {
                let changed_file_count = self.apply_listing(listing, RetryPolicy::Sync).await?;
                if changed_file_count > 0 {
                    self.detect_deletions(trigger)?;
                }
            }
            // Upload before deleting, so that a renamed file is saved under its new path before its old path goes.
            self.upload_changed_files(trigger).await?;
            let due_deletes = self.select_due_deletes(trigger);
            if has_listing && !due_deletes.is_empty() {
                self.delete_memories(due_deletes).await?;
                // An upload may have been blocked by a memory that overlapped its path.
                return Ok(self.upload_changed_files(trigger).await?);
            }
            let needs_another_round = !due_deletes.is_empty() || self.should_refresh_baseline(trigger);
            if !needs_another_round || round == MAX_SYNC_ROUNDS {
                break;
            }
            listing = Some(fetch_listing(&self.remote, RetryPolicy::Sync).await?);
        }
        Ok(())
    }

    fn should_refresh_baseline(&self, trigger: SyncTrigger) -> bool {
        // During an outage, a listing would only delay each command's result.
        let would_delay_result = trigger == SyncTrigger::AfterCommand && self.last_sync == LastSync::Failed;
        self.baseline_status == BaselineStatus::NeedsListing && !would_delay_result
    }

    /// Prepares for requests that change the store. Their futures may be dropped before the responses arrive, so
    /// this sets [`BaselineStatus::NeedsListing`]. Returns the status to restore once every response has arrived.
    fn begin_remote_changes(&mut self) -> BaselineStatus {
        self.generation += 1;
        self.commit_state();
        std::mem::replace(&mut self.baseline_status, BaselineStatus::NeedsListing)
    }

    fn commit_state(&mut self) {
        if self.is_writable() {
            self.seen_versions.lock().commit();
        }
        self.baseline.commit();
    }

    fn is_writable(&self) -> bool {
        self.config.access() == Access::ReadWrite
    }

    /// The absolute path by which the agent knows `path`. The empty path gives the mount path.
    fn to_absolute_path(&self, path: &str) -> PathBuf {
        self.config.mount_path().join(path).components().collect()
    }
}
