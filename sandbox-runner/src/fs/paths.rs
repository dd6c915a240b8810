//! Pure functions on file names and on relative, `/`-separated paths.

use std::ffi::OsStr;
use std::path::{Component, Path};

use sha2::{Digest, Sha256};

/// The prefix of every file or directory that the runner is still writing.
pub const TEMPORARY_PREFIX: &str = ".sandbox-runner-tmp-";

/// The longest ID, in bytes, that is used as a file name without hashing.
const MAX_VERBATIM_ID_BYTES: usize = 128;

/// Splits `a/b/c` into the parent `a/b` and the file name `c`. The parent of `c` is the empty string.
pub fn split_parent(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// Iterates over the directories that contain `path`, outermost first: `a/b/c` yields `a` and `a/b`.
pub fn ancestor_paths(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    path.match_indices('/').map(|(slash_index, _)| &path[..slash_index])
}

/// Whether `name` is exactly one path component, other than `.` and `..`.
pub fn is_single_component(name: impl AsRef<OsStr>) -> bool {
    let name = name.as_ref();
    Path::new(name).components().next() == Some(Component::Normal(name))
}

/// Returns a random file name that starts with [`TEMPORARY_PREFIX`].
pub fn generate_temporary_name() -> String {
    format!("{TEMPORARY_PREFIX}{:016x}", fastrand::u64(..))
}

/// Maps an ID that the API chose to a single path component that no other ID maps to.
///
/// An ID of ASCII letters, digits, `_` and `-` is used verbatim. Any other ID is hashed.
pub fn file_name_for_id(id: &str) -> String {
    let is_safe_byte = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-');
    if (1..=MAX_VERBATIM_ID_BYTES).contains(&id.len()) && id.bytes().all(is_safe_byte) {
        id.to_owned()
    } else {
        format!("id.{}", hex::encode(Sha256::digest(id)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_id_maps_to_a_unique_single_component() {
        assert_eq!(file_name_for_id("sesn_01AB"), "sesn_01AB");
        let names = ["", "..", "../x", "a/b", &"x".repeat(300)].map(file_name_for_id);
        assert!(names.iter().all(|name| name.len() == 67 && !name.contains('/')));
        assert_eq!(HashSet::from(names).len(), 5);
    }
}
