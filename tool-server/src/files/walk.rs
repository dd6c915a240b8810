//! A parallel walk of a directory tree, for `glob` and `grep`.
//!
//! The `ignore` crate's walker is not used, because it opens each entry by its full path, which is not confined to a
//! root, and it probes each directory for every kind of ignore file.

use std::ops::{ControlFlow, Range};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use tokio_util::sync::CancellationToken;
use tool_protocol::paths::MAX_PATH_DEPTH;

use super::directory::{Directory, Entry};

/// The number of entries in one task. Threads share a large directory in batches of this size.
const BATCH_SIZE: usize = 256;
const MAX_THREAD_COUNT: usize = 8;

static THREAD_COUNT: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREAD_COUNT)));

/// What the walk does after it has visited an entry.
pub enum WalkAction {
    /// Continue, and descend into the entry if it is a directory.
    Descend,
    /// Continue without descending into the entry.
    Skip,
    /// End the walk on every thread.
    Stop,
}

/// The state and the callbacks of one thread of a walk.
pub trait Visitor: Send {
    /// State that applies to one directory, and is derived from that of its parent.
    type Scope: Send + Sync;

    fn enter_directory(&mut self, parent_scope: &Self::Scope, directory: &Directory) -> Self::Scope;

    fn visit_entry(&mut self, scope: &Self::Scope, directory: &Directory, entry: &Entry) -> WalkAction;
}

struct ScopedDirectory<S> {
    directory: Directory,
    scope: S,
}

enum Task<S> {
    VisitEntries { parent: Arc<ScopedDirectory<S>>, indices: Range<usize> },
    OpenSubdirectory { parent: Arc<ScopedDirectory<S>>, index: usize },
}

struct WalkState<S> {
    /// A stack, which makes the walk depth-first and so keeps few directories open.
    tasks: Vec<Task<S>>,
    busy_thread_count: usize,
    waiting_thread_count: usize,
    is_stopped: bool,
}

struct Walk<'a, S> {
    state: Mutex<WalkState<S>>,
    state_changed: Condvar,
    cancel: &'a CancellationToken,
}

/// Visits every entry below `start`, and returns each thread's visitor. A directory that cannot be listed is skipped.
pub fn walk_tree<V: Visitor>(
    start: Directory,
    scope: V::Scope,
    cancel: &CancellationToken,
    create_visitor: impl Fn() -> V + Sync,
) -> Vec<V> {
    let tasks = create_visit_tasks(start, scope).collect();
    let walk = Walk {
        state: Mutex::new(WalkState { tasks, busy_thread_count: 0, waiting_thread_count: 0, is_stopped: false }),
        state_changed: Condvar::new(),
        cancel,
    };
    let run_worker = || walk.run_worker(create_visitor());
    thread::scope(|threads| {
        // Spawning fails at the process limit. The walk then runs on fewer threads, or only on this one.
        let spawn_worker = |_| thread::Builder::new().spawn_scoped(threads, run_worker).ok();
        let workers: Vec<_> = (1..*THREAD_COUNT).filter_map(spawn_worker).collect();
        let mut visitors = vec![run_worker()];
        for worker in workers {
            visitors.push(worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload)));
        }
        visitors
    })
}

fn create_visit_tasks<S>(directory: Directory, scope: S) -> impl Iterator<Item = Task<S>> {
    let entry_count = directory.entries.len();
    let parent = Arc::new(ScopedDirectory { directory, scope });
    (0..entry_count).step_by(BATCH_SIZE).map(move |start| Task::VisitEntries {
        parent: parent.clone(),
        indices: start..entry_count.min(start + BATCH_SIZE),
    })
}

impl<S> Walk<'_, S> {
    fn run_worker<V: Visitor<Scope = S>>(&self, mut visitor: V) -> V {
        let mut new_tasks = Vec::new();
        while let Some(task) = self.wait_for_task() {
            let flow = task.run(&mut visitor, &mut new_tasks);
            let mut state = self.lock_state();
            state.tasks.append(&mut new_tasks);
            state.busy_thread_count -= 1;
            state.is_stopped |= flow.is_break();
            if state.waiting_thread_count > 0 {
                self.state_changed.notify_all();
            }
        }
        visitor
    }

    /// Returns `None` when the walk is complete, stopped or cancelled.
    fn wait_for_task(&self) -> Option<Task<S>> {
        let mut state = self.lock_state();
        while !state.is_stopped && !self.cancel.is_cancelled() {
            if let Some(task) = state.tasks.pop() {
                state.busy_thread_count += 1;
                return Some(task);
            }
            if state.busy_thread_count == 0 {
                break;
            }
            state.waiting_thread_count += 1;
            state = self.state_changed.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.waiting_thread_count -= 1;
        }
        None
    }

    fn lock_state(&self) -> MutexGuard<'_, WalkState<S>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<S> Task<S> {
    /// Appends the follow-up tasks to `new_tasks`. Breaks if `visitor` stops the walk.
    fn run(self, visitor: &mut impl Visitor<Scope = S>, new_tasks: &mut Vec<Self>) -> ControlFlow<()> {
        match self {
            Self::OpenSubdirectory { parent, index } => {
                if let Ok(directory) = parent.directory.open_subdirectory(&parent.directory.entries[index]) {
                    let scope = visitor.enter_directory(&parent.scope, &directory);
                    new_tasks.extend(create_visit_tasks(directory, scope));
                }
            }
            Self::VisitEntries { parent, indices } => {
                let ScopedDirectory { directory, scope } = &*parent;
                for index in indices {
                    let entry = &directory.entries[index];
                    match visitor.visit_entry(scope, directory, entry) {
                        WalkAction::Descend if entry.is_directory() && directory.depth < MAX_PATH_DEPTH => {
                            new_tasks.push(Self::OpenSubdirectory { parent: parent.clone(), index });
                        }
                        WalkAction::Descend | WalkAction::Skip => {}
                        WalkAction::Stop => return ControlFlow::Break(()),
                    }
                }
            }
        }
        ControlFlow::Continue(())
    }
}
