//! Sending the files' changes to the store.

use futures::future::join_all;

use super::MountedStore;
use super::state::{BaselineStatus, SyncTrigger, UploadFailure};
use crate::memory::baseline::SentChange;
use crate::memory::notes::RestoreCause;
use crate::memory::plan::{SyncAction, choose_action};
use crate::memory::remote::{RemoteStore, is_conflict, is_permanent_rejection, is_unrecognized_conflict, save_memory};
use crate::memory::scan::read_text;
use crate::memory::unsaved::UnsavedReason;
use crate::memory::version::{ContentHash, MemoryVersion};

const MAX_CONCURRENT_UPLOADS: usize = 32;

/// The content of a file, read for one request.
struct Upload<'a> {
    path: &'a str,
    hash: ContentHash,
    text: String,
}

impl<R: RemoteStore> MountedStore<R> {
    /// Uploads each file that differs from the baseline. This needs no listing: it assumes that the store matches the
    /// baseline, and the API responds with a conflict if it does not.
    pub(super) async fn upload_changed_files(&mut self, trigger: SyncTrigger) -> agents_api::Result<()> {
        self.upload_failures.retain(|path, failure| self.scan.get_state(path).has_hash(Some(&failure.content_hash)));
        let mut changed_paths = Vec::new();
        for (path, local) in self.scan.iter() {
            let base = self.baseline.get_hash(path);
            if choose_action(base, local, base, self.config.access()) == SyncAction::Upload
                && self.upload_failures.get(path).is_none_or(|failure| failure.should_retry(trigger))
            {
                changed_paths.push(path.to_owned());
            }
        }
        changed_paths.sort();
        for paths in changed_paths.chunks(MAX_CONCURRENT_UPLOADS) {
            self.upload_batch(paths).await?;
        }
        Ok(())
    }

    async fn upload_batch(&mut self, paths: &[String]) -> agents_api::Result<()> {
        let uploads: Vec<_> = paths.iter().filter_map(|path| self.prepare_upload(path)).collect();
        let previous_status = self.begin_remote_changes();
        let requests = uploads
            .iter()
            .map(|upload| save_memory(&self.remote, upload.path, &upload.text, self.baseline.get_version(upload.path)));
        let results = join_all(requests).await;
        self.baseline_status = previous_status;

        let mut overall_result = Ok(());
        for (upload, result) in uploads.into_iter().zip(results) {
            if let Err(error) = self.apply_upload_result(upload, result) {
                overall_result = Err(error);
            }
        }
        self.commit_state();
        overall_result
    }

    /// Reads the file and records the change as unconfirmed. Returns `None` if the file cannot be uploaded yet.
    fn prepare_upload<'a>(&mut self, path: &'a str) -> Option<Upload<'a>> {
        // If the file has become invalid or missing since the scan, the next scan reports that.
        let (hash, text) = read_text(&self.mount.directory, path)?;
        if self.is_stale_command_write(path, &hash, &text) {
            self.reject_stale_file(path, &text);
            return None;
        }
        if let Some(other_path) = self.baseline.find_overlapping_path(path) {
            let reason = UnsavedReason::OverlapsMemory(self.to_absolute_path(other_path));
            self.record_upload_failure(path, hash, reason);
            return None;
        }
        self.seen_versions.lock().record_own_write(path, &hash);
        self.baseline.push_unconfirmed_change(path, SentChange::Upload(hash.clone()));
        Some(Upload { path, hash, text })
    }

    /// Whether `text`, which a command wrote to `path`, would replace a change that the agent has not seen.
    pub(super) fn is_stale_command_write(&self, path: &str, hash: &ContentHash, text: &str) -> bool {
        let writers = self.activity.lock().list_possible_writers();
        self.baseline.get_hash(path).is_some_and(|base_hash| base_hash != hash)
            && self.seen_versions.lock().is_stale(path, text, &writers)
    }

    /// The file is not based on the baseline's version, so the two sides have no known version in common. The next
    /// listing then keeps both, like any other conflict.
    fn reject_stale_file(&mut self, path: &str, text: &str) {
        let is_command_running = self.activity.lock().commands.running > 0;
        if !text.is_empty() {
            self.baseline.remove_entry(path);
            self.baseline_status = BaselineStatus::NeedsListing;
        } else if !is_command_running {
            // An empty file gets no conflict copy, so the output of a command that still has it open would be lost.
            self.schedule_restore(vec![path.to_owned()], RestoreCause::UnseenChange);
        }
    }

    /// Records that the store has saved `text`, which this session wrote, as `version`.
    pub(super) fn record_saved_version(&mut self, path: &str, version: MemoryVersion, text: &str) {
        let is_new_memory = self.baseline.get_version(path).is_none_or(|base| base.memory_id != version.memory_id);
        let mut seen_versions = self.seen_versions.lock();
        if is_new_memory && !seen_versions.is_recorded(path, &version.hash) {
            seen_versions.remove_path(path);
        }
        seen_versions.record_own_version(path, &version.hash, text);
        self.baseline.set_version(path, version);
    }

    /// Returns an error only if it should end the sync. A rejection or a conflict concerns one file, and does not.
    fn apply_upload_result(
        &mut self,
        Upload { path, hash, text }: Upload<'_>,
        result: agents_api::Result<MemoryVersion>,
    ) -> agents_api::Result<()> {
        if let Err(error) = &result {
            self.baseline_status = self.baseline_status.after_failed_change(error);
        }
        match result {
            Ok(version) => {
                self.record_saved_version(path, version, &text);
                self.upload_failures.remove(path);
            }
            Err(error) if is_permanent_rejection(&error) => {
                self.baseline.pop_unconfirmed_change(path);
                self.record_upload_failure(path, hash, UnsavedReason::UploadRejected(error.to_string()));
            }
            Err(error) if is_conflict(&error) => {
                // A listing shows whether the cause is another session or an earlier attempt whose response was lost.
                tracing::debug!(path, %error, "memory upload conflicts with the store");
                if is_unrecognized_conflict(&error) {
                    self.record_upload_failure(path, hash, UnsavedReason::UploadBlocked(error.to_string()));
                }
            }
            Err(error) => {
                self.record_upload_failure(path, hash, UnsavedReason::UploadFailed(error.to_string()));
                return Err(error);
            }
        }
        Ok(())
    }

    fn record_upload_failure(&mut self, path: &str, content_hash: ContentHash, reason: UnsavedReason) {
        self.upload_failures.insert(path.to_owned(), UploadFailure { content_hash, reason });
    }
}
