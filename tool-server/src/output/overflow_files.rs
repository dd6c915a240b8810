//! Files that hold output which is too long for a result. The agent can open them with `read` and `grep`.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, io, path};

/// Older files are deleted, which bounds a session's disk usage.
const MAX_FILE_COUNT: u64 = 8;

/// A private directory under `TMPDIR` that is created on first use. Clones share it.
#[derive(Clone)]
pub struct OverflowFiles {
    directory: Arc<Path>,
    created_count: Arc<AtomicU64>,
}

impl Default for OverflowFiles {
    fn default() -> Self {
        let temp_dir = path::absolute(env::temp_dir()).unwrap_or_else(|_| "/tmp".into());
        let name = format!("bash-output-{:016x}", fastrand::u64(..));
        Self { directory: temp_dir.join(name).into(), created_count: Arc::default() }
    }
}

impl OverflowFiles {
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn create_file(&self) -> io::Result<(PathBuf, File)> {
        let file_number = self.created_count.fetch_add(1, Ordering::Relaxed) + 1;
        if file_number > MAX_FILE_COUNT {
            let _ = fs::remove_file(self.get_file_path(file_number - MAX_FILE_COUNT));
        }
        // The directory is created every time, because a command may have emptied the temporary directory.
        DirBuilder::new().mode(0o700).recursive(true).create(&self.directory)?;
        let path = self.get_file_path(file_number);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        Ok((path, file))
    }

    pub fn remove_all(&self) {
        let _ = fs::remove_dir_all(&self.directory);
    }

    fn get_file_path(&self, file_number: u64) -> PathBuf {
        self.directory.join(format!("output-{file_number}.txt"))
    }
}
