//! A map with string keys that is stored in the state directory.
//!
//! The file is JSON Lines: a header, then `[key, entry]` records, of which the last for each key applies. A record with
//! the default entry removes its key. Appending records keeps the cost of a change independent of the map's size.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::state_dir::write_state_file;

/// The file is compacted when it has more than two records for each entry, plus this many.
const COMPACTION_SLACK_RECORDS: usize = 1000;

/// Changes reach the file at the next [`commit`](Self::commit).
pub struct RecordLog<H, E> {
    file_path: PathBuf,
    header: H,
    entries: BTreeMap<String, E>,
    uncommitted_keys: BTreeSet<String>,
    /// `None` if the next commit must rewrite the file.
    open_file: Option<OpenFile>,
}

struct OpenFile {
    file: File,
    record_count: usize,
}

impl<H, E> RecordLog<H, E>
where
    H: Serialize + DeserializeOwned,
    E: Serialize + DeserializeOwned + Default + PartialEq,
{
    /// Reads records up to the first invalid line, which a killed run can leave. Returns `None` if the file is missing,
    /// or its header is invalid or fails `is_supported`.
    pub fn load(file_path: &Path, is_supported: impl FnOnce(&H) -> bool) -> Option<(H, BTreeMap<String, E>)> {
        let bytes = std::fs::read(file_path).ok()?;
        let mut lines = bytes.split(|byte| *byte == b'\n');
        let Some(header) = serde_json::from_slice::<H>(lines.next()?).ok().filter(is_supported) else {
            tracing::warn!(path = ?file_path, "ignoring a state file that is damaged or from a newer release");
            return None;
        };
        let mut entries = BTreeMap::new();
        entries.extend(lines.map_while(|line| serde_json::from_slice::<(String, E)>(line).ok()));
        entries.retain(|_, entry| *entry != E::default());
        Some((header, entries))
    }

    /// Does no I/O. The first commit replaces the file.
    pub fn new(file_path: PathBuf, header: H, entries: BTreeMap<String, E>) -> Self {
        Self { file_path, header, entries, uncommitted_keys: BTreeSet::new(), open_file: None }
    }

    pub fn file_path(&self) -> &Path {
        &self.file_path
    }

    pub fn header(&self) -> &H {
        &self.header
    }

    pub fn entries(&self) -> &BTreeMap<String, E> {
        &self.entries
    }

    pub fn update_header(&mut self, update: impl FnOnce(&mut H)) {
        update(&mut self.header);
        self.open_file = None;
    }

    /// `update` receives the default entry if `key` has none.
    pub fn update_entry(&mut self, key: &str, update: impl FnOnce(&mut E)) {
        let entry = self.entries.entry(key.to_owned()).or_default();
        update(entry);
        if *entry == E::default() {
            self.entries.remove(key);
        }
        self.uncommitted_keys.insert(key.to_owned());
    }

    /// Writes the changed entries. After an error, the next commit rewrites the file.
    pub fn commit(&mut self) -> io::Result<()> {
        let changed_keys = std::mem::take(&mut self.uncommitted_keys);
        let max_record_count = 2 * self.entries.len() + COMPACTION_SLACK_RECORDS;
        let Some(mut open_file) = self.open_file.take().filter(|file| file.record_count <= max_record_count) else {
            return self.rewrite_file();
        };
        let removed_entry = E::default();
        let mut buffer = Vec::new();
        for key in &changed_keys {
            append_json_line(&mut buffer, &(key, self.entries.get(key).unwrap_or(&removed_entry)))?;
        }
        open_file.file.write_all(&buffer)?;
        open_file.record_count += changed_keys.len();
        self.open_file = Some(open_file);
        Ok(())
    }

    pub fn remove_file(&mut self) {
        self.open_file = None;
        let _ = std::fs::remove_file(&self.file_path);
    }

    fn rewrite_file(&mut self) -> io::Result<()> {
        let mut buffer = Vec::new();
        append_json_line(&mut buffer, &self.header)?;
        for record in &self.entries {
            append_json_line(&mut buffer, &record)?;
        }
        write_state_file(&self.file_path, &buffer)?;
        let file = File::options().append(true).open(&self.file_path)?;
        self.open_file = Some(OpenFile { file, record_count: self.entries.len() });
        Ok(())
    }
}

fn append_json_line(buffer: &mut Vec<u8>, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *buffer, value)?;
    buffer.push(b'\n');
    Ok(())
}
