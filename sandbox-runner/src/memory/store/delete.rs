//! Deleting memories. A missing file passes these guards before its memory is deleted:
//!
//! 1. `detect_deletions` marks it as deleted only if it is missing after a command that ran to its end, and the agent
//!    has seen the memory's latest version.
//! 2. `select_due_deletes` waits for [`DELETE_DELAY`] and for the files that it may have been renamed to, and limits the
//!    number of deletes in one sync.
//! 3. `delete_memories` checks that it is still missing, and sends a conditional request.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use runner_protocol::SyncDeletions;
use tokio::time::Instant;

use super::MountedStore;
use super::state::{
    BaselineStatus, MissingExtent, MissingFileAction, ScanContext, SyncTrigger, choose_missing_file_action,
};
use crate::memory::activity::Shutdown;
use crate::memory::baseline::SentChange;
use crate::memory::error::SyncError;
use crate::memory::mount::DirectoryIntegrity;
use crate::memory::notes::{RestoreCause, SyncEvent};
use crate::memory::remote::{RemoteStore, is_conflict, none_if_deleted};
use crate::memory::scan::{FileState, read_file_state};
use crate::memory::unsaved::UnsavedReason;
use crate::memory::validation::InvalidMemoryFile;

/// How long a file must stay missing before its memory is deleted, in case it is only being moved.
const DELETE_DELAY: Duration = Duration::from_secs(30);
/// One sync deletes at most a quarter of a store's memories, clamped to this range.
const MIN_DELETE_LIMIT: usize = 8;
const MAX_DELETE_LIMIT: usize = 50;

/// The files whose content the store lacks, by path.
pub type UnsavedStates = BTreeMap<String, FileState>;

/// A path that the baseline marks as deleted.
pub struct PendingDelete {
    marked_at: Instant,
    /// The files that were already unsaved before the command that deleted the file.
    previously_unsaved_files: Arc<UnsavedStates>,
}

impl PendingDelete {
    pub fn new(previously_unsaved_files: Arc<UnsavedStates>) -> Self {
        Self { marked_at: Instant::now(), previously_unsaved_files }
    }

    /// Whether the deleted text may have been moved into the unsaved file at `path`.
    fn may_have_moved_to(&self, path: &str, state: &FileState) -> bool {
        // The state of a file that is too large does not show whether it has grown.
        self.previously_unsaved_files.get(path) != Some(state)
            || *state == FileState::Invalid(InvalidMemoryFile::TooLarge)
    }
}

impl<R: RemoteStore> MountedStore<R> {
    /// Rescans the directory, and decides for the newly missing files whether to restore them, to mark them as
    /// deleted, or to wait until no command is running.
    pub(super) fn detect_deletions(&mut self, trigger: SyncTrigger) -> io::Result<()> {
        let commands_before = self.activity.lock().commands;
        self.rescan_directory()?;
        let commands_after = self.activity.lock().commands;
        let context = ScanContext::classify(trigger, self.handled_interruption_count, commands_before, commands_after);
        self.handled_interruption_count = commands_before.interrupted;
        let integrity = std::mem::replace(&mut self.directory_integrity, DirectoryIntegrity::Intact);

        self.unmark_recreated_files();
        let missing_paths = self.list_newly_missing_paths();
        let are_all_missing = self.scan.is_empty() && missing_paths.len() >= 2;
        let extent = if are_all_missing { MissingExtent::AllFiles } else { MissingExtent::SomeFiles };
        match choose_missing_file_action(integrity, context, extent) {
            MissingFileAction::Restore(cause) => self.schedule_restore(missing_paths, cause),
            MissingFileAction::MarkDeleted if self.is_writable() => self.mark_deleted(missing_paths),
            MissingFileAction::MarkDeleted | MissingFileAction::Wait => {}
        }
        if context == ScanContext::Settled {
            let unsaved_files = self.iter_unsaved_states().map(|(path, state)| (path.to_owned(), state.clone()));
            self.settled_unsaved_files = Arc::new(unsaved_files.collect());
        }
        self.commit_state();
        if trigger == SyncTrigger::AfterCommand {
            // The command's result may be posted before the uploads finish, and its note must list them.
            self.publish_unsaved_files();
        }
        Ok(())
    }

    /// Returns the paths that this sync may delete. Those beyond the limit wait for a later sync.
    pub(super) fn select_due_deletes(&self, trigger: SyncTrigger) -> Vec<String> {
        if self.sync_deletions != SyncDeletions::Enabled {
            return Vec::new();
        }
        let delay = match trigger {
            SyncTrigger::Mount | SyncTrigger::AfterCommand => return Vec::new(),
            SyncTrigger::Background | SyncTrigger::Unmount(Shutdown::Unclean) => DELETE_DELAY,
            SyncTrigger::Unmount(Shutdown::Clean) => Duration::ZERO,
        };
        let blocked_deletes = self.list_blocked_deletes();
        let is_due = |path: &str| {
            !blocked_deletes.contains_key(path)
                && self.pending_deletes.get(path).is_some_and(|delete| delete.marked_at.elapsed() >= delay)
        };
        let entries = self.baseline.entries();
        entries
            .iter()
            .filter(|(path, entry)| entry.is_deleted_locally && is_due(path))
            .map(|(path, _)| path.clone())
            .take((entries.len() / 4).clamp(MIN_DELETE_LIMIT, MAX_DELETE_LIMIT))
            .collect()
    }

    /// Maps each deleted path to an unsaved file that may hold its text, as after a rename to a name that the store
    /// rejects. Its memory may then be the only saved copy.
    pub(super) fn list_blocked_deletes(&self) -> BTreeMap<&str, &str> {
        if self.pending_deletes.is_empty() || self.sync_deletions != SyncDeletions::Enabled {
            return BTreeMap::new();
        }
        let waits_for_delete = |path: &str| {
            let failure = self.upload_failures.get(path);
            failure.is_some_and(|failure| matches!(failure.reason, UnsavedReason::OverlapsMemory(_)))
        };
        let unsaved_files: BTreeMap<_, _> =
            self.iter_unsaved_states().filter(|(path, _)| !waits_for_delete(path)).collect();
        let mut blocked_deletes = BTreeMap::new();
        for (path, delete) in &self.pending_deletes {
            let deleted_hash = self.baseline.get_hash(path);
            let blocking_file = unsaved_files.iter().find(|(unsaved_path, state)| {
                state.has_hash(deleted_hash) || delete.may_have_moved_to(unsaved_path, state)
            });
            blocked_deletes.extend(blocking_file.map(|(blocking_path, _)| (path.as_str(), *blocking_path)));
        }
        blocked_deletes
    }

    /// Iterates over the files that hold content which the store lacks.
    fn iter_unsaved_states(&self) -> impl Iterator<Item = (&str, &FileState)> {
        self.scan.iter().filter(|(path, state)| {
            **state != FileState::Invalid(InvalidMemoryFile::SpecialFile)
                && !state.has_hash(self.baseline.get_hash(path))
        })
    }

    /// Deletes the memories at `paths`. The baseline must just have been compared with a listing.
    pub(super) async fn delete_memories(&mut self, paths: Vec<String>) -> Result<(), SyncError> {
        self.verify_directory()?;
        let mut deletes = Vec::new();
        for path in paths {
            if read_file_state(&self.mount.directory, &path)? != FileState::Missing {
                continue;
            }
            match self.baseline.get_version(&path).cloned() {
                Some(base) => {
                    self.baseline.push_unconfirmed_change(&path, SentChange::Delete);
                    deletes.push((path, base));
                }
                // Its only upload got no response, and the listing shows that the store did not apply it.
                None => self.baseline.remove_entry(&path),
            }
        }
        let previous_status = self.begin_remote_changes();
        let results = join_all(deletes.iter().map(|(_, base)| self.remote.delete_memory(base))).await;
        self.baseline_status = previous_status;

        let mut overall_result = Ok(());
        for ((path, _), result) in deletes.iter().zip(results) {
            match none_if_deleted(result) {
                Ok(_) => {
                    self.baseline.remove_entry(path);
                    self.pending_deletes.remove(path);
                    self.seen_versions.lock().remove_path(path);
                }
                Err(error) => {
                    self.baseline_status = self.baseline_status.after_failed_change(&error);
                    // After a conflict, another session has changed the memory, so the next listing restores the file.
                    if !is_conflict(&error) {
                        overall_result = Err(error.into());
                    }
                }
            }
        }
        overall_result
    }

    /// Cancels the pending delete of each file that exists again.
    fn unmark_recreated_files(&mut self) {
        let recreated_paths: Vec<_> = self
            .baseline
            .entries()
            .iter()
            .filter(|(path, entry)| entry.is_deleted_locally && *self.scan.get_state(path) != FileState::Missing)
            .map(|(path, _)| path.clone())
            .collect();
        for path in recreated_paths {
            self.baseline.unmark_deleted(&path);
        }
        let entries = self.baseline.entries();
        self.pending_deletes.retain(|path, _| entries.get(path).is_some_and(|entry| entry.is_deleted_locally));
    }

    /// Returns the baseline's paths that have no file and are not marked as deleted.
    fn list_newly_missing_paths(&self) -> Vec<String> {
        self.baseline
            .entries()
            .iter()
            .filter(|(path, entry)| !entry.is_deleted_locally && *self.scan.get_state(path) == FileState::Missing)
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Makes the next listing download `paths`, as it does every memory with neither a file nor a baseline entry.
    pub(super) fn schedule_restore(&mut self, paths: Vec<String>, cause: RestoreCause) {
        if paths.is_empty() {
            return;
        }
        for path in &paths {
            self.baseline.remove_entry(path);
        }
        self.baseline_status = BaselineStatus::NeedsListing;
        self.report_event("", SyncEvent::FilesRestored { paths, cause });
    }

    fn mark_deleted(&mut self, paths: Vec<String>) {
        let (unseen_paths, seen_paths): (Vec<_>, Vec<_>) =
            paths.into_iter().partition(|path| self.would_delete_unseen_change(path));
        self.schedule_restore(unseen_paths, RestoreCause::UnseenChange);
        for path in seen_paths {
            if self.sync_deletions == SyncDeletions::LogOnly {
                let path = self.to_absolute_path(&path);
                tracing::info!(?path, "would delete this memory, but --memory-sync-deletions is log_only");
            }
            self.baseline.mark_deleted(&path);
            self.pending_deletes.insert(path, PendingDelete::new(self.settled_unsaved_files.clone()));
        }
    }

    /// A rename deletes nothing, so for a renamed file this moves the unseen changes to the new path instead.
    fn would_delete_unseen_change(&self, path: &str) -> bool {
        let writers = self.activity.lock().list_possible_writers();
        let mut seen_versions = self.seen_versions.lock();
        if self.sync_deletions != SyncDeletions::Enabled || !seen_versions.has_unseen_changes(path, &writers) {
            return false;
        }
        let deleted_hash = self.baseline.get_hash(path);
        // Another memory that happens to have the same text is not the target of a rename.
        let Some((new_path, _)) = self.iter_unsaved_states().find(|(_, state)| state.has_hash(deleted_hash)) else {
            return true;
        };
        seen_versions.record_rename(path, new_path);
        false
    }
}
