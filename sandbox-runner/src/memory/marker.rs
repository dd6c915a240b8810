//! The marker file, which names the store that a directory is a copy of.
//!
//! Its name and format are those of the official workers, so each worker recognizes a directory that the other left.

use std::io::{self, Read};

use crate::fs::atomic_file::{AtomicFile, FileMode};
use crate::fs::confined_dir::ConfinedDir;

pub const FILE_NAME: &str = ".anthropic-memory-store";
/// The first line. The second line is the store ID.
pub const VERSION_LINE: &str = "version 1";
const MAX_BYTES: u64 = 1024;

pub fn is_marker_name_ignoring_case(name: &str) -> bool {
    name.starts_with('.') && name.to_uppercase().eq_ignore_ascii_case(FILE_NAME)
}

/// Returns `None` if `directory` has no valid marker file.
pub fn read_store_id(directory: &ConfinedDir) -> Option<String> {
    let text = io::read_to_string(directory.open_file(FILE_NAME).ok()?.take(MAX_BYTES)).ok()?;
    match text.trim_end().lines().collect::<Vec<_>>()[..] {
        [VERSION_LINE, store_id] => Some(store_id.to_owned()),
        _ => None,
    }
}

pub fn write_store_id(directory: &ConfinedDir, store_id: &str) -> io::Result<()> {
    let content = format!("{VERSION_LINE}\n{store_id}");
    AtomicFile::write(directory, FILE_NAME, content.as_bytes(), FileMode::SameAsTarget)?.commit()
}
