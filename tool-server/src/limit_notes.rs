//! Tells the agent which resource limit a tool has reached, its value, and where there is room.

use std::env;
use std::path::{Path, PathBuf};

use runner_protocol::{ResourceLimits, format_bytes};
use tool_protocol::notes::describe_memory_limit;

use crate::output::append_note;
use crate::process::exit_status::ExitStatus;

/// The texts of ENOSPC and EDQUOT without their first letters, whose case depends on the program.
const FULL_DISK_MESSAGES: [&str; 2] = ["o space left on device", "isk quota exceeded"];
/// What programs print when an allocation fails, or when the kernel has killed their child.
const OUT_OF_MEMORY_MESSAGES: [&str; 5] = ["Killed", "SIGKILL", "annot allocate memory", "ut of memory", "MemoryError"];

/// Appends a note to a program's `output` for each limit that the program seems to have reached.
pub fn append_limit_notes(output: &mut String, status: ExitStatus, workdir: &Path, limits: &ResourceLimits) {
    let contains_any = |messages: &[&str]| messages.iter().any(|message| output.contains(*message));
    // The status is not checked, because a pipeline such as `make | tail` hides it.
    let is_disk_full = contains_any(&FULL_DISK_MESSAGES);
    let is_out_of_memory =
        status.is_killed() || (status != ExitStatus::SUCCESS && contains_any(&OUT_OF_MEMORY_MESSAGES));
    if is_disk_full {
        append_note(output, describe_disk_space(workdir, limits));
    }
    if is_out_of_memory && let Some(note) = describe_memory_limit(limits) {
        append_note(output, note);
    }
}

/// Lists the free space and the limit of each directory that the agent usually writes to.
pub fn describe_disk_space(workdir: &Path, limits: &ResourceLimits) -> String {
    let directories = [
        (workdir.to_owned(), limits.workspace_bytes),
        (env::temp_dir(), limits.tmp_bytes),
        (PathBuf::from("/dev/shm"), None),
    ];
    let descriptions = directories.iter().filter_map(|(path, limit_bytes)| describe_directory(path, *limit_bytes));
    format!("Disk space: {}. Delete files, or write where there is room.", Vec::from_iter(descriptions).join("; "))
}

fn describe_directory(path: &Path, limit_bytes: Option<u64>) -> Option<String> {
    let stat = rustix::fs::statvfs(path).ok()?;
    let [free_bytes, total_bytes] = [stat.f_bavail, stat.f_blocks].map(|count| count.saturating_mul(stat.f_frsize));
    let path = path.display();
    Some(match limit_bytes {
        _ if stat.f_files > 0 && stat.f_favail == 0 => {
            format!("{path} has reached its limit of {} files", stat.f_files)
        }
        // The directory is on a larger file system, whose free space says nothing about the limit.
        Some(limit_bytes) if free_bytes > limit_bytes => {
            format!("{path} may hold {} in all", format_bytes(limit_bytes))
        }
        _ => {
            let size_bytes = limit_bytes.map_or(total_bytes, |limit_bytes| limit_bytes.min(total_bytes));
            format!("{path} has {} free of {}", format_bytes(free_bytes), format_bytes(size_bytes))
        }
    })
}
