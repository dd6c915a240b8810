//! Applying the store's changes to the files.

use std::io::{self, ErrorKind};

use agents_api::{Error, Memory, MemoryView, Page};
use futures::{StreamExt, stream};

use super::MountedStore;
use super::state::{BaselineStatus, LastSync, SyncTrigger};
use crate::fs::atomic_file::{AtomicFile, FileMode};
use crate::fs::confined_dir::{ConfinedDir, file_type, is_disk_full};
use crate::fs::paths::{ancestor_paths, split_parent};
use crate::memory::error::SyncError;
use crate::memory::notes::{ConflictAdvice, SyncEvent};
use crate::memory::options::MountLifetime;
use crate::memory::plan::{SyncAction, choose_action};
use crate::memory::remote::{
    Listing, RemoteFile, RemoteStore, RetryPolicy, SkippedMemory, fetch_listing, none_if_deleted,
};
use crate::memory::scan::{FileState, read_file_state};
use crate::memory::validation::generate_conflict_path;
use crate::memory::version::{ContentHash, MemoryVersion};

const MAX_CONCURRENT_DOWNLOADS: usize = 16;
/// The number of memories on one page of a listing with [`MemoryView::Full`].
const FULL_VIEW_PAGE_SIZE: usize = 20;
/// A listing is confirmed before it removes more files than this, or all files.
const MAX_UNCONFIRMED_REMOVALS: usize = 20;
/// How many of the unlisted memories are requested by ID to confirm a listing.
const CONFIRMATION_SAMPLE_COUNT: usize = 4;

/// Where the new content of a file is from.
#[derive(Clone, Copy)]
pub enum TextOrigin<'a> {
    /// The store, which gave its hash, so no scan needs to read the file.
    Download(&'a ContentHash),
    ToolCall,
}

impl<R: RemoteStore> MountedStore<R> {
    /// Brings the directory up to date at the start of a run. It can be called again after an error.
    pub async fn download_initial_content(&mut self, policy: RetryPolicy) -> Result<(), SyncError> {
        let result = self.download_store(policy).await;
        self.last_sync = self.last_sync.after_sync(SyncTrigger::Mount, &result);
        if result.is_err() {
            self.suspend_directory();
        } else if self.is_writable() {
            self.start_tracking_seen_versions();
        }
        self.baseline.commit();
        if self.mount_lifetime == MountLifetime::Session {
            self.write_hash_cache();
        }
        result
    }

    async fn download_store(&mut self, policy: RetryPolicy) -> Result<(), SyncError> {
        if self.scan.is_empty() && self.baseline.entries().is_empty() {
            let first_page = policy.fetch_first_page(&self.remote, MemoryView::Full).await?;
            self.rescan_directory()?;
            self.download_all_pages(first_page, policy).await?;
            self.baseline_status = BaselineStatus::Current;
        } else {
            let listing = fetch_listing(&self.remote, policy).await?;
            self.detect_deletions(SyncTrigger::Mount)?;
            self.apply_listing(listing, policy).await?;
        }
        Ok(())
    }

    /// Records the versions that were already on disk, which another session's run may have downloaded.
    fn start_tracking_seen_versions(&self) {
        let mut seen_versions = self.seen_versions.lock();
        for (path, hash) in self.baseline.iter_hashes() {
            seen_versions.record_existing_file(path, hash);
        }
        seen_versions.start_tracking(|path| {
            self.baseline.entries().contains_key(path) || *self.scan.get_state(path) != FileState::Missing
        });
    }

    /// Applies every difference between `listing` and the baseline. Returns the number of files that it tried to
    /// remove or write, for which the last scan is out of date.
    pub(super) async fn apply_listing(&mut self, listing: Listing, policy: RetryPolicy) -> Result<usize, SyncError> {
        let unlisted_paths: Vec<_> =
            self.baseline.entries().keys().filter(|path| !listing.versions.contains_key(*path)).cloned().collect();
        self.confirm_removals(&unlisted_paths, policy).await?;
        self.generation += 1;
        // Remove first, because a new file may have the path of a directory whose memories were deleted.
        let removed_count = self.apply_remote_deletes(unlisted_paths);
        let mut outdated_ids = Vec::new();
        for (path, version) in &listing.versions {
            if let SyncAction::Download | SyncAction::KeepBoth = self.reconcile_path(path, Some(version)) {
                outdated_ids.push(version.memory_id.clone());
            }
        }
        for skipped_memory in listing.skipped_memories {
            self.report_skipped_memory(skipped_memory);
        }
        let outdated_count = outdated_ids.len();
        let page_count = listing.versions.len() / FULL_VIEW_PAGE_SIZE;
        if outdated_count > MAX_CONCURRENT_DOWNLOADS.max(page_count) {
            let first_page = policy.retry(|| self.remote.list_page(MemoryView::Full, None)).await?;
            self.download_all_pages(first_page, policy).await?;
        } else {
            self.download_by_id(outdated_ids, policy).await?;
        }
        self.baseline_status = BaselineStatus::Current;
        Ok(removed_count + outdated_count)
    }

    /// Fails if `unlisted_paths` are all or many of the memories, and one of those still exists. A response without
    /// `data` is an empty page, so a faulty one looks like an emptied store, and listing again could repeat it.
    async fn confirm_removals(&self, unlisted_paths: &[String], policy: RetryPolicy) -> agents_api::Result<()> {
        let synced_count = self.baseline.iter_hashes().count();
        let unlisted_ids: Vec<_> = unlisted_paths
            .iter()
            .filter_map(|path| Some((path, &self.baseline.get_version(path)?.memory_id)))
            .collect();
        if unlisted_ids.len() < synced_count && unlisted_ids.len() <= MAX_UNCONFIRMED_REMOVALS {
            return Ok(());
        }
        let sample_stride = unlisted_ids.len().div_ceil(CONFIRMATION_SAMPLE_COUNT).max(1);
        for (path, memory_id) in unlisted_ids.into_iter().step_by(sample_stride) {
            let memory = none_if_deleted(policy.retry(|| self.remote.get_memory(memory_id)).await)?;
            // A memory that was renamed keeps its ID.
            if memory.is_some_and(|memory| memory.path.trim_prefix('/') == path) {
                return Err(Error::MalformedResponse(format!("the store's listing lacks {path:?}, which exists")));
            }
        }
        Ok(())
    }

    /// Handles the baseline's paths that a listing lacks. Returns the number of files that it tried to remove.
    fn apply_remote_deletes(&mut self, unlisted_paths: Vec<String>) -> usize {
        let mut removed_count = 0;
        for path in unlisted_paths {
            if self.baseline.get_version(&path).is_some() {
                self.seen_versions.lock().remove_path(&path);
            }
            match self.reconcile_path(&path, None) {
                SyncAction::RemoveFile => {
                    removed_count += 1;
                    match self.remove_file_if_unchanged(&path) {
                        Ok(()) => self.baseline.remove_entry(&path),
                        Err(error) => self.report_outdated_file(&path, &error),
                    }
                }
                // An edit wins over a delete, so the file is uploaded as a new memory.
                SyncAction::Upload if self.baseline.get_version(&path).is_some() => self.baseline.remove_entry(&path),
                _ => {}
            }
        }
        removed_count
    }

    /// Updates the baseline of `path` from the store's version, and returns the action that the path needs.
    fn reconcile_path(&mut self, path: &str, remote_version: Option<&MemoryVersion>) -> SyncAction {
        let remote_hash = remote_version.map(|version| &version.hash);
        let synced_version = self.baseline.get_version(path);
        if synced_version == remote_version {
            // The usual case, in which the baseline stays as it is.
            return choose_action(remote_hash, self.scan.get_state(path), remote_hash, self.config.access());
        }
        let was_synced = synced_version.map(|version| &version.hash) == remote_hash;
        self.baseline.resolve_unconfirmed_changes(path, remote_version);
        let action =
            choose_action(self.baseline.get_hash(path), self.scan.get_state(path), remote_hash, self.config.access());
        if action == SyncAction::UpdateBaseline {
            match remote_version {
                Some(version) => self.baseline.set_version(path, version.clone()),
                None => self.baseline.remove_entry(path),
            }
        }
        // The store has what this session wrote. During the initial download, the file may be another session's.
        if let Some(hash) = remote_hash
            && !was_synced
            && self.baseline.get_hash(path) == remote_hash
            && self.last_sync != LastSync::Never
        {
            self.seen_versions.lock().record_matching_version(path, hash);
        }
        action
    }

    async fn download_by_id(&mut self, memory_ids: Vec<String>, policy: RetryPolicy) -> Result<(), SyncError> {
        let remote = &self.remote.clone();
        let mut responses = stream::iter(memory_ids)
            .map(|memory_id| async move { none_if_deleted(policy.retry(|| remote.get_memory(&memory_id)).await) })
            .buffer_unordered(MAX_CONCURRENT_DOWNLOADS);
        while let Some(response) = responses.next().await {
            if let Some(memory) = response? {
                self.apply_downloaded_memory(memory)?;
            }
        }
        Ok(())
    }

    /// Lists the whole store with its content, starting from `page`. That takes fewer requests than downloading many
    /// memories by ID.
    async fn download_all_pages(&mut self, mut page: Page<Memory>, policy: RetryPolicy) -> Result<(), SyncError> {
        let remote = self.remote.clone();
        loop {
            let fetch_next_page = async {
                match &page.next_page {
                    Some(cursor) => policy.retry(|| remote.list_page(MemoryView::Full, Some(cursor))).await.map(Some),
                    None => Ok(None),
                }
            };
            // Pages can only be fetched in sequence, so the next request runs while this page's files are written.
            let write_files =
                async { page.data.into_iter().try_for_each(|memory| self.apply_downloaded_memory(memory)) };
            let (next_page, write_result) = futures::join!(fetch_next_page, write_files);
            write_result?;
            match next_page? {
                Some(next_page) => page = next_page,
                None => return Ok(()),
            }
        }
    }

    /// Fails only if the disk is full during the initial download, which would leave most of the store missing.
    fn apply_downloaded_memory(&mut self, memory: Memory) -> io::Result<()> {
        let (path, version, text) = match RemoteFile::from_memory(memory) {
            Ok(RemoteFile { path, version, content: Some(text) }) => (path, version, text),
            Ok(RemoteFile { content: None, .. }) => return Ok(()),
            Err(skipped_memory) => {
                self.report_skipped_memory(skipped_memory);
                return Ok(());
            }
        };
        let replaceable_state = match self.reconcile_path(&path, Some(&version)) {
            SyncAction::Download => self.scan.get_state(&path).clone(),
            SyncAction::KeepBoth => FileState::Missing,
            _ => return Ok(()),
        };
        if self.is_writable() {
            self.seen_versions.lock().record_download(&path, &version.hash, &text);
        }
        match self.replace_file(&path, &text, &replaceable_state, TextOrigin::Download(&version.hash)) {
            Ok(()) => {
                self.baseline.set_version(&path, version);
                self.undownloaded_paths.remove(&path);
            }
            Err(error) if is_disk_full(&error) && self.last_sync == LastSync::Never => return Err(error),
            Err(error) => self.report_outdated_file(&path, &error),
        }
        Ok(())
    }

    /// Writes `text` to `path`. It overwrites only a file in `replaceable_state` or an empty directory, and moves
    /// anything else at `path` to a conflict copy.
    pub(super) fn replace_file(
        &mut self,
        path: &str,
        text: &str,
        replaceable_state: &FileState,
        origin: TextOrigin<'_>,
    ) -> io::Result<()> {
        let parent = self.ensure_parent_directory(path)?;
        let (_, name) = split_parent(path);
        let new_file = AtomicFile::write(&parent, name, text.as_bytes(), FileMode::SameAsTarget)?;
        // Check immediately before the rename, because a command may have changed the file since the scan.
        let is_conflict = match parent.stat_if_exists(name)? {
            None => false,
            Some(stat) if file_type(&stat).is_dir() => parent.remove_empty_dir(name).is_err(),
            Some(_) => read_file_state(&parent, name)? != *replaceable_state,
        };
        if is_conflict {
            self.move_to_conflict_copy(path)?;
        }
        let TextOrigin::Download(hash) = origin else {
            return new_file.commit();
        };
        if let Some(stat) = new_file.commit_backdated()? {
            self.scan.record_download(path, hash.clone(), &stat);
        }
        Ok(())
    }

    /// Opens the parent directory of `path`, creating it if necessary. A file that has the path of one of its
    /// ancestors is moved to a conflict copy.
    fn ensure_parent_directory(&mut self, path: &str) -> io::Result<ConfinedDir> {
        let (parent_path, _) = split_parent(path);
        match self.mount.directory.ensure_nested_dir(parent_path) {
            Err(error) if error.kind() == ErrorKind::NotADirectory => {
                let blocking_path =
                    ancestor_paths(path).find(|ancestor| self.mount.directory.open_nested_dir(ancestor).is_err());
                self.move_to_conflict_copy(blocking_path.ok_or(error)?)?;
                self.mount.directory.ensure_nested_dir(parent_path)
            }
            other => other,
        }
    }

    /// Renames the local side of a conflict, which is then uploaded like any new file. Unlike a copy, a rename cannot
    /// lose or duplicate the text if the process is killed. In a read-only store, the local side is removed instead.
    fn move_to_conflict_copy(&mut self, path: &str) -> io::Result<()> {
        let (parent_path, name) = split_parent(path);
        let parent = self.mount.directory.open_nested_dir(parent_path)?;
        if !self.is_writable() {
            return parent.remove_tree(name);
        }
        // Commit first. Otherwise, after a kill that follows the rename, the missing file would look like a delete.
        self.baseline.remove_entry(path);
        self.baseline.commit();
        let copy_path = generate_conflict_path(path);
        let (copy_parent_path, copy_name) = split_parent(&copy_path);
        parent.rename(name, &self.mount.directory.open_nested_dir(copy_parent_path)?, copy_name)?;
        self.report_event(path, SyncEvent::Conflict(ConflictAdvice { copy_path: self.to_absolute_path(&copy_path) }));
        Ok(())
    }

    fn remove_file_if_unchanged(&self, path: &str) -> io::Result<()> {
        let root = &self.mount.directory;
        if read_file_state(root, path)? == *self.scan.get_state(path) {
            let (parent_path, name) = split_parent(path);
            root.open_nested_dir(parent_path)?.remove_file(name)?;
        }
        Ok(())
    }

    /// One file that cannot be written does not stop the others. The next listing retries it.
    fn report_outdated_file(&mut self, path: &str, error: &io::Error) {
        if self.undownloaded_paths.insert(path.to_owned()) {
            self.report_event(path, SyncEvent::FileOutdated { cause: error.to_string() });
        }
    }

    fn report_skipped_memory(&mut self, SkippedMemory { path, reason }: SkippedMemory) {
        if self.undownloaded_paths.insert(path.clone()) {
            self.report_event("", SyncEvent::MemorySkipped { path, reason });
        }
    }
}
