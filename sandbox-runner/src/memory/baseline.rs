//! The baseline: for each path, the version that the file and the memory last had in common.
//!
//! It is a [`RecordLog`] in the state directory, so that the next run can upload what a killed run left. Every later
//! release must be able to read its format.
//!
//! Losing the file loses no data: each file that differs from its memory is then treated as a conflict.

use std::collections::BTreeMap;
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::version::{ContentHash, MemoryVersion};
use crate::fs::confined_dir::DirectoryId;
use crate::fs::paths::ancestor_paths;
use crate::fs::record_log::RecordLog;
use crate::fs::state_dir::read_boot_id;

const FORMAT_VERSION: u32 = 1;

/// Bounds the unconfirmed changes that one path accumulates during a long outage.
const MAX_UNCONFIRMED_CHANGES: usize = 16;

/// A change that is sent to the store. It is serialized as the hash, or as `null` for a delete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SentChange {
    Upload(ContentHash),
    Delete,
}

impl SentChange {
    /// The hash that the memory has if the store applied this change.
    fn resulting_hash(&self) -> Option<&ContentHash> {
        match self {
            Self::Upload(hash) => Some(hash),
            Self::Delete => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BaselineEntry {
    /// `None` if the path has only unconfirmed changes.
    #[serde(rename = "synced")]
    pub synced_version: Option<MemoryVersion>,
    /// The changes that were sent without a response, newest first.
    #[serde(rename = "sent", skip_serializing_if = "Vec::is_empty")]
    pub unconfirmed_changes: Vec<SentChange>,
    /// The file was missing in a scan that no running or interrupted command can explain, so it was deleted on purpose.
    #[serde(rename = "deleted", skip_serializing_if = "std::ops::Not::not")]
    pub is_deleted_locally: bool,
}

impl BaselineEntry {
    pub fn synced_hash(&self) -> Option<&ContentHash> {
        self.synced_version.as_ref().map(|version| &version.hash)
    }

    /// Determines from `remote_version`, which the store has now, whether it applied an unconfirmed change. Returns
    /// the entry that follows, or `None` if this one stays.
    fn resolve_unconfirmed_changes(&self, remote_version: Option<&MemoryVersion>) -> Option<Self> {
        let remote_hash = remote_version.map(|version| &version.hash);
        if remote_hash == self.synced_hash() {
            // A memory that was deleted and recreated with the same content has a new ID.
            let has_new_id = remote_version != self.synced_version.as_ref();
            has_new_id.then(|| Self { synced_version: remote_version.cloned(), ..self.clone() })
        } else if self.unconfirmed_changes.iter().any(|change| change.resulting_hash() == remote_hash) {
            Some(Self { synced_version: remote_version.cloned(), unconfirmed_changes: Vec::new(), ..*self })
        } else {
            // Another session wrote the memory, possibly after one of these changes, so the common version is unknown.
            (!self.unconfirmed_changes.is_empty()).then(Self::default)
        }
    }
}

/// The entries by path.
pub type BaselineEntries = BTreeMap<String, BaselineEntry>;

/// The directory and the boot that a baseline was recorded for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct BaselineOrigin {
    #[serde(rename = "folder")]
    pub directory_id: DirectoryId,
    /// Files are not flushed to disk, so after a reboot they may be older than the baseline.
    #[serde(rename = "boot")]
    boot_id: Option<String>,
}

impl BaselineOrigin {
    pub fn for_current_boot(directory_id: DirectoryId) -> Self {
        Self { directory_id, boot_id: read_boot_id() }
    }
}

/// The first line of the file.
#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    origin: BaselineOrigin,
}

/// The baseline that an earlier run left.
pub struct StoredBaseline {
    pub origin: BaselineOrigin,
    pub entries: BaselineEntries,
}

impl StoredBaseline {
    /// Returns `None` if the file is missing, or its header is invalid or of another version.
    pub fn load(file_path: &Path) -> Option<Self> {
        let (header, entries) = BaselineLog::load(file_path, |header| header.version == FORMAT_VERSION)?;
        Some(Self { origin: header.origin, entries })
    }
}

type BaselineLog = RecordLog<Header, BaselineEntry>;

/// The baseline of a mounted store. Changes reach the file at the next [`commit`](Self::commit).
pub struct Baseline(BaselineLog);

impl Baseline {
    /// Writes a new baseline file.
    pub fn create(file_path: PathBuf, origin: BaselineOrigin, entries: BaselineEntries) -> io::Result<Self> {
        let mut log = RecordLog::new(file_path, Header { version: FORMAT_VERSION, origin }, entries);
        log.commit()?;
        Ok(Self(log))
    }

    pub fn entries(&self) -> &BaselineEntries {
        self.0.entries()
    }

    /// Iterates over the paths that have a synced version, with the hash of that version.
    pub fn iter_hashes(&self) -> impl Iterator<Item = (&String, &ContentHash)> {
        self.entries().iter().filter_map(|(path, entry)| Some((path, entry.synced_hash()?)))
    }

    pub fn get_version(&self, path: &str) -> Option<&MemoryVersion> {
        self.entries().get(path)?.synced_version.as_ref()
    }

    pub fn get_hash(&self, path: &str) -> Option<&ContentHash> {
        self.entries().get(path)?.synced_hash()
    }

    /// Finds a memory whose path is an ancestor or a descendant of `path`. While it exists, the API rejects `path`.
    pub fn find_overlapping_path<'a>(&'a self, path: &'a str) -> Option<&'a str> {
        let prefix = format!("{path}/");
        let descendants = self
            .entries()
            .range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded))
            .map(|(other_path, _)| other_path.as_str())
            .take_while(|other_path| other_path.starts_with(&prefix));
        ancestor_paths(path).chain(descendants).find(|other_path| self.get_version(other_path).is_some())
    }

    /// Records that both the file and the memory have `version`.
    pub fn set_version(&mut self, path: &str, version: MemoryVersion) {
        self.update_entry(path, |entry| {
            *entry = BaselineEntry { synced_version: Some(version), ..BaselineEntry::default() };
        });
    }

    /// Records that the file and the memory have no known version in common.
    pub fn remove_entry(&mut self, path: &str) {
        self.update_entry(path, |entry| *entry = BaselineEntry::default());
    }

    pub fn mark_deleted(&mut self, path: &str) {
        self.update_entry(path, |entry| entry.is_deleted_locally = true);
    }

    pub fn unmark_deleted(&mut self, path: &str) {
        self.update_entry(path, |entry| entry.is_deleted_locally = false);
    }

    /// Records `change` before it is sent. If the response is lost, a later listing is then recognized as the result
    /// of this session's change and not of another session's.
    pub fn push_unconfirmed_change(&mut self, path: &str, change: SentChange) {
        self.update_entry(path, |entry| {
            entry.unconfirmed_changes.retain(|earlier_change| *earlier_change != change);
            entry.unconfirmed_changes.insert(0, change);
            entry.unconfirmed_changes.truncate(MAX_UNCONFIRMED_CHANGES);
        });
    }

    /// Removes the change that was pushed last, after the store has rejected it.
    pub fn pop_unconfirmed_change(&mut self, path: &str) {
        self.update_entry(path, |entry| drop(entry.unconfirmed_changes.remove(0)));
    }

    /// Determines from `remote_version`, which the store has now, whether it applied an unconfirmed change.
    pub fn resolve_unconfirmed_changes(&mut self, path: &str, remote_version: Option<&MemoryVersion>) {
        let entry = self.entries().get(path);
        if let Some(next_entry) = entry.and_then(|entry| entry.resolve_unconfirmed_changes(remote_version)) {
            self.update_entry(path, |entry| *entry = next_entry);
        }
    }

    /// Records that the mounted directory was replaced.
    pub fn set_directory_id(&mut self, directory_id: DirectoryId) {
        self.0.update_header(|header| header.origin.directory_id = directory_id);
    }

    /// Writes the changed entries to the file. An error is only logged, because a full disk must not stop uploads.
    pub fn commit(&mut self) {
        if let Err(error) = self.0.commit() {
            tracing::warn!(path = ?self.0.file_path(), %error, "cannot write the memory baseline");
            // The next run would trust an outdated file.
            self.remove_file();
        }
    }

    pub fn remove_file(&mut self) {
        self.0.remove_file();
    }

    fn update_entry(&mut self, path: &str, update: impl FnOnce(&mut BaselineEntry)) {
        self.0.update_entry(path, |entry| {
            update(entry);
            if entry.synced_version.is_none() && entry.unconfirmed_changes.is_empty() {
                *entry = BaselineEntry::default();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::fs::confined_dir::ConfinedDir;

    /// Never change this text: it is what the first release wrote.
    const FORMAT_1: &str = r#"{"version":1,"origin":{"folder":{"inode":7,"born":{"secs":1,"nanos":2}},"boot":"b\n"}}
["a.md",{"synced":{"id":"mem_1","sha":"01"}}]
["b.md",{"synced":{"id":"mem_2","sha":"02"}}]
["a.md",{"synced":{"id":"mem_1","sha":"01"},"sent":["03",null],"deleted":true}]
["b.md",{"synced":null}]
["c.md",{"synced":{"id":"me"#;

    #[test]
    fn format_1_loads_despite_a_truncated_last_line() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, FORMAT_1).unwrap();
        let expected = BaselineEntry {
            synced_version: Some(MemoryVersion { memory_id: "mem_1".into(), hash: ContentHash("01".into()) }),
            unconfirmed_changes: vec![SentChange::Upload(ContentHash("03".into())), SentChange::Delete],
            is_deleted_locally: true,
        };
        let stored = StoredBaseline::load(file.path()).unwrap();
        assert_eq!(stored.entries, BaselineEntries::from([("a.md".into(), expected)]));

        fs::write(&file, FORMAT_1.replace(r#""version":1"#, r#""version":2"#)).unwrap();
        assert!(StoredBaseline::load(file.path()).is_none());
    }

    #[test]
    fn format_1_is_written_with_the_same_field_names() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, FORMAT_1).unwrap();
        let stored = StoredBaseline::load(file.path()).unwrap();
        Baseline::create(file.path().to_owned(), stored.origin, stored.entries).unwrap();
        let lines: Vec<_> = FORMAT_1.lines().collect();
        assert_eq!(fs::read_to_string(file.path()).unwrap(), format!("{}\n{}\n", lines[0], lines[3]));
    }

    #[test]
    fn listing_resolves_every_combination_of_unconfirmed_changes() {
        // "-" is no version, or a delete.
        let to_version = |hash: &str| {
            (hash != "-").then(|| MemoryVersion { memory_id: "mem_1".into(), hash: ContentHash(hash.into()) })
        };
        let to_entry = |(synced, sent): (&str, &str)| {
            let to_change = |hash| to_version(hash).map_or(SentChange::Delete, |sent| SentChange::Upload(sent.hash));
            let unconfirmed_changes = sent.split_whitespace().map(to_change).collect();
            BaselineEntry { synced_version: to_version(synced), unconfirmed_changes, is_deleted_locally: false }
        };
        // The synced version with the unconfirmed changes, the store's version, and the expected entry.
        let cases = [
            (("b", ""), "b", None),
            (("b", ""), "r", None),
            (("b", ""), "-", None),
            (("b", "x y"), "b", None),
            (("b", "x y"), "y", Some(("y", ""))),
            (("b", "x"), "r", Some(("-", ""))),
            (("b", "x"), "-", Some(("-", ""))),
            (("b", "-"), "-", Some(("-", ""))),
            (("-", "x"), "-", None),
            (("-", "x"), "x", Some(("x", ""))),
        ];
        for case @ (entry, remote, expected) in cases {
            let next_entry = to_entry(entry).resolve_unconfirmed_changes(to_version(remote).as_ref());
            assert_eq!(next_entry, expected.map(to_entry), "{case:?}");
        }
    }

    #[test]
    fn file_reflects_every_commit_and_is_compacted() {
        let temp_dir = tempfile::tempdir().unwrap();
        let directory = ConfinedDir::open_trusted(temp_dir.path()).unwrap();
        let origin = BaselineOrigin::for_current_boot(directory.read_id().unwrap());
        let file_path = temp_dir.path().join("baseline");
        let mut baseline = Baseline::create(file_path.clone(), origin, BaselineEntries::new()).unwrap();
        for round in 0..3000 {
            let change = SentChange::Upload(ContentHash(round.to_string()));
            baseline.push_unconfirmed_change(&(round % 3).to_string(), change);
            baseline.remove_entry(&(round % 7).to_string());
            baseline.commit();
        }
        assert_eq!(StoredBaseline::load(&file_path).unwrap().entries, *baseline.entries());
        assert!(fs::read_to_string(file_path).unwrap().lines().count() < 1100);
    }
}
