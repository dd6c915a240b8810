//! Validates and unpacks a skill's zip archive, which is untrusted input.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};

use zip::{CompressionMethod, ZipArchive};

use crate::fs::confined_dir::{ConfinedDir, MAX_DEPTH, PRIVATE_EXECUTABLE_MODE, PRIVATE_FILE_MODE, get_backdated_time};
use crate::fs::paths::{ancestor_paths, split_parent};

pub const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// The limit on files and directories together.
const MAX_ENTRIES: usize = 10_000;
/// The limit on the zip's central directory, which is held in memory. It allows about 800 bytes for each entry.
const MAX_CENTRAL_DIRECTORY_BYTES: u64 = 8 << 20;

/// The top-level directory in which macOS Finder stores each file's extended attributes.
pub const FINDER_ATTRIBUTES_DIRECTORY: &str = "__MACOSX";
/// The file in which macOS Finder stores a directory's view settings.
const FINDER_SETTINGS_FILE: &str = ".DS_Store";

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("the archive is not a valid zip file: {0}")]
    InvalidZip(#[from] zip::result::ZipError),
    #[error("the archive has the unsafe path {0:?}")]
    UnsafePath(String),
    #[error("the compression method of archive entry {0:?} is neither stored nor deflated")]
    UnsupportedCompression(String),
    #[error("the archive has more than {MAX_ENTRIES} files and directories")]
    TooManyEntries,
    #[error("the archive unpacks to more than 1 GiB")]
    TooLarge,
    #[error("the archive has no files")]
    Empty,
    #[error("cannot unpack {path:?}: {cause}")]
    Unpack { path: String, cause: io::Error },
}

/// A file in the central directory.
struct FileEntry {
    index: usize,
    /// Normalized, and relative to the output directory.
    path: String,
    declared_size: u64,
    /// The permission bits to create the file with.
    mode: u32,
}

/// Unpacks `archive` into `output_directory`. Writes nothing unless the whole central directory is valid.
pub fn unpack_archive(archive: impl Read + Seek, output_directory: &ConfinedDir) -> Result<(), ArchiveError> {
    // The limit applies only while `ZipArchive::new` reads the central directory.
    let remaining_bytes = Cell::new(MAX_CENTRAL_DIRECTORY_BYTES);
    let result = ZipArchive::new(LimitedReader { inner: BufReader::new(archive), remaining_bytes: &remaining_bytes });
    if remaining_bytes.replace(u64::MAX) == 0 {
        return Err(ArchiveError::TooManyEntries);
    }
    let mut zip = result?;

    let mut entries = list_file_entries(&zip)?;
    strip_common_directory(&mut entries)?;
    check_limits(&entries)?;
    for entry in entries {
        let content = zip.by_index(entry.index)?;
        unpack_file(content, &entry, output_directory)
            .map_err(|cause| ArchiveError::Unpack { path: entry.path, cause })?;
    }
    Ok(())
}

/// Validates the path of every entry, and returns those that are neither directories nor Finder's metadata.
fn list_file_entries(zip: &ZipArchive<impl Read + Seek>) -> Result<Vec<FileEntry>, ArchiveError> {
    let mut entries = Vec::new();
    for index in 0..zip.len() {
        let metadata = zip.by_index_data(index)?;
        let name = metadata.name()?.replace('\\', "/");
        let components: Vec<_> = name.split('/').filter(|component| !matches!(*component, "" | ".")).collect();
        if name.starts_with('/') || components.contains(&"..") || components.len() >= MAX_DEPTH {
            return Err(ArchiveError::UnsafePath(name));
        }
        let is_finder_metadata = components.first() == Some(&FINDER_ATTRIBUTES_DIRECTORY)
            || components.last() == Some(&FINDER_SETTINGS_FILE);
        if name.ends_with('/') || is_finder_metadata {
            continue;
        }
        if ![CompressionMethod::STORE, CompressionMethod::DEFLATE].contains(&metadata.compression()) {
            return Err(ArchiveError::UnsupportedCompression(name));
        }
        let is_executable = metadata.unix_mode().is_some_and(|mode| mode & 0o111 != 0);
        entries.push(FileEntry {
            index,
            path: components.join("/"),
            declared_size: metadata.size(),
            mode: if is_executable { PRIVATE_EXECUTABLE_MODE } else { PRIVATE_FILE_MODE },
        });
    }
    Ok(entries)
}

/// Removes the first component of every path, if all files are in the same top-level directory.
fn strip_common_directory(entries: &mut [FileEntry]) -> Result<(), ArchiveError> {
    let first_entry = entries.first().ok_or(ArchiveError::Empty)?;
    let Some((top_level_name, _)) = first_entry.path.split_once('/') else {
        return Ok(());
    };
    let prefix = format!("{top_level_name}/");
    if entries.iter().all(|entry| entry.path.starts_with(&prefix)) {
        for entry in entries {
            entry.path.drain(..prefix.len());
        }
    }
    Ok(())
}

fn check_limits(entries: &[FileEntry]) -> Result<(), ArchiveError> {
    let mut directories = HashSet::new();
    let mut total_bytes = 0u64;
    for entry in entries {
        directories.extend(ancestor_paths(&entry.path));
        total_bytes = total_bytes.saturating_add(entry.declared_size);
        if entries.len() + directories.len() > MAX_ENTRIES {
            return Err(ArchiveError::TooManyEntries);
        }
        if total_bytes > MAX_UNPACKED_BYTES {
            return Err(ArchiveError::TooLarge);
        }
    }
    Ok(())
}

/// Always creates a regular file, even for an entry that is marked as a symlink.
fn unpack_file(mut content: impl Read, entry: &FileEntry, output_directory: &ConfinedDir) -> io::Result<()> {
    let (parent_path, name) = split_parent(&entry.path);
    let parent = output_directory.ensure_nested_dir(parent_path)?;
    let mut file = parent.create_new_file(name, entry.mode)?;
    let declared_size = entry.declared_size;
    let written_bytes = io::copy(&mut content.by_ref().take(declared_size), &mut file)?;
    // The zip crate verifies the CRC only when a read reaches the end of the entry.
    if written_bytes < declared_size || content.read(&mut [0])? > 0 {
        return Err(io::Error::other(format!("its size is not the {declared_size} bytes that the archive declares")));
    }
    // Lets `digest::hash_metadata` detect a write in the same tick. Without it, the next run reads the files.
    let _ = parent.set_modified_time(name, get_backdated_time());
    Ok(())
}

/// A reader that fails once `remaining_bytes` is zero. Unlike with [`io::Take`], the caller can change the limit after
/// it has given the reader away, and seeks are unaffected.
struct LimitedReader<'a, R> {
    inner: R,
    remaining_bytes: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining_bytes.get() == 0 {
            return Err(ErrorKind::FileTooLarge.into());
        }
        let byte_count = self.inner.read(buffer)?;
        self.remaining_bytes.update(|remaining_bytes| remaining_bytes.saturating_sub(byte_count as u64));
        Ok(byte_count)
    }
}

impl<R: Seek> Seek for LimitedReader<'_, R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.inner.seek(position)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        self.inner.stream_position()
    }
}

#[cfg(test)]
mod tests;
