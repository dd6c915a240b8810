//! The current state of the files in a store's directory.
//!
//! A scan reads and hashes a file only if `stat` cannot prove that it is unchanged since the previous scan. That
//! includes the last scan of the previous run, whose hashes are cached in the state directory.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use super::marker;
use super::validation::{InvalidMemoryFile, MAX_CONTENT_BYTES, validate_content, validate_path};
use super::version::ContentHash;
use crate::fs::confined_dir::{ConfinedDir, file_type, none_if_not_found};
use crate::fs::paths::{TEMPORARY_PREFIX, ancestor_paths, split_parent};
use crate::fs::state_dir::write_state_file;

/// The limit on files and directories together: ten times the number of memories that a store can hold.
const MAX_ENTRIES: usize = 100_000;

/// The local state of one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileState {
    /// Nothing is at the path, or a directory is.
    Missing,
    /// A file that can be a memory.
    Valid(ContentHash),
    Invalid(InvalidMemoryFile),
}

impl FileState {
    pub fn is_valid(&self) -> bool {
        matches!(self, Self::Valid(_))
    }

    /// Whether this is a valid file whose content has `hash`.
    pub fn has_hash(&self, hash: Option<&ContentHash>) -> bool {
        matches!(self, Self::Valid(own_hash) if Some(own_hash) == hash)
    }
}

/// The result of reading one path.
pub struct FileSnapshot {
    pub state: FileState,
    /// `None` unless the path is a regular file with one hard link.
    pub content: Option<Vec<u8>>,
}

impl FileSnapshot {
    pub const MISSING: Self = Self { state: FileState::Missing, content: None };
}

/// The `stat` fields that change whenever a file does, unless the change is within the same tick of the file
/// system's clock. Times are seconds and nanoseconds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    inode: u64,
    size: i64,
    mtime: (i64, u64),
    ctime: (i64, u64),
}

impl From<&Stat> for Fingerprint {
    fn from(stat: &Stat) -> Self {
        Self {
            inode: stat.st_ino,
            size: stat.st_size,
            mtime: (stat.st_mtime, stat.st_mtime_nsec),
            ctime: (stat.st_ctime, stat.st_ctime_nsec),
        }
    }
}

#[derive(Clone)]
struct ScannedFile {
    state: FileState,
    /// The next scan reuses `state` if the file still has this fingerprint. `None` makes it read the file again.
    fingerprint: Option<Fingerprint>,
    source: StateSource,
}

/// How a file's state is known.
#[derive(Clone, Copy, PartialEq)]
enum StateSource {
    /// This run read the file, so a process of the agent may have written it, and may still have it mapped.
    Read,
    /// The runner downloaded the file or found it in the hash cache, and nothing has written it since.
    Recorded,
}

/// The path, the hash and the fingerprint of each file. A cache that cannot be parsed is ignored.
type HashCache = Vec<(String, ContentHash, Fingerprint)>;

impl From<InvalidMemoryFile> for ScannedFile {
    fn from(reason: InvalidMemoryFile) -> Self {
        Self { state: FileState::Invalid(reason), fingerprint: None, source: StateSource::Read }
    }
}

/// The state of every file in a store's directory, other than the marker file.
#[derive(Default)]
pub struct DirectoryScan {
    files: HashMap<String, ScannedFile>,
    /// The paths of the runner's temporary files, which only a killed run leaves.
    pub temporary_paths: Vec<String>,
}

impl DirectoryScan {
    /// Scans `root`, reusing the hashes in `previous` for unchanged files. Blocks.
    pub fn capture(root: &ConfinedDir, previous: &Self) -> io::Result<Self> {
        // Ask the file system for the time, because a network file system has its own clock.
        let current_time = LazyCell::new(|| root.touch().ok().map(|stat| Fingerprint::from(&stat).ctime));
        // A later edit can keep a fingerprint only if its ctime is in the current tick.
        let is_reliable = |fingerprint: &Fingerprint| current_time.is_some_and(|now| fingerprint.ctime < now);
        Scanner::new(previous, &is_reliable).scan_tree(root)
    }

    /// Returns a scan to pass to [`capture`](Self::capture), with the hashes that an earlier run cached.
    pub fn load_hash_cache(file_path: &Path) -> Self {
        let bytes = std::fs::read(file_path).unwrap_or_default();
        let cache: HashCache = serde_json::from_slice(&bytes).unwrap_or_default();
        let mut scan = Self::default();
        for (path, hash, fingerprint) in cache {
            scan.insert_recorded_file(path, hash, fingerprint);
        }
        scan
    }

    pub fn write_hash_cache(&self, file_path: &Path) -> io::Result<()> {
        let records = self.files.iter().filter_map(|(path, file)| match &file.state {
            FileState::Valid(hash) => Some((path, hash, file.fingerprint?)),
            FileState::Missing | FileState::Invalid(_) => None,
        });
        write_state_file(file_path, &serde_json::to_vec(&records.collect::<Vec<_>>())?)
    }

    /// Records a file that the runner wrote. Every later write must change `stat`, even in the same tick of the clock.
    pub fn record_download(&mut self, path: &str, hash: ContentHash, stat: &Stat) {
        self.insert_recorded_file(path.to_owned(), hash, stat.into());
    }

    /// Makes the next scan read again every file that this run has read. Only the first write through an `mmap` changes
    /// a file's timestamps.
    pub fn invalidate_read_files(&mut self) {
        for file in self.files.values_mut().filter(|file| file.source == StateSource::Read) {
            file.fingerprint = None;
        }
    }

    fn insert_recorded_file(&mut self, path: String, hash: ContentHash, fingerprint: Fingerprint) {
        let (state, fingerprint) = (FileState::Valid(hash), Some(fingerprint));
        self.files.insert(path, ScannedFile { state, fingerprint, source: StateSource::Recorded });
    }

    /// A path below a symlink or an unreadable directory has that ancestor's state. Its own state is unknown, and
    /// [`FileState::Missing`] would delete its memory.
    pub fn get_state(&self, path: &str) -> &FileState {
        if let Some(file) = self.files.get(path) {
            return &file.state;
        }
        ancestor_paths(path)
            .filter_map(|ancestor| Some(&self.files.get(ancestor)?.state))
            .find(|state| {
                matches!(state, FileState::Invalid(InvalidMemoryFile::SpecialFile | InvalidMemoryFile::Unreadable))
            })
            .unwrap_or(&FileState::Missing)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &FileState)> {
        self.files.iter().map(|(path, file)| (path.as_str(), &file.state))
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}

/// A scan in progress.
struct Scanner<'a> {
    previous: &'a DirectoryScan,
    /// Whether every later change to a file will change this fingerprint.
    is_reliable: &'a dyn Fn(&Fingerprint) -> bool,
    entry_count: usize,
    scan: DirectoryScan,
}

impl<'a> Scanner<'a> {
    fn new(previous: &'a DirectoryScan, is_reliable: &'a dyn Fn(&Fingerprint) -> bool) -> Self {
        let scan = DirectoryScan { files: HashMap::with_capacity(previous.files.len()), temporary_paths: Vec::new() };
        Self { previous, is_reliable, entry_count: 0, scan }
    }

    fn scan_tree(mut self, root: &ConfinedDir) -> io::Result<DirectoryScan> {
        self.scan_directory(root, "")?;
        if self.entry_count > MAX_ENTRIES {
            return Err(io::Error::other(format!("the directory holds more than {MAX_ENTRIES} files and directories")));
        }
        Ok(self.scan)
    }

    /// `path_prefix` is the path of `directory` with a trailing slash, or empty for the root.
    fn scan_directory(&mut self, directory: &ConfinedDir, path_prefix: &str) -> io::Result<()> {
        for name in directory.list_names()? {
            let name = name?;
            self.entry_count += 1;
            if self.entry_count > MAX_ENTRIES {
                break;
            }
            let path = [path_prefix, &name.to_string_lossy()].concat();
            let file = match (name.to_str(), validate_path(&path)) {
                _ if path == marker::FILE_NAME => continue,
                (Some(name), _) if name.starts_with(TEMPORARY_PREFIX) => {
                    self.scan.temporary_paths.push(path);
                    continue;
                }
                (None, _) => InvalidMemoryFile::InvalidPath.into(),
                (_, Err(reason)) => reason.into(),
                (Some(name), Ok(())) => match none_if_not_found(self.scan_entry(directory, name, &path)) {
                    Ok(Some(Some(file))) => file,
                    // The entry was removed during the scan, or is a directory.
                    Ok(None | Some(None)) => continue,
                    Err(_) => InvalidMemoryFile::Unreadable.into(),
                },
            };
            self.scan.files.insert(path, file);
        }
        Ok(())
    }

    /// Returns `None` for a directory, after scanning it.
    fn scan_entry(&mut self, directory: &ConfinedDir, name: &str, path: &str) -> io::Result<Option<ScannedFile>> {
        let stat = directory.stat(name)?;
        if file_type(&stat).is_dir() {
            self.scan_directory(&directory.open_subdir(name)?, &format!("{path}/"))?;
            return Ok(None);
        }
        let fingerprint = Fingerprint::from(&stat);
        if let Some(file) = self.previous.files.get(path)
            && file.fingerprint == Some(fingerprint)
        {
            return Ok(Some(file.clone()));
        }
        // Evaluate this before the read, so that an edit after the read has a later ctime.
        let fingerprint = (self.is_reliable)(&fingerprint).then_some(fingerprint);
        let state = read_entry(directory, name, &stat, MAX_CONTENT_BYTES)?.state;
        Ok(Some(ScannedFile { state, fingerprint, source: StateSource::Read }))
    }
}

/// Reads the file at `path` from disk. The content is truncated to `max_bytes + 1` bytes.
pub fn read_file(root: &ConfinedDir, path: &str, max_bytes: usize) -> io::Result<FileSnapshot> {
    let (parent_path, name) = split_parent(path);
    let result =
        root.open_nested_dir(parent_path).and_then(|parent| read_entry(&parent, name, &parent.stat(name)?, max_bytes));
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(FileSnapshot::MISSING)
        }
        other => other,
    }
}

/// Reads the state of `path` from disk. It may differ from the last scan.
pub fn read_file_state(root: &ConfinedDir, path: &str) -> io::Result<FileState> {
    Ok(read_file(root, path, MAX_CONTENT_BYTES)?.state)
}

/// Reads the hash and the text of the file at `path`. Returns `None` if it is missing or cannot be a memory.
pub fn read_text(root: &ConfinedDir, path: &str) -> Option<(ContentHash, String)> {
    match read_file(root, path, MAX_CONTENT_BYTES).ok()? {
        FileSnapshot { state: FileState::Valid(hash), content } => Some((hash, String::from_utf8(content?).ok()?)),
        _ => None,
    }
}

fn read_entry(directory: &ConfinedDir, name: &str, stat: &Stat, max_bytes: usize) -> io::Result<FileSnapshot> {
    let skip_invalid = |reason| Ok(FileSnapshot { state: FileState::Invalid(reason), content: None });
    if file_type(stat).is_dir() {
        return Ok(FileSnapshot::MISSING);
    }
    if !file_type(stat).is_file() {
        return skip_invalid(InvalidMemoryFile::SpecialFile);
    }
    if stat.st_nlink > 1 {
        return skip_invalid(InvalidMemoryFile::HardLinked);
    }
    let mut content = Vec::with_capacity(max_bytes.min(stat.st_size as usize) + 1);
    directory.open_file(name)?.take(max_bytes as u64 + 1).read_to_end(&mut content)?;
    let state = match validate_content(&content) {
        Ok(text) => FileState::Valid(ContentHash::from_content(text)),
        Err(reason) => FileState::Invalid(reason),
    };
    Ok(FileSnapshot { state, content: Some(content) })
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::time::UNIX_EPOCH;

    use super::*;

    fn state_with_content(content: &str) -> FileState {
        FileState::Valid(ContentHash::from_content(content))
    }

    #[test]
    fn detects_an_edit_that_keeps_size_and_mtime() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = ConfinedDir::open_trusted(temp_dir.path()).unwrap();
        let path = temp_dir.path().join("a");
        let mut scan = DirectoryScan::default();
        for round in 1000..1500 {
            let content = round.to_string();
            fs::write(&path, &content).unwrap();
            File::open(&path).unwrap().set_modified(UNIX_EPOCH).unwrap();
            scan = DirectoryScan::capture(&root, &scan).unwrap();
            assert_eq!(*scan.get_state("a"), state_with_content(&content));
        }
    }

    #[test]
    fn reuses_a_hash_only_if_its_fingerprint_is_reliable() {
        let temp_dir = tempfile::tempdir().unwrap();
        let root = ConfinedDir::open_trusted(temp_dir.path()).unwrap();
        fs::write(temp_dir.path().join("a"), "text").unwrap();
        for (is_reliable, expected_content) in [(false, "text"), (true, "cached")] {
            let mut previous = Scanner::new(&DirectoryScan::default(), &|_| is_reliable).scan_tree(&root).unwrap();
            previous.files.get_mut("a").unwrap().state = state_with_content("cached");
            let scan = DirectoryScan::capture(&root, &previous).unwrap();
            assert_eq!(*scan.get_state("a"), state_with_content(expected_content));
        }
    }
}
