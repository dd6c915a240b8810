//! Tells the model what to do after a file tool has failed on a path.

use std::io::{self, ErrorKind};
use std::path::Path;

use runner_protocol::ResourceLimits;
use unicode_normalization::UnicodeNormalization;

use super::directory::Directory;
use super::roots::{AccessError, Roots, strip_home_prefix};
use crate::limit_notes::describe_disk_space;

/// A name is similar only if at most one in this many of its characters differs.
const CHARACTERS_PER_TYPO: usize = 4;
const MAX_TYPO_COUNT: usize = 2;

/// Returns sentences that follow the message of `error`. `path` is as the model wrote it.
pub fn suggest_next_step(error: &io::Error, path: &str, roots: &Roots, limits: &ResourceLimits) -> Option<String> {
    let workdir = roots.workdir().display();
    if let Some(error) = error.get_ref().and_then(|payload| payload.downcast_ref::<AccessError>()) {
        return match error {
            AccessError::OutsideRoot | AccessError::AbsoluteSymlink => {
                Some(format!("The roots are {:?}. Use bash for any other path.", Vec::from_iter(roots.list_paths())))
            }
            AccessError::Directory => Some("Name a file in it, or list it with glob.".into()),
            AccessError::NotRegularFile => Some("Use bash for a FIFO, a socket or a device.".into()),
            AccessError::UnknownHome => Some("Pass an absolute path.".into()),
            AccessError::OwnProcess => None,
        };
    }
    match error.kind() {
        ErrorKind::NotFound => find_similar_path(path, roots).or_else(|| {
            let is_relative = Path::new(path).is_relative() && strip_home_prefix(path).is_none();
            is_relative.then(|| format!("A relative path starts at {workdir}, not at the shell's directory."))
        }),
        ErrorKind::PermissionDenied => Some(
            "Check its mode and owner with ls -ld. If it is yours and you mean to change it, run chmod first.".into(),
        ),
        ErrorKind::ReadOnlyFilesystem => Some(format!("Write under {workdir} or the home directory instead.")),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Some(describe_disk_space(roots.workdir(), limits)),
        _ => None,
    }
}

/// Looks for an entry that resembles the first missing component of `path`.
fn find_similar_path(path: &str, roots: &Roots) -> Option<String> {
    let resolved = roots.resolve_path(path).ok()?;
    let (missing_path, parent) = resolved.display_path.ancestors().find_map(|ancestor| {
        let parent = roots.resolve_path(ancestor.parent()?.to_str()?).ok()?;
        Some((ancestor, Directory::open(&parent.root, &parent.relative_path).ok()?))
    })?;
    let missing_name = missing_path.file_name()?.to_str()?;
    let names = Vec::from_iter(parent.entries.iter().filter_map(|entry| entry.name.to_str().ok()));
    if names.contains(&missing_name) {
        return Some(format!("{missing_path:?} is a symlink whose target does not exist."));
    }
    let folded_name = fold_name(missing_name);
    let (_, name) =
        names.into_iter().filter_map(|name| Some((rank_name(&fold_name(name), &folded_name)?, name))).min()?;
    let encoding_note = if name.nfkc().eq(missing_name.nfkc()) {
        " Its name looks the same, but has other Unicode code points; in bash, match those with *."
    } else {
        ""
    };
    Some(format!("Did you mean {:?}?{encoding_note}", missing_path.with_file_name(name)))
}

/// Removes differences of letter case and of Unicode normalization.
fn fold_name(name: &str) -> String {
    name.nfkc().flat_map(char::to_lowercase).collect()
}

/// Returns a lower number for a more similar `name`, and `None` for one that is not similar.
fn rank_name(name: &str, missing_name: &str) -> Option<usize> {
    let max_typo_count = MAX_TYPO_COUNT.min(missing_name.chars().count() / CHARACTERS_PER_TYPO);
    let has_same_stem = Path::new(name).file_stem() == Path::new(missing_name).file_stem();
    let has_similar_length = name.chars().count().abs_diff(missing_name.chars().count()) <= max_typo_count;
    let typo_count = has_similar_length.then(|| strsim::osa_distance(name, missing_name));
    typo_count.filter(|&count| count <= max_typo_count).or(has_same_stem.then_some(MAX_TYPO_COUNT + 1))
}
