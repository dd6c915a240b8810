//! The three-way comparison for one path: a pure function of its baseline, its file and its memory.

use agents_api::Access;

use super::scan::FileState;
use super::version::ContentHash;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncAction {
    Skip,
    /// Both sides made the same change, so only the baseline changes.
    UpdateBaseline,
    /// Write the memory over the file.
    Download,
    /// The two sides made different changes: move the file to a conflict copy, then download the memory.
    KeepBoth,
    /// The memory was deleted, and the file is unchanged.
    RemoveFile,
    Upload,
    /// The file was deleted, and the memory is unchanged.
    DeleteMemory,
}

/// `base` and `remote` are `None` if the path has no baseline and no memory, respectively.
pub fn choose_action(
    base: Option<&ContentHash>,
    local: &FileState,
    remote: Option<&ContentHash>,
    access: Access,
) -> SyncAction {
    let local = match local {
        FileState::Missing => None,
        FileState::Valid(hash) => Some(hash),
        // The file can be neither uploaded nor safely replaced until the agent fixes it.
        FileState::Invalid(_) => return SyncAction::Skip,
    };
    let is_writable = access == Access::ReadWrite;
    let (local_changed, remote_changed) = (local != base, remote != base);
    match (local_changed, remote_changed) {
        (false, false) => SyncAction::Skip,
        _ if local == remote => SyncAction::UpdateBaseline,
        (false, true) if remote.is_none() => SyncAction::RemoveFile,
        (false, true) => SyncAction::Download,
        (true, true) if remote.is_some() => match local {
            // An empty file has no text to keep, and a power failure can leave a downloaded file empty.
            Some(hash) if is_writable && *hash != ContentHash::from_content("") => SyncAction::KeepBoth,
            _ => SyncAction::Download,
        },
        _ if !is_writable => SyncAction::Skip,
        _ if local.is_some() => SyncAction::Upload,
        _ => SyncAction::DeleteMemory,
    }
}

#[cfg(test)]
mod tests {
    use super::SyncAction::*;
    use super::*;

    #[test]
    fn chooses_the_action_for_every_combination_of_baseline_file_and_memory() {
        // The content of the baseline, the file and the memory ("-" is absent), then the expected action with
        // read-write access and with read-only access.
        let cases = [
            ("b", "b", "b", Skip, Skip),
            ("b", "l", "b", Upload, Skip),
            ("b", "", "b", Upload, Skip),
            ("b", "-", "b", DeleteMemory, Skip),
            ("b", "r", "r", UpdateBaseline, UpdateBaseline),
            ("b", "b", "r", Download, Download),
            ("b", "-", "r", Download, Download),
            ("b", "l", "r", KeepBoth, Download),
            ("b", "", "r", Download, Download),
            ("b", "b", "-", RemoveFile, RemoveFile),
            ("b", "l", "-", Upload, Skip),
            ("b", "-", "-", UpdateBaseline, UpdateBaseline),
            ("-", "-", "-", Skip, Skip),
            ("-", "l", "-", Upload, Skip),
            ("-", "-", "r", Download, Download),
            ("-", "r", "r", UpdateBaseline, UpdateBaseline),
            ("-", "l", "r", KeepBoth, Download),
        ];
        let to_hash = |content| (content != "-").then(|| ContentHash::from_content(content));
        for case @ (base, local, remote, expected_read_write, expected_read_only) in cases {
            let (base, remote) = (to_hash(base), to_hash(remote));
            let local = to_hash(local).map_or(FileState::Missing, FileState::Valid);
            let actions = [Access::ReadWrite, Access::ReadOnly]
                .map(|access| choose_action(base.as_ref(), &local, remote.as_ref(), access));
            assert_eq!(actions, [expected_read_write, expected_read_only], "{case:?}");
        }
    }
}
