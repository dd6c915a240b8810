//! Finds and kills the descendants of a process through `/proc`.
//!
//! Killing a process group is not enough, because `setsid` leaves the group. A subreaper remains an ancestor of every
//! process that it starts, including daemons, so its process tree is complete.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use procfs::process::Stat;
use procfs::{FromRead, LoadAverage};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use rustix::time::{ClockId, clock_gettime};

/// Bounds the scans of `/proc` for processes that fork as fast as they are killed.
const MAX_KILL_PASSES: usize = 50;
/// A process in uninterruptible sleep cannot be killed, so the wait for it is bounded.
const REAP_TIMEOUT: Duration = Duration::from_secs(5);
const REAP_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Orders processes by start time. Within one clock tick, the PID decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartOrder {
    ticks_since_boot: u64,
    pub pid: i32,
}

impl StartOrder {
    /// Returns a value that no existing process exceeds, and that every later process does.
    pub fn now() -> Self {
        let uptime = clock_gettime(ClockId::Boottime);
        let ticks_per_second = procfs::ticks_per_second();
        let subsecond_ticks = uptime.tv_nsec as u64 * ticks_per_second / 1_000_000_000;
        let ticks_since_boot = uptime.tv_sec as u64 * ticks_per_second + subsecond_ticks;
        Self { ticks_since_boot, pid: read_latest_pid().unwrap_or(0) }
    }
}

impl From<&Stat> for StartOrder {
    fn from(stat: &Stat) -> Self {
        Self { ticks_since_boot: stat.starttime, pid: stat.pid }
    }
}

fn read_latest_pid() -> Option<i32> {
    // The file stays open because it is read before every shell command.
    static LOADAVG_FILE: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/loadavg").ok());
    let mut line = [0; 128];
    let length = LOADAVG_FILE.as_ref()?.read_at(&mut line, 0).ok()?;
    Some(LoadAverage::from_read(&line[..length]).ok()?.latest_pid.cast_signed())
}

/// Whether the single-threaded process `pid` has a child.
pub fn has_children(pid: i32) -> bool {
    match fs::read(format!("/proc/{pid}/task/{pid}/children")) {
        Ok(child_pids) => !child_pids.trim_ascii().is_empty(),
        // That file is an optional feature of the kernel.
        Err(_) => list_children_by_parent().contains_key(&pid),
    }
}

/// Sends SIGKILL to every descendant of the process `ancestor_pid`.
pub fn kill_descendants(ancestor_pid: i32) {
    kill_subtrees(ancestor_pid, |_| true);
}

/// Sends SIGKILL to each child of `parent_pid` for which `should_kill` is true, and to all of that child's descendants.
pub fn kill_subtrees(parent_pid: i32, should_kill: impl Fn(StartOrder) -> bool) {
    let mut killed_pids = HashSet::new();
    for _ in 0..MAX_KILL_PASSES {
        let mut children_by_parent = list_children_by_parent();
        let mut targets = children_by_parent.remove(&parent_pid).unwrap_or_default();
        targets.retain(|&child| should_kill(child));
        let previous_count = killed_pids.len();
        while let Some(StartOrder { pid, .. }) = targets.pop() {
            if killed_pids.insert(pid) {
                send_signal(pid, Signal::KILL);
            }
            targets.extend(children_by_parent.remove(&pid).unwrap_or_default());
        }
        if killed_pids.len() == previous_count {
            return;
        }
    }
}

/// Kills and reaps every descendant of this process, which must be a subreaper.
pub fn kill_and_reap_own_descendants() {
    let deadline = Instant::now() + REAP_TIMEOUT;
    while Instant::now() < deadline {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) | Err(Errno::INTR) => {}
            Ok(None) => {
                kill_descendants(getpid().as_raw_pid());
                thread::sleep(REAP_POLL_INTERVAL);
            }
            // No child is left.
            Err(_) => return,
        }
    }
}

/// Sends `signal` to a process that may have exited already.
pub fn send_signal(pid: i32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid) {
        let _ = kill_process(pid, signal);
    }
}

fn list_children_by_parent() -> HashMap<i32, Vec<StartOrder>> {
    let mut children_by_parent = HashMap::<_, Vec<_>>::new();
    // `procfs::process::all_processes` would also open and close each process's directory.
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let is_process = entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
        if is_process && let Ok(stat) = Stat::from_file(entry.path().join("stat")) {
            children_by_parent.entry(stat.ppid).or_default().push(StartOrder::from(&stat));
        }
    }
    children_by_parent
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A command chooses its own name, so it must not be able to hide from `kill_subtrees` by doing so.
    #[test]
    fn process_name_is_not_parsed_as_stat_fields() {
        let line = b"7 (a) S 1 \xff) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 9001 5 6 0 0 0 0 0 0 0 0 0 0 0 0 0";
        let stat = Stat::from_read(&line[..]).unwrap();
        assert_eq!(stat.ppid, 42);
        assert_eq!(StartOrder::from(&stat), StartOrder { ticks_since_boot: 9001, pid: 7 });
    }
}
