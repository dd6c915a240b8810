//! The `write` and `edit` tools inside a store. The memory changes before the file does, so a call that succeeds has
//! been saved.

use std::slice;

use agents_api::retry_until;
use rustix::fs::Mode;
use tokio::time::{Instant, timeout_at};
use tool_protocol::{FileChange, ThreadId};

use super::MountedStore;
use super::download::TextOrigin;
use super::state::SyncTrigger;
use crate::fs::confined_dir::{file_type, none_if_not_found};
use crate::fs::paths::split_parent;
use crate::memory::error::WriteError;
use crate::memory::notes::{ConflictAdvice, SyncEvent};
use crate::memory::remote::{
    Listing, RemoteFile, RemoteStore, RetryPolicy, fetch_listing, is_conflict, none_if_deleted, save_memory,
};
use crate::memory::scan::{FileSnapshot, FileState, read_file};
use crate::memory::validation::{InvalidMemoryFile, generate_conflict_path, validate_content, validate_path};
use crate::memory::version::{ContentHash, MemoryVersion};

/// A longer file is read only in part, so it cannot be edited.
const MAX_EXISTING_CONTENT_BYTES: usize = 1 << 20;

enum SaveOutcome {
    Saved(MemoryVersion),
    /// Another session changed the memory first. The listing includes that change.
    Conflict(Listing),
}

/// The version that a call is based on, given the changes of other sessions that are already on disk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WriteBasis {
    /// The agent has seen them all.
    Latest,
    /// An `edit`, which keeps the changes that the agent has not seen.
    Unseen,
    /// The new text would replace a change that the agent has not seen.
    Older,
}

impl<R: RemoteStore> MountedStore<R> {
    /// Saves the result of `change`, and then writes it to the file. Returns the tool's message.
    pub async fn write_file(
        &mut self,
        path: &str,
        change: &FileChange,
        thread: ThreadId,
        deadline: Instant,
    ) -> Result<String, WriteError> {
        let existing = self.read_write_target(path)?;
        let is_truncated = existing.content.as_ref().is_some_and(|content| content.len() > MAX_EXISTING_CONTENT_BYTES);
        if is_truncated && change.is_edit() {
            return Err(InvalidMemoryFile::TooLarge.into());
        }
        let applied = change.apply(existing.content.as_deref()).map_err(WriteError::InvalidEdit)?;
        let text = validate_content(&applied.content)?;
        let hash = ContentHash::from_content(text);
        let basis = self.determine_basis(path, change, &existing, &hash, &thread);
        // No download replaces such a file, so the agent cannot read the store's version in order to merge it.
        let is_file_invalid = matches!(existing.state, FileState::Invalid(_));
        if basis == WriteBasis::Older {
            match self.baseline.get_version(path).cloned() {
                Some(base) if is_file_invalid => self.copy_remote_version(path, &base, deadline).await?,
                _ => return Err(self.keep_as_conflict_copy(path, text, None, deadline).await),
            }
        }

        // Unlike an upload, this is not recorded as an unconfirmed change. If the response is lost, the file still has
        // the old text, and the next sync must download the new text instead of uploading the old text over it.
        let version = loop {
            self.seen_versions.lock().record_own_write(path, &hash);
            let previous_status = self.begin_remote_changes();
            match self.save_with_retries(path, text, deadline).await {
                Ok(SaveOutcome::Saved(version)) => {
                    self.replace_file(path, text, &existing.state, TextOrigin::ToolCall)
                        .map_err(WriteError::FileNotUpdated)?;
                    self.baseline_status = previous_status;
                    break version;
                }
                Ok(SaveOutcome::Conflict(listing)) => match listing.versions.get(path) {
                    Some(version) if is_file_invalid => self.copy_remote_version(path, version, deadline).await?,
                    _ => return Err(self.keep_as_conflict_copy(path, text, Some(listing), deadline).await),
                },
                Err(error) => {
                    self.baseline_status = previous_status.after_failed_change(&error);
                    return Err(wrap_request_error(error));
                }
            }
        };
        self.record_saved_version(path, version, text);
        self.commit_state();
        self.activity.lock().notes.mark_saved(&self.to_absolute_path(path));
        if basis == WriteBasis::Unseen {
            self.report_event(path, SyncEvent::UnseenVersionEdited);
        }
        Ok(applied.message)
    }

    fn determine_basis(
        &self,
        path: &str,
        change: &FileChange,
        existing: &FileSnapshot,
        new_hash: &ContentHash,
        thread: &ThreadId,
    ) -> WriteBasis {
        let would_replace_memory = self.baseline.get_hash(path).is_some_and(|base_hash| base_hash != new_hash);
        if !would_replace_memory || !self.seen_versions.lock().has_unseen_changes(path, slice::from_ref(thread)) {
            return WriteBasis::Latest;
        }
        // An edit is based on the file, which a command may have overwritten since the last sync.
        let existing_text = String::from_utf8_lossy(existing.content.as_deref().unwrap_or_default());
        let existing_hash = ContentHash::from_content(&*existing_text);
        if change.is_edit() && !self.is_stale_command_write(path, &existing_hash, &existing_text) {
            WriteBasis::Unseen
        } else {
            WriteBasis::Older
        }
    }

    /// Saves `text` beside `path`, and returns the error that says so. `listing` has the version that `path` gets.
    async fn keep_as_conflict_copy(
        &mut self,
        path: &str,
        text: &str,
        listing: Option<Listing>,
        deadline: Instant,
    ) -> WriteError {
        let copy_path = generate_conflict_path(path);
        if let Err(error) = self.replace_file(&copy_path, text, &FileState::Missing, TextOrigin::ToolCall) {
            return error.into();
        }
        // If this sync fails, a later one uploads the copy like any other new file.
        let _ = timeout_at(deadline, self.sync(SyncTrigger::AfterCommand, listing)).await;
        WriteError::Conflict(ConflictAdvice { copy_path: self.to_absolute_path(&copy_path) })
    }

    /// Saves the store's text of the memory with `version` beside `path`, so that a write may replace it.
    async fn copy_remote_version(
        &mut self,
        path: &str,
        version: &MemoryVersion,
        deadline: Instant,
    ) -> Result<(), WriteError> {
        let response = retry_until(deadline, || self.remote.get_memory(&version.memory_id)).await;
        let memory = none_if_deleted(response).map_err(WriteError::Rejected)?;
        let Some(Ok(RemoteFile { version, content: Some(text), .. })) = memory.map(RemoteFile::from_memory) else {
            self.baseline.remove_entry(path);
            return Ok(());
        };
        let copy_path = generate_conflict_path(path);
        self.seen_versions.lock().record_own_write(&copy_path, &version.hash);
        self.begin_remote_changes();
        let SaveOutcome::Saved(copy_version) =
            self.save_with_retries(&copy_path, &text, deadline).await.map_err(WriteError::Rejected)?
        else {
            return Err(std::io::Error::other(format!("the store already has a memory at {copy_path:?}")).into());
        };
        self.report_event(path, SyncEvent::RemoteVersionCopied { copy_path: self.to_absolute_path(&copy_path) });
        self.seen_versions.lock().remove_path(path);
        self.record_saved_version(path, version, &text);
        self.replace_file(&copy_path, &text, &FileState::Missing, TextOrigin::ToolCall)?;
        self.record_saved_version(&copy_path, copy_version, &text);
        Ok(())
    }

    /// Checks that a file tool may write `path`, and reads the file that is there.
    fn read_write_target(&mut self, path: &str) -> Result<FileSnapshot, WriteError> {
        if !self.is_writable() {
            return Err(WriteError::ReadOnlyStore);
        }
        let is_store_directory = path.is_empty();
        if !is_store_directory {
            validate_path(path)?;
        }
        self.verify_directory()?;
        let (parent_path, name) = split_parent(path);
        let Some(parent) = none_if_not_found(self.mount.directory.open_nested_dir(parent_path))? else {
            return Ok(FileSnapshot::MISSING);
        };
        if is_store_directory {
            return Err(WriteError::NotRegularFile);
        }
        match parent.stat_if_exists(name)? {
            Some(stat) if file_type(&stat).is_dir() => return Err(WriteError::NotRegularFile),
            // A rename would ignore the file's own mode.
            Some(stat) if !Mode::from_raw_mode(stat.st_mode).contains(Mode::WUSR) => {
                return Err(WriteError::ReadOnlyFile);
            }
            _ => {}
        }
        let snapshot = read_file(&parent, name, MAX_EXISTING_CONTENT_BYTES)?;
        match snapshot.state {
            FileState::Invalid(reason @ (InvalidMemoryFile::SpecialFile | InvalidMemoryFile::HardLinked)) => {
                Err(reason.into())
            }
            _ => Ok(snapshot),
        }
    }

    /// Saves `text`, retrying transient errors until `deadline`. After a conflict, a listing determines its cause.
    async fn save_with_retries(
        &mut self,
        path: &str,
        text: &str,
        deadline: Instant,
    ) -> agents_api::Result<SaveOutcome> {
        loop {
            let base = self.baseline.get_version(path).cloned();
            let result = retry_until(deadline, || save_memory(&self.remote, path, text, base.as_ref())).await;
            let conflict_error = match result {
                Err(error) if is_conflict(&error) => error,
                other => return other.map(SaveOutcome::Saved),
            };
            let listing = retry_until(deadline, || fetch_listing(&self.remote, RetryPolicy::Sync)).await?;
            let remote_version = listing.versions.get(path);
            // A retry conflicts with an earlier attempt that was applied but whose response was lost.
            if let Some(version) = remote_version.filter(|version| version.hash == ContentHash::from_content(text)) {
                return Ok(SaveOutcome::Saved(version.clone()));
            }
            self.baseline.resolve_unconfirmed_changes(path, remote_version);
            if remote_version != self.baseline.get_version(path) {
                return Ok(SaveOutcome::Conflict(listing));
            }
            if remote_version == base.as_ref() {
                // This path is unchanged, so the conflict is with a memory at an overlapping path.
                return Err(conflict_error);
            }
            // The baseline has advanced, usually to an unconfirmed upload of this session. Save on top of it.
        }
    }
}

fn wrap_request_error(error: agents_api::Error) -> WriteError {
    if error.is_transient() { WriteError::Unconfirmed(error) } else { WriteError::Rejected(error) }
}
