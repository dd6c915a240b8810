//! Which paths and contents can be both a memory and a file.

use super::marker;
use crate::fs::paths::{TEMPORARY_PREFIX, is_single_component, split_parent};

pub const MAX_CONTENT_BYTES: usize = 102_400;
const MAX_PATH_COMPONENTS: usize = 20;
/// The API's limit of 1,024 bytes includes the leading slash.
const MAX_PATH_BYTES: usize = 1023;
/// The limit of Linux file systems.
const MAX_FILE_NAME_BYTES: usize = 255;
/// A longer suffix, counting its dot, is not treated as a file extension.
const MAX_EXTENSION_BYTES: usize = 16;

/// Why a file in a memory store's directory cannot be saved as a memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidMemoryFile {
    /// It is a symlink, FIFO, socket or device.
    #[error("only regular files are saved, not links, pipes or devices")]
    SpecialFile,
    /// It has a second hard link, which may be outside the directory.
    #[error("the file has more than one hard link; make a copy instead")]
    HardLinked,
    /// Its content exceeds the API's size limit.
    #[error("a memory holds at most {MAX_CONTENT_BYTES} bytes; split the file")]
    TooLarge,
    /// Its content is not valid UTF-8.
    #[error("the content is not valid UTF-8")]
    NotUtf8,
    /// The runner cannot read it.
    #[error("the file cannot be read")]
    Unreadable,
    /// Its path is not UTF-8, or exceeds the API's limits.
    #[error(
        "the path must be UTF-8, of at most {MAX_PATH_COMPONENTS} levels and 1024 bytes, \
         with no name over {MAX_FILE_NAME_BYTES} bytes"
    )]
    InvalidPath,
    /// It has the name of the marker file or of one of the runner's temporary files.
    #[error("the name is reserved for the runner's own files")]
    ReservedName,
}

/// Returns `content` as text if it can be a memory.
pub fn validate_content(content: &[u8]) -> Result<&str, InvalidMemoryFile> {
    if content.len() > MAX_CONTENT_BYTES {
        return Err(InvalidMemoryFile::TooLarge);
    }
    str::from_utf8(content).map_err(|_| InvalidMemoryFile::NotUtf8)
}

/// Checks that `path` can name both a memory and a file. The allowed characters are left to the API, whose error
/// explains a rejection.
pub fn validate_path(path: &str) -> Result<(), InvalidMemoryFile> {
    if path.len() > MAX_PATH_BYTES {
        return Err(InvalidMemoryFile::InvalidPath);
    }
    for (index, name) in path.split('/').enumerate() {
        if index == MAX_PATH_COMPONENTS || name.len() > MAX_FILE_NAME_BYTES || !is_single_component(name) {
            return Err(InvalidMemoryFile::InvalidPath);
        }
        if name.starts_with(TEMPORARY_PREFIX) || (index == 0 && marker::is_marker_name_ignoring_case(name)) {
            return Err(InvalidMemoryFile::ReservedName);
        }
    }
    Ok(())
}

/// Returns a random valid path for the conflict copy of `path`: `a/b.md` gives `a/b.conflict-1f3a9c07.md`. If that
/// would be too long, the copy goes in the store's root directory.
pub fn generate_conflict_path(path: &str) -> String {
    let (parent, name) = split_parent(path);
    let (stem, extension) = match name.rfind('.') {
        Some(dot_index) if dot_index > 0 && name.len() - dot_index <= MAX_EXTENSION_BYTES => name.split_at(dot_index),
        _ => (name, ""),
    };
    let suffix = format!(".conflict-{:08x}{extension}", fastrand::u32(..));
    let stem = &stem[..stem.floor_char_boundary(MAX_FILE_NAME_BYTES - suffix.len())];
    let sibling_path = format!("{parent}/{stem}{suffix}");
    match validate_path(&sibling_path) {
        Ok(()) => sibling_path,
        Err(_) => format!("{stem}{suffix}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_cannot_be_both_memory_and_file_are_rejected() {
        let deepest_parent = "d/".repeat(MAX_PATH_COMPONENTS - 1);
        assert_eq!(validate_path(&format!("{deepest_parent}f")), Ok(()));
        let too_deep = format!("{deepest_parent}d/f");
        for path in ["", "/a", "a/", "a/../b", "./a", &too_deep, &"x".repeat(256)] {
            assert_eq!(validate_path(path), Err(InvalidMemoryFile::InvalidPath), "{path}");
        }
        for path in [".Anthropic-Memory-Store", ".anthropic-memory-store/a"] {
            assert_eq!(validate_path(path), Err(InvalidMemoryFile::ReservedName), "{path}");
        }
    }

    #[test]
    fn every_valid_path_has_a_valid_conflict_path() {
        let long_path = format!("{}a.md", format!("{}/", "d".repeat(202)).repeat(5));
        for path in ["a.md", ".hidden", "d/plain", &"é".repeat(127), &long_path] {
            assert_eq!(validate_path(path), Ok(()));
            assert_eq!(validate_path(&generate_conflict_path(path)), Ok(()), "{path}");
        }
        let conflict_path = generate_conflict_path("d/a.md");
        assert!(conflict_path.starts_with("d/a.conflict-") && conflict_path.ends_with(".md"));
    }
}
