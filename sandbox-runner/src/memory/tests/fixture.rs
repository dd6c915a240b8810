//! A simulated host, and the tool calls that the tests make on it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{assert_matches, fs};

use agents_api::{Access, MemoryStore};
use runner_protocol::SyncDeletions;
use serde_json::value::to_raw_value;
use serde_json::{Value, json};
use tempfile::TempDir;
use tool_protocol::{CallStatus, FileChange, ThreadId};

use super::fake_store::FakeStore;
use crate::memory::activity::{CallGuard, CallKind, Shutdown};
use crate::memory::error::{MountError, WriteError};
use crate::memory::marker;
use crate::memory::options::{MemoryOptions, MountLifetime};
use crate::memory::seen::OutputSource;
use crate::memory::session::SessionMemory;
use crate::memory::unsaved::UnsavedFile;

pub type TestSession = SessionMemory<FakeStore>;
/// File content by relative path.
pub type Files = BTreeMap<String, String>;

/// A host with one mount path, in a temporary directory.
pub struct Host {
    pub temp_dir: TempDir,
    pub mount_path: PathBuf,
    pub options: MemoryOptions,
    /// The store as the session's resources describe it.
    pub resource: MemoryStore,
}

impl Host {
    pub fn new() -> Self {
        let temp_dir = tempfile::tempdir().unwrap();
        let mount_path = temp_dir.path().join("mnt/notes");
        Self {
            options: MemoryOptions {
                session_id: "sesn_1".into(),
                workdir: temp_dir.path().join("work"),
                state_dir: temp_dir.path().join("state"),
                read_only_store_dir: None,
                sync_interval: Duration::from_secs(15),
                sync_deletions: SyncDeletions::Enabled,
                mount_lifetime: MountLifetime::Run,
            },
            resource: MemoryStore {
                memory_store_id: "memstore_1".into(),
                access: Access::ReadWrite,
                mount_path: Some(mount_path.to_str().unwrap().into()),
                name: None,
            },
            mount_path,
            temp_dir,
        }
    }

    /// Creates a session without mounting its store.
    pub fn create_session(&self, store: &FakeStore) -> TestSession {
        SessionMemory::from_stores([(&self.resource, store.clone())], &self.options)
    }

    /// Creates a session and makes the first attempt to mount `store`.
    pub async fn attempt_mount(&self, store: &FakeStore) -> TestSession {
        let session = self.create_session(store);
        session.mount_stores().await;
        session
    }

    /// Mounts `store`, and waits for the sync that follows a mount.
    pub async fn start_run(&self, store: &FakeStore) -> TestSession {
        let session = self.attempt_mount(store).await;
        assert_matches!(get_mount_error(&session), None);
        sleep_secs(1).await;
        session
    }

    /// Mounts `store` and unmounts it cleanly. Returns the unsaved changes.
    pub async fn complete_run(&self, store: &FakeStore) -> Vec<UnsavedFile> {
        self.start_run(store).await.unmount_stores(Shutdown::Clean).await
    }

    pub fn resolve_path(&self, path: &str) -> PathBuf {
        self.mount_path.join(path)
    }

    /// Writes a file as a command does, without the session's knowledge.
    pub fn write_file(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.resolve_path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn remove_file(&self, path: &str) {
        fs::remove_file(self.resolve_path(path)).unwrap();
    }

    pub fn read_files(&self) -> Files {
        read_files_in(&self.mount_path)
    }

    pub fn append_to_file(&self, path: &str, text: &str) {
        self.write_file(path, self.read_file(path).unwrap_or_default() + text);
    }

    pub fn read_file(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.resolve_path(path)).ok()
    }

    pub async fn call_write_tool(&self, session: &TestSession, path: &str, text: &str) -> Result<(), WriteError> {
        self.call_file_tool(session, None, "write", json!({"file_path": path, "content": text})).await
    }

    pub async fn call_edit_tool(
        &self,
        session: &TestSession,
        path: &str,
        old_string: &str,
        new_string: &str,
    ) -> Result<(), WriteError> {
        let input = json!({"file_path": path, "old_string": old_string, "new_string": new_string});
        self.call_file_tool(session, None, "edit", input).await
    }

    /// `file_path` in `input` is relative to the store. The call's note stays queued.
    pub async fn call_file_tool(
        &self,
        session: &TestSession,
        thread: ThreadId,
        tool_name: &str,
        mut input: Value,
    ) -> Result<(), WriteError> {
        let path = self.resolve_path(input["file_path"].as_str().unwrap());
        // The test's path may be one that only the memory store is expected to reject.
        input["file_path"] = json!("file");
        let change = FileChange::parse(tool_name, &to_raw_value(&input).unwrap()).unwrap();
        let call = session.before_call(CallKind::FileTool, thread).await;
        session.write_file(&call, &path, change).await.map(drop)
    }

    /// Returns the file's text, which is empty if it does not exist. The call's note stays queued.
    pub async fn call_read_tool(&self, session: &TestSession, thread: ThreadId, path: &str) -> String {
        let call = session.before_call(CallKind::FileTool, thread).await;
        let text = self.read_file(path).unwrap_or_default();
        session.record_output(&call, || (OutputSource::File(self.resolve_path(path)), text.clone())).await;
        text
    }
}

/// Returns why the session's first unavailable store is not mounted.
pub fn get_mount_error(session: &TestSession) -> Option<Arc<MountError>> {
    session.list_unavailable_stores().into_iter().next().map(|store| store.cause)
}

/// Starts a run on a new host, and clears the requests that the mount made.
pub async fn start_run_on_new_host(store: FakeStore) -> (FakeStore, Host, TestSession) {
    let host = Host::new();
    let session = host.start_run(&store).await;
    store.take_requests();
    (store, host, session)
}

/// Runs `command` as a `bash` call. Returns the call's note, or the empty string.
pub async fn call_bash(session: &TestSession, command: impl FnOnce()) -> String {
    let call = start_command(session).await;
    command();
    session.after_call(call, CallStatus::Completed).await.unwrap_or_default()
}

/// Runs a `bash` call with `command_line`, whose effect and output `command` simulates. Returns the output.
pub async fn call_bash_with_output(
    session: &TestSession,
    command_line: &str,
    command: impl FnOnce() -> String,
) -> String {
    let call = start_command(session).await;
    let output = command();
    session.record_output(&call, || (OutputSource::Input(command_line.to_owned()), output.clone())).await;
    session.after_call(call, CallStatus::Completed).await;
    output
}

pub async fn start_command(session: &TestSession) -> CallGuard {
    session.before_call(CallKind::Command, None).await
}

/// Returns the note of a file tool's call, or the empty string.
pub async fn take_note(session: &TestSession) -> String {
    let call = session.before_call(CallKind::FileTool, None).await;
    session.after_call(call, CallStatus::Completed).await.unwrap_or_default()
}

/// Reads every regular file below `directory`, other than marker files.
pub fn read_files_in(directory: &Path) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        let file_type = entry.file_type().unwrap();
        if file_type.is_dir() {
            files.extend(read_files_in(&entry.path()).into_iter().map(|(path, text)| (format!("{name}/{path}"), text)));
        } else if file_type.is_file() && name != marker::FILE_NAME {
            files.insert(name, fs::read_to_string(entry.path()).unwrap());
        }
    }
    files
}

pub fn to_files(paths_and_texts: &[(&str, &str)]) -> Files {
    paths_and_texts.iter().map(|&(path, text)| (path.into(), text.into())).collect()
}

/// Removes the random suffix from each conflict copy's path: `a.conflict-1f3a9c07.md` becomes `a.conflict.md`.
pub fn strip_conflict_suffixes(files: Files) -> Files {
    let strip_suffix = |path: String| match path.split_once(".conflict-") {
        Some((stem, suffix_and_rest)) => format!("{stem}.conflict{}", &suffix_and_rest[8..]),
        None => path,
    };
    files.into_iter().map(|(path, text)| (strip_suffix(path), text)).collect()
}

pub async fn sleep_secs(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}
