//! Keeps the state of a session's shells in the state directory, for the session's next run.

use std::fs;
use std::path::{Path, PathBuf};

use tokio::task::{JoinHandle, spawn_blocking};
use tool_protocol::ThreadId;
use tool_protocol::bash::ShellState;

use crate::fs::paths::file_name_for_id;
use crate::fs::state_dir::write_state_file;
use crate::tool_client::ToolClient;

/// One session's file of shell states.
pub(super) struct ShellStore {
    path: PathBuf,
    /// The content of the file.
    states: Vec<(ThreadId, ShellState)>,
}

impl ShellStore {
    /// A file that is missing or damaged counts as empty.
    pub fn load(state_dir: &Path, session_id: &str) -> Self {
        let path = state_dir.join("shells").join(file_name_for_id(session_id));
        let states = fs::read(&path).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
        Self { path, states }
    }

    pub fn states(&self) -> &[(ThreadId, ShellState)] {
        &self.states
    }

    /// Saves each change as it happens, because an eviction may leave no time for it. The task ends after `tool_client`
    /// has shut down.
    pub fn spawn_writer(mut self, tool_client: &ToolClient) -> JoinHandle<()> {
        let mut receiver = tool_client.watch_shell_states();
        tokio::spawn(async move {
            while receiver.changed().await.is_ok() {
                let mut states = Vec::from_iter(receiver.borrow_and_update().clone());
                // Such a shell has nothing to restore, and the next run needs no note about it.
                states.retain(|(_, state)| *state != ShellState::default());
                self.save_states(states).await;
            }
        })
    }

    async fn save_states(&mut self, states: Vec<(ThreadId, ShellState)>) {
        if states == self.states {
            return;
        }
        let json = serde_json::to_vec(&states).expect("shell states serialize to JSON");
        let path = self.path.clone();
        match spawn_blocking(move || write_state_file(&path, &json)).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(()) => self.states = states,
            Err(error) => tracing::warn!(%error, path = ?self.path, "cannot save the state of the shells"),
        }
    }
}
