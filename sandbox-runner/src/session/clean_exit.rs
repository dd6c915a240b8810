//! A file which proves that the session's last runner exited cleanly on a signal.
//!
//! The report of an evicted Pod is often lost, and the supervisor must then assume that open calls have started. Each
//! runner replaces the file with an empty one before its first call, and extends that through its own descriptor
//! when it exits. So a runner that exits after its successor has started changes an unlinked file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::journal::get_journal_path;

/// This runner's marker file, which is still empty.
pub(crate) struct CleanExitMarker {
    handle: File,
    path: PathBuf,
}

impl CleanExitMarker {
    /// Removes the previous runner's marker, and returns whether it records a clean exit.
    ///
    /// No call may start unless this succeeds: a marker that remained, or that reappeared after a machine crash, would
    /// let the next runner repeat that call.
    pub fn consume(state_dir: &Path, session_id: &str) -> io::Result<bool> {
        let path = get_marker_path(state_dir, session_id);
        let metadata = match fs::metadata(&path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(false);
            }
            result => result?,
        };
        fs::remove_file(&path)?;
        File::open(path.parent().unwrap_or(state_dir))?.sync_all()?;
        Ok(metadata.len() > 0)
    }

    /// A failure is harmless, here and below: the next runner then relies on the supervisor and the journal.
    pub fn create(state_dir: &Path, session_id: &str) -> io::Result<Self> {
        let path = get_marker_path(state_dir, session_id);
        fs::create_dir_all(path.parent().unwrap_or(state_dir))?;
        Ok(Self { handle: File::create_new(&path)?, path })
    }

    /// Records that no open call has started.
    pub fn record_clean_exit(self) {
        // Unlike a write, this needs no free block on a full volume.
        let _ = self.handle.set_len(1);
    }

    /// Saves the next runner the sync in [`Self::consume`].
    pub fn remove_file(self) {
        let _ = fs::remove_file(self.path);
    }
}

fn get_marker_path(state_dir: &Path, session_id: &str) -> PathBuf {
    get_journal_path(state_dir, session_id).with_added_extension("clean")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SESSION_ID: &str = "s";

    /// Returns whether the previous runner exited cleanly, and the new runner's marker.
    fn start_runner(state_dir: &Path) -> (bool, CleanExitMarker) {
        let has_exited_cleanly = CleanExitMarker::consume(state_dir, SESSION_ID).unwrap();
        (has_exited_cleanly, CleanExitMarker::create(state_dir, SESSION_ID).unwrap())
    }

    #[test]
    fn a_clean_exit_applies_to_one_successor() {
        let state_dir = tempfile::tempdir().unwrap();
        start_runner(state_dir.path()).1.record_clean_exit();
        assert!(start_runner(state_dir.path()).0);
        assert!(!start_runner(state_dir.path()).0);
    }

    #[test]
    fn a_clean_exit_after_the_successor_has_started_is_not_recorded() {
        let state_dir = tempfile::tempdir().unwrap();
        let (_, first_marker) = start_runner(state_dir.path());
        start_runner(state_dir.path());
        first_marker.record_clean_exit();
        assert!(!start_runner(state_dir.path()).0);
    }

    #[test]
    fn a_marker_that_cannot_be_removed_is_an_error() {
        let state_dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(get_marker_path(state_dir.path(), SESSION_ID)).unwrap();
        assert!(CleanExitMarker::consume(state_dir.path(), SESSION_ID).is_err());
    }
}
