//! The version of each memory that the agent last saw, apart from the version on disk.
//!
//! A download changes a file without the agent's knowledge, so a write that matches the baseline can still be based on
//! an older text. This module records which downloads came from other sessions, and which of those each thread has been
//! shown. The agent's context outlives a run, so the record is stored for each session in the state directory.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, slice};

use serde::{Deserialize, Serialize};
use tool_protocol::ThreadId;

use super::indexed_text::IndexedText;
use super::remote_changes::{CallOrder, FileReference, RemoteChanges, ShownOutput};
use super::scan::read_text;
use super::version::{ContentHash, ShortHash};
use crate::fs::confined_dir::ConfinedDir;
use crate::fs::paths::split_parent;
use crate::fs::record_log::RecordLog;

const FORMAT_VERSION: u32 = 1;
/// Bounds the writes that one path accumulates during a long outage.
const MAX_OWN_WRITES: usize = 16;
/// Where sessions share a state directory, the record of one that has not run for this long is removed.
const RECORD_RETENTION: Duration = Duration::from_hours(30 * 24);
const PRUNE_INTERVAL: Duration = Duration::from_hours(24);
const PRUNE_STAMP_NAME: &str = ".pruned";

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    phase: TrackingPhase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum TrackingPhase {
    /// The session's first download has not completed. What it finds predates the session, and so is no change.
    FirstDownload,
    Tracking,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct SeenEntry {
    /// The last synced version, which `changes` lead up to.
    synced: Option<ShortHash>,
    /// The versions that this session has sent since.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    own_writes: Vec<ShortHash>,
    /// The version before the oldest change that no thread has seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_seen: Option<ShortHash>,
    #[serde(skip_serializing_if = "RemoteChanges::is_empty")]
    changes: RemoteChanges,
}

impl SeenEntry {
    fn set_synced(&mut self, hash: &ContentHash) {
        self.synced = Some(hash.to_short_hash());
        self.own_writes.clear();
    }
}

/// Who wrote a version that the store has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionOrigin {
    /// It is already recorded, or this session wrote it, or it predates the session.
    Known,
    /// Another session created the memory.
    Created,
    /// Another session changed the memory.
    Changed,
}

fn classify_version(entry: Option<&SeenEntry>, hash: ShortHash, phase: TrackingPhase) -> VersionOrigin {
    match (entry, phase) {
        (Some(entry), _) if entry.synced == Some(hash) || entry.own_writes.contains(&hash) => VersionOrigin::Known,
        (Some(_), _) => VersionOrigin::Changed,
        (None, TrackingPhase::FirstDownload) => VersionOrigin::Known,
        (None, TrackingPhase::Tracking) => VersionOrigin::Created,
    }
}

/// What a finished tool call showed to the agent.
pub struct CallOutput {
    pub thread: ThreadId,
    pub started_at: Instant,
    pub source: OutputSource,
    pub text: IndexedText,
}

pub enum OutputSource {
    /// The `read` tool, with this absolute path.
    File(PathBuf),
    /// A tool that can read any file, with this input.
    Input(String),
}

/// The record of one store. It has its own lock, so that recording a call's output never waits for a request.
#[derive(Clone)]
pub struct SharedSeenVersions(Arc<Mutex<SeenVersions>>);

impl SharedSeenVersions {
    /// Blocks while another thread writes the record's file.
    pub fn lock(&self) -> MutexGuard<'_, SeenVersions> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never blocks. `false` means that no other session has changed a memory.
    pub fn may_have_changes(&self) -> bool {
        self.0.try_lock().ok().is_none_or(|seen| !seen.downloaded_at.is_empty())
    }
}

pub struct SeenVersions {
    log: RecordLog<Header, SeenEntry>,
    directory: Arc<ConfinedDir>,
    /// When this run downloaded or loaded each path that may have changes.
    downloaded_at: HashMap<String, Instant>,
}

impl SeenVersions {
    /// `initial_versions` are what the agent knew if there is no record, as after an upgrade from format 1.
    pub fn open<'a>(
        file_path: &Path,
        directory: Arc<ConfinedDir>,
        initial_versions: impl Iterator<Item = (&'a String, &'a ContentHash)>,
    ) -> SharedSeenVersions {
        let stored = RecordLog::<Header, SeenEntry>::load(file_path, |header| header.version == FORMAT_VERSION);
        let (header, entries) = stored.unwrap_or_else(|| {
            let build_entry =
                |hash: &ContentHash| SeenEntry { synced: Some(hash.to_short_hash()), ..Default::default() };
            let entries = initial_versions.map(|(path, hash)| (path.clone(), build_entry(hash)));
            (Header { version: FORMAT_VERSION, phase: TrackingPhase::FirstDownload }, BTreeMap::from_iter(entries))
        });
        let changed_entries = entries.iter().filter(|(_, entry)| !entry.changes.is_empty());
        let downloaded_at = changed_entries.map(|(path, _)| (path.clone(), Instant::now())).collect();
        let log = RecordLog::new(file_path.to_owned(), header, entries);
        SharedSeenVersions(Arc::new(Mutex::new(Self { log, directory, downloaded_at })))
    }

    pub fn set_directory(&mut self, directory: Arc<ConfinedDir>) {
        self.directory = directory;
    }

    pub fn get_origin(&self, path: &str, hash: &ContentHash) -> VersionOrigin {
        classify_version(self.log.entries().get(path), hash.to_short_hash(), self.log.header().phase)
    }

    pub fn is_recorded(&self, path: &str, hash: &ContentHash) -> bool {
        self.log.entries().get(path).is_some_and(|entry| entry.synced == Some(hash.to_short_hash()))
    }

    /// Whether one of `threads` has not seen a change of `path`.
    pub fn has_unseen_changes(&self, path: &str, threads: &[ThreadId]) -> bool {
        self.log.entries().get(path).is_some_and(|entry| !entry.changes.are_seen_by_all(threads))
    }

    /// Whether `text`, which a command of one of `threads` wrote to `path`, lacks a change that it has not seen.
    pub fn is_stale(&self, path: &str, text: &str, threads: &[ThreadId]) -> bool {
        self.log.entries().get(path).is_some_and(|entry| !entry.changes.are_kept_by(text, threads))
    }

    /// Records the store's version of `path`. Call it before the file is replaced, because it reads the previous text
    /// from the file, and because a kill must not leave a change on disk that is not in the record.
    pub fn record_download(&mut self, path: &str, hash: &ContentHash, text: &str) {
        let previous_text = match self.get_origin(path, hash) {
            VersionOrigin::Known => return self.record_own_version(path, hash, text),
            VersionOrigin::Created => Some(String::new()),
            VersionOrigin::Changed => read_text(&self.directory, path)
                .filter(|(file_hash, _)| self.is_recorded(path, file_hash))
                .map(|(_, file_text)| file_text),
        };
        self.log.update_entry(path, |entry| {
            if entry.changes.are_seen_by_any_thread() {
                entry.last_seen = entry.synced;
            }
            if entry.last_seen == Some(hash.to_short_hash()) {
                entry.changes.add_revert(text);
            } else {
                entry.changes.add_download(previous_text.as_deref(), text);
            }
            entry.set_synced(hash);
        });
        self.downloaded_at.insert(path.to_owned(), Instant::now());
        self.commit();
    }

    /// Records the file at `path`, which a run found with the synced version `hash`.
    pub fn record_existing_file(&mut self, path: &str, hash: &ContentHash) {
        if self.is_recorded(path, hash) {
            return;
        }
        let has_changes = self.downloaded_at.contains_key(path);
        if self.get_origin(path, hash) == VersionOrigin::Known && !has_changes {
            self.log.update_entry(path, |entry| entry.synced = Some(hash.to_short_hash()));
        } else if let Some((_, text)) = read_text(&self.directory, path) {
            self.record_download(path, hash, &text);
        }
    }

    /// Records that a listing has a version that the agent wrote. The file may have been written again since.
    pub fn record_matching_version(&mut self, path: &str, hash: &ContentHash) {
        if self.get_origin(path, hash) != VersionOrigin::Known {
            // Another session wrote the same text, so the agent knows all of it.
            self.remove_path(path);
        }
        match read_text(&self.directory, path) {
            Some((file_hash, text)) if file_hash == *hash => self.record_own_version(path, hash, &text),
            _ => self.log.update_entry(path, |entry| entry.set_synced(hash)),
        }
    }

    /// Records a write before it is sent, so that it is not taken for another session's if its response is lost.
    pub fn record_own_write(&mut self, path: &str, hash: &ContentHash) {
        let hash = hash.to_short_hash();
        self.log.update_entry(path, |entry| {
            entry.own_writes.retain(|earlier_hash| *earlier_hash != hash);
            entry.own_writes.insert(0, hash);
            entry.own_writes.truncate(MAX_OWN_WRITES);
        });
    }

    /// Records that the store has `text`, in which no other session has changed anything since the recorded version.
    pub fn record_own_version(&mut self, path: &str, hash: &ContentHash, text: &str) {
        self.log.update_entry(path, |entry| {
            entry.changes.add_own_write(text);
            entry.set_synced(hash);
        });
    }

    /// Records that `new_path` now holds the file that was at `path`.
    pub fn record_rename(&mut self, path: &str, new_path: &str) {
        let entry = self.log.entries().get(path).cloned().unwrap_or_default();
        self.log.update_entry(new_path, |new_entry| *new_entry = entry);
        self.downloaded_at.insert(new_path.to_owned(), Instant::now());
    }

    /// Forgets `path`, whose memory no longer exists or has a copy.
    pub fn remove_path(&mut self, path: &str) {
        self.log.update_entry(path, |entry| *entry = SeenEntry::default());
        self.downloaded_at.remove(path);
    }

    /// Ends a run's initial download, and forgets the paths that fail `should_keep`.
    pub fn start_tracking(&mut self, should_keep: impl Fn(&str) -> bool) {
        let obsolete_paths: Vec<_> = self.log.entries().keys().filter(|path| !should_keep(path)).cloned().collect();
        for path in obsolete_paths {
            self.remove_path(&path);
        }
        if self.log.header().phase == TrackingPhase::FirstDownload {
            self.log.update_header(|header| header.phase = TrackingPhase::Tracking);
        }
        self.commit();
    }

    /// Marks the changes that `output` shows as seen. `root_paths` are the absolute paths of the store's directory.
    pub fn record_output(&mut self, output: &CallOutput, root_paths: [&Path; 2]) {
        let threads = slice::from_ref(&output.thread);
        let unseen_paths = self.downloaded_at.iter().filter(|(path, _)| self.has_unseen_changes(path, threads));
        let candidates: Vec<_> = unseen_paths
            .filter_map(|(path, downloaded_at)| {
                let is_after = *downloaded_at <= output.started_at;
                let shown = ShownOutput {
                    thread: &output.thread,
                    output: &output.text,
                    reference: find_reference(output, path, root_paths)?,
                    order: if is_after { CallOrder::AfterDownload } else { CallOrder::BeforeDownload },
                };
                self.log.entries()[path].changes.are_shown_by(&shown).then(|| (path.clone(), shown))
            })
            .collect();
        for (path, shown) in candidates {
            // A command that printed the file and then overwrote it was written before the agent saw that output.
            if read_text(&self.directory, &path).is_some_and(|(_, text)| !self.is_stale(&path, &text, threads)) {
                self.log.update_entry(&path, |entry| entry.changes.mark_seen(&shown));
            }
        }
        self.commit();
    }

    /// An error is only logged. An outdated file makes the next run treat more versions as unseen, which is safe.
    pub fn commit(&mut self) {
        if let Err(error) = self.log.commit() {
            tracing::warn!(path = ?self.log.file_path(), %error, "cannot record which memories the agent has seen");
        }
    }
}

/// Returns `None` if `output` cannot be from the file at `path`.
fn find_reference(output: &CallOutput, path: &str, root_paths: [&Path; 2]) -> Option<FileReference> {
    let (_, file_name) = split_parent(path);
    let store_name = root_paths[0].file_name().unwrap_or_default().to_string_lossy();
    match &output.source {
        OutputSource::File(read_path) => {
            root_paths.iter().any(|root| root.join(path) == *read_path).then_some(FileReference::Explicit)
        }
        OutputSource::Input(input) if input.contains(file_name) => Some(FileReference::Explicit),
        OutputSource::Input(input)
            if input.contains('*') || input.contains(&*store_name) || output.text.contains(file_name) =>
        {
            Some(FileReference::Possible)
        }
        OutputSource::Input(_) => Some(FileReference::Absent),
    }
}

/// Removes the expired records beside `file_path`, at most once in each [`PRUNE_INTERVAL`].
pub fn prune_records(file_path: &Path) -> io::Result<()> {
    let is_older_than = |path: &Path, max_age| {
        let modified_at = fs::metadata(path).and_then(|metadata| metadata.modified());
        modified_at.ok().is_none_or(|time| time.elapsed().is_ok_and(|age| age > max_age))
    };
    let stamp_path = file_path.with_file_name(PRUNE_STAMP_NAME);
    let Some(directory) = file_path.parent().filter(|_| is_older_than(&stamp_path, PRUNE_INTERVAL)) else {
        return Ok(());
    };
    fs::write(&stamp_path, "\n")?;
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if is_older_than(&path, RECORD_RETENTION) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::TrackingPhase::{FirstDownload, Tracking};
    use super::VersionOrigin::{Changed, Created, Known};
    use super::*;

    #[test]
    fn classifies_a_version_for_every_entry_and_phase() {
        let [synced, own, other] = ["synced", "own", "other"].map(ShortHash::from_content);
        let entry = SeenEntry { synced: Some(synced), own_writes: vec![own], ..SeenEntry::default() };
        // The entry and the version, then the expected origin in each phase.
        for (index, (entry, hash, expected)) in [
            (Some(&entry), synced, [Known, Known]),
            (Some(&entry), own, [Known, Known]),
            (Some(&entry), other, [Changed, Changed]),
            (None, other, [Known, Created]),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(
                [FirstDownload, Tracking].map(|phase| classify_version(entry, hash, phase)),
                expected,
                "{index}"
            );
        }
    }

    #[test]
    fn only_expired_records_are_pruned() {
        let temp_dir = tempfile::tempdir().unwrap();
        let [expired, recent] = [("expired", 31), ("recent", 29)].map(|(name, age_days)| {
            let path = temp_dir.path().join(name);
            let modified_at = SystemTime::now() - Duration::from_hours(24 * age_days);
            fs::File::create(&path).unwrap().set_modified(modified_at).unwrap();
            path
        });
        prune_records(&recent).unwrap();
        assert_eq!((expired.exists(), recent.exists()), (false, true));
    }
}
