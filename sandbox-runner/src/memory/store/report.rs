//! Telling the agent and the log about sync events and unsaved files.

use runner_protocol::SyncDeletions;

use super::MountedStore;
use super::state::{BaselineStatus, LastSync};
use crate::memory::baseline::BaselineEntry;
use crate::memory::notes::SyncEvent;
use crate::memory::remote::RemoteStore;
use crate::memory::scan::FileState;
use crate::memory::unsaved::{UnsavedFile, UnsavedReason};
use crate::memory::validation::InvalidMemoryFile;
use crate::memory::version::ContentHash;

impl<R: RemoteStore> MountedStore<R> {
    /// Logs `event` and queues it for the next note. The empty `path` means the store's directory.
    pub(super) fn report_event(&self, path: &str, event: SyncEvent) {
        self.activity.report_event(&self.config.store_id, self.to_absolute_path(path), event);
    }

    /// Makes the current unsaved files available to the next note.
    pub(super) fn publish_unsaved_files(&self) {
        let mut unsaved_files = self.list_unsaved_files();
        for (path, blocking_path) in self.list_blocked_deletes() {
            // A delete that only waits for an upload in progress needs nothing from the agent.
            if self.upload_failures.contains_key(blocking_path) || !self.scan.get_state(blocking_path).is_valid() {
                let reason = UnsavedReason::DeleteBlocked(self.to_absolute_path(blocking_path));
                unsaved_files.push(self.build_unsaved_file(path, reason, None));
            }
        }
        self.activity.lock().notes.set_unsaved_files(self.config.mount_path(), unsaved_files);
    }

    /// Returns every change that would be lost if the directory and the baseline were removed.
    pub(super) fn list_changes_to_keep(&self) -> Vec<UnsavedFile> {
        if !self.is_writable() && self.scan_error.is_none() {
            return Vec::new();
        }
        let mut changes = self.list_unsaved_files();
        // A symlink, FIFO or device holds no text.
        changes.retain(|file| file.reason != UnsavedReason::InvalidFile(InvalidMemoryFile::SpecialFile));
        changes.extend(self.baseline.entries().iter().filter_map(|(path, entry)| {
            Some(self.build_unsaved_file(path, self.get_unsaved_entry_reason(path, entry)?, None))
        }));
        changes
    }

    /// Returns every file that is invalid or differs from the baseline, sorted by path.
    fn list_unsaved_files(&self) -> Vec<UnsavedFile> {
        if let Some(message) = &self.scan_error {
            return vec![self.build_unsaved_file("", UnsavedReason::ScanFailed(message.clone()), None)];
        }
        let mut unsaved_files: Vec<_> = self
            .scan
            .iter()
            .filter_map(|(path, state)| match state {
                FileState::Invalid(reason) => {
                    Some(self.build_unsaved_file(path, UnsavedReason::InvalidFile(*reason), None))
                }
                FileState::Valid(hash) if self.baseline.get_hash(path) != Some(hash) => {
                    Some(self.build_unsaved_file(path, self.get_unsaved_edit_reason(path, hash), Some(hash.clone())))
                }
                FileState::Valid(_) | FileState::Missing => None,
            })
            .collect();
        unsaved_files.sort_by(|left, right| left.path.cmp(&right.path));
        unsaved_files
    }

    /// Why the store lacks the content with `hash` at `path`.
    fn get_unsaved_edit_reason(&self, path: &str, hash: &ContentHash) -> UnsavedReason {
        match self.upload_failures.get(path) {
            _ if !self.is_writable() => UnsavedReason::ReadOnlyStore,
            Some(failure) if failure.content_hash == *hash => failure.reason.clone(),
            _ if self.last_sync == LastSync::Never => UnsavedReason::StoreNotMounted,
            _ => UnsavedReason::UploadPending,
        }
    }

    /// Whether `entry` records an unsaved change that no file shows, and which.
    fn get_unsaved_entry_reason(&self, path: &str, entry: &BaselineEntry) -> Option<UnsavedReason> {
        if entry.is_deleted_locally && self.sync_deletions == SyncDeletions::Enabled {
            return Some(UnsavedReason::DeletePending);
        }
        let is_reverted = self.baseline_status == BaselineStatus::NeedsListing
            && !entry.unconfirmed_changes.is_empty()
            && self.scan.get_state(path).has_hash(entry.synced_hash());
        is_reverted.then_some(UnsavedReason::UnconfirmedChangeReverted)
    }

    fn build_unsaved_file(&self, path: &str, reason: UnsavedReason, content_hash: Option<ContentHash>) -> UnsavedFile {
        UnsavedFile { path: self.to_absolute_path(path), reason, content_hash }
    }
}
