//! An on-disk record of the calls that a session's runners have started. It is removed when a runner exits cleanly.
//!
//! The session's history cannot show whether an open call had started, so the runner that follows a killed one reads
//! the journal. The first line of the file is the kernel's boot ID and each further line is a call ID, all as JSON
//! strings. Lines are not synced to disk, because only a machine crash loses them. After such a crash the boot ID
//! differs, and every open call counts as possibly started.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::fs::paths::file_name_for_id;
use crate::fs::state_dir::read_boot_id;

/// What is known about the calls that are open between two runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OpenCalls {
    /// No open call has started, apart from any that the journal lists.
    #[default]
    NotStarted,
    /// Any open call may have started, so none of them may be executed.
    MayHaveStarted,
}

/// The default journal has no file, and so knows of no earlier runner.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    file: Option<JournalFile>,
    /// The calls that earlier runners recorded in the file.
    recorded_call_ids: HashSet<String>,
    /// Whether an earlier runner may have started calls that are not in `recorded_call_ids`.
    open_calls: OpenCalls,
}

#[derive(Debug)]
struct JournalFile {
    handle: File,
    path: PathBuf,
}

impl Journal {
    /// Reads the session's journal and opens it for appending. `open_calls` is what the supervisor knows.
    ///
    /// An unusable file is only logged: a full disk must not prevent the agent from freeing space.
    pub fn open(state_dir: &Path, session_id: &str, open_calls: OpenCalls) -> Self {
        let path = get_journal_path(state_dir, session_id);
        let header = encode_line(&read_boot_id().unwrap_or_default());
        let mut journal = Self { open_calls, ..Self::default() };
        let content = fs::read_to_string(&path);
        let is_new = matches!(&content, Err(error) if error.kind() == io::ErrorKind::NotFound);
        if !is_new {
            match content.ok().and_then(|content| parse_call_ids(&content, &header)) {
                Some(call_ids) => journal.recorded_call_ids = call_ids,
                None => journal.open_calls = OpenCalls::MayHaveStarted,
            }
        }
        match open_for_append(&path) {
            Ok(handle) => journal.file = Some(JournalFile { handle, path: path.clone() }),
            Err(error) => tracing::warn!(%error, ?path, "cannot open the call journal; started calls are not recorded"),
        }
        if is_new {
            journal.append_line(&header);
            // The directory entry must survive a machine crash, but no call needs to wait for the sync.
            tokio::task::spawn_blocking(move || File::open(path.parent()?).ok()?.sync_all().ok());
        }
        journal
    }

    /// Whether the session's last runner left a journal.
    pub fn exists(state_dir: &Path, session_id: &str) -> bool {
        get_journal_path(state_dir, session_id).exists()
    }

    /// Returns the calls that must not be executed, given those that were open when this run started.
    pub fn take_possibly_started_calls(&mut self, initially_open_call_ids: Vec<String>) -> HashSet<String> {
        let mut call_ids = std::mem::take(&mut self.recorded_call_ids);
        if self.open_calls == OpenCalls::MayHaveStarted {
            call_ids.extend(initially_open_call_ids);
        }
        call_ids
    }

    /// Must be called before the call starts.
    pub fn record_call(&mut self, call_id: &str) {
        self.append_line(&encode_line(call_id));
    }

    /// Removes the file, which tells the next runner that no open call has started.
    pub fn remove_file(self) {
        if let Some(JournalFile { path, .. }) = self.file
            && let Err(error) = fs::remove_file(&path)
        {
            tracing::warn!(%error, ?path, "cannot remove the call journal");
        }
    }

    fn append_line(&mut self, line: &str) {
        if let Some(JournalFile { handle, .. }) = &mut self.file
            && handle.write_all(line.as_bytes()).is_err()
        {
            // A file without its header tells the next runner that any open call may have started.
            let _ = handle.set_len(0);
        }
    }
}

pub(super) fn get_journal_path(state_dir: &Path, session_id: &str) -> PathBuf {
    state_dir.join("calls").join(file_name_for_id(session_id))
}

fn open_for_append(path: &Path) -> io::Result<File> {
    if let Some(directory) = path.parent() {
        fs::create_dir_all(directory)?;
    }
    File::options().append(true).create(true).open(path)
}

fn encode_line(text: &str) -> String {
    format!("{}\n", serde_json::Value::from(text))
}

/// Returns `None` if `content` does not start with `header`, or has a line that is not a JSON string.
fn parse_call_ids(content: &str, header: &str) -> Option<HashSet<String>> {
    content.strip_prefix(header)?.lines().map(|line| serde_json::from_str(line).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::OpenCalls::{MayHaveStarted, NotStarted};
    use super::*;

    const SESSION_ID: &str = "s";

    /// Opens the journal as a runner does that finds the calls `a` and `b` open.
    fn list_possibly_started_calls(state_dir: &Path, open_calls: OpenCalls) -> Vec<String> {
        let mut journal = Journal::open(state_dir, SESSION_ID, open_calls);
        let mut call_ids = Vec::from_iter(journal.take_possibly_started_calls(vec!["a".into(), "b".into()]));
        call_ids.sort();
        call_ids
    }

    #[tokio::test]
    async fn lists_the_calls_of_a_runner_that_did_not_exit_cleanly() {
        let temp_dir = tempfile::tempdir().unwrap();
        let state_dir = temp_dir.path();
        Journal::open(state_dir, SESSION_ID, NotStarted).record_call("a");
        assert_eq!(list_possibly_started_calls(state_dir, NotStarted), ["a"]);
        Journal::open(state_dir, SESSION_ID, NotStarted).remove_file();
        assert!(list_possibly_started_calls(state_dir, NotStarted).is_empty());
        assert_eq!(list_possibly_started_calls(state_dir, MayHaveStarted), ["a", "b"]);
    }

    #[tokio::test]
    async fn lists_every_open_call_after_a_reboot_or_a_torn_write() {
        let temp_dir = tempfile::tempdir().unwrap();
        let state_dir = temp_dir.path();
        Journal::open(state_dir, SESSION_ID, NotStarted).append_line("\"torn");
        assert_eq!(list_possibly_started_calls(state_dir, NotStarted), ["a", "b"]);
        for content in ["", "\"another boot\"\n\"a\"\n"] {
            fs::write(get_journal_path(state_dir, SESSION_ID), content).unwrap();
            assert_eq!(list_possibly_started_calls(state_dir, NotStarted), ["a", "b"]);
        }
    }
}
