//! Records that a session's workspace no longer needs the setup hook.

use std::io;
use std::path::{Path, PathBuf};

use crate::fs::paths::file_name_for_id;
use crate::fs::state_dir::write_state_file;

/// An empty file in the state directory, where the agent cannot delete it to make the setup hook run again.
pub struct SetupMarker {
    path: PathBuf,
}

impl SetupMarker {
    pub fn new(state_dir: &Path, session_id: &str) -> Self {
        Self { path: state_dir.join("set-up").join(file_name_for_id(session_id)) }
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn create(&self) -> io::Result<()> {
        write_state_file(&self.path, b"")
    }
}
