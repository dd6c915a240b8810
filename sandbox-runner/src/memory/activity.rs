//! What the session is doing, which decides when a store is listed and whether a missing file counts as deleted.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;
use tool_protocol::{CallStatus, ThreadId};

use super::notes::{NoteQueue, PathEvent, SyncEvent};

/// What a tool call can do to the memory directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// A file tool, which changes a memory only through `SessionMemory::write_file`.
    FileTool,
    /// `bash` or a custom tool, which can change any file.
    Command,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shutdown {
    /// The session went idle or ended, so the files that are missing were removed on purpose.
    Clean,
    /// A call may have been interrupted.
    Unclean,
}

/// Whether the periodic sync fetches listings, and so downloads the changes of other sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListingMode {
    Periodic,
    /// A listing was skipped because the session was inactive. All stores need a full sync before the next call.
    Suspended,
}

/// The commands of the run so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommandCounts {
    pub started: u64,
    pub running: u64,
    /// Those that were cancelled or timed out. They may have been moving the files that are missing.
    pub interrupted: u64,
}

pub struct ActivityState {
    running_call_count: usize,
    last_active_at: Instant,
    pub commands: CommandCounts,
    /// The thread of each running command.
    command_threads: Vec<ThreadId>,
    /// The thread of the command that ended last.
    last_command_thread: ThreadId,
    pub listing_mode: ListingMode,
    pub notes: NoteQueue,
}

impl ActivityState {
    pub fn mark_active(&mut self) {
        self.last_active_at = Instant::now();
    }

    pub fn is_inactive_for(&self, duration: Duration) -> bool {
        self.running_call_count == 0 && self.last_active_at.elapsed() >= duration
    }

    /// Returns the threads whose commands may have made a change that a scan finds now.
    pub fn list_possible_writers(&self) -> Vec<ThreadId> {
        self.command_threads.iter().chain([&self.last_command_thread]).cloned().collect()
    }
}

/// The [`ActivityState`] that a session shares with its stores. The lock is never held across an `await` or I/O.
#[derive(Clone)]
pub struct SessionActivity(Arc<Mutex<ActivityState>>);

impl SessionActivity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(ActivityState {
            running_call_count: 0,
            last_active_at: Instant::now(),
            commands: CommandCounts::default(),
            command_threads: Vec::new(),
            last_command_thread: None,
            listing_mode: ListingMode::Periodic,
            notes: NoteQueue::default(),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, ActivityState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Logs `event`, which concerns the absolute `path`, and queues it for the next note.
    pub fn report_event(&self, store_id: &str, path: PathBuf, event: SyncEvent) {
        let event = PathEvent { path, event };
        tracing::warn!(store_id, "{event}");
        self.lock().notes.push_event(event);
    }

    pub fn start_call(&self, kind: CallKind, thread: ThreadId) -> CallGuard {
        let mut activity = self.lock();
        activity.running_call_count += 1;
        if kind == CallKind::Command {
            activity.commands.started += 1;
            activity.commands.running += 1;
            activity.command_threads.push(thread.clone());
        }
        let started_at = std::time::Instant::now();
        CallGuard { activity: self.clone(), kind, thread, started_at, status: CallStatus::Interrupted }
    }
}

/// Counts a tool call as running until it is finished. Meanwhile a sync does not treat a missing file as deleted,
/// because a command may still recreate it. Dropping the guard counts as an interruption.
#[must_use]
pub struct CallGuard {
    activity: SessionActivity,
    pub kind: CallKind,
    pub thread: ThreadId,
    pub started_at: std::time::Instant,
    status: CallStatus,
}

impl CallGuard {
    pub fn finish(mut self, status: CallStatus) {
        self.status = status;
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        let mut activity = self.activity.lock();
        activity.running_call_count -= 1;
        activity.mark_active();
        if self.kind == CallKind::Command {
            activity.commands.running -= 1;
            activity.commands.interrupted += u64::from(self.status != CallStatus::Completed);
            if let Some(index) = activity.command_threads.iter().position(|thread| *thread == self.thread) {
                activity.last_command_thread = activity.command_threads.swap_remove(index);
            }
        }
    }
}
