//! Files in the state directory, which outlives a run. In a Pod, only the runner's container mounts it.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::atomic_file::replace_file;
use super::confined_dir::{PRIVATE_EXECUTABLE_MODE, PRIVATE_FILE_MODE};

/// Creates `path` and its missing ancestors with mode 0700. An existing directory keeps its mode.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE_EXECUTABLE_MODE).create(path)
}

/// Atomically replaces the file at `path` with one of mode 0600, creating its directory if necessary.
pub fn write_state_file(path: &Path, content: &[u8]) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        create_private_dir(parent)?;
    }
    replace_file(path, content, PRIVATE_FILE_MODE)
}

/// Reads the kernel's boot ID.
///
/// State files are not flushed to disk. They store the boot ID instead, so that a later run can detect a reboot,
/// which may have lost writes.
pub fn read_boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}
