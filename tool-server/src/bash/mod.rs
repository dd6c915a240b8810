//! The `bash` tool. Each thread of the session has its own shell, and a task that runs its calls in order.

mod shell;
mod shell_task;
mod snapshot;
mod startup;
pub mod status;

use std::collections::HashMap;

use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tool_protocol::bash::ShellState;
use tool_protocol::{CallRequest, CallResult, ThreadId};

pub use self::shell_task::ShellSettings;
use self::shell_task::{QueuedCall, ShellTask};

/// The shells of one session. Dropping it kills them.
pub struct BashTool {
    settings: ShellSettings,
    /// The states of an earlier server's shells, until their threads make a call.
    saved_states: HashMap<ThreadId, ShellState>,
    tasks: HashMap<ThreadId, ShellTaskHandle>,
}

struct ShellTaskHandle {
    call_sender: mpsc::UnboundedSender<QueuedCall>,
    _abort_on_drop: AbortOnDropHandle<()>,
}

impl BashTool {
    pub fn new(settings: ShellSettings, saved_states: Vec<(ThreadId, ShellState)>) -> Self {
        let mut tool = Self { settings, saved_states: HashMap::from_iter(saved_states), tasks: HashMap::new() };
        // The main thread's shell starts while the runner reads the session's events.
        tool.ensure_task(None);
        tool
    }

    /// Queues `call` for its thread's shell, and returns the future of its result.
    pub fn start_call(
        &mut self,
        call: CallRequest,
        cancel: CancellationToken,
    ) -> impl Future<Output = CallResult> + use<> {
        let handle = self.ensure_task(call.thread_id);
        let (result_sender, result) = oneshot::channel();
        let _ = handle.call_sender.send(QueuedCall { input: call.input, cancel, result_sender });
        async { result.await.unwrap_or_else(|_| CallResult::cancelled()) }
    }

    /// Kills a thread's shell and every process that it started.
    pub fn close_thread(&mut self, thread_id: String) {
        let thread_id = Some(thread_id);
        self.saved_states.remove(&thread_id);
        self.tasks.remove(&thread_id);
    }

    fn ensure_task(&mut self, thread_id: ThreadId) -> &ShellTaskHandle {
        self.tasks.entry(thread_id).or_insert_with_key(|thread_id| {
            let (call_sender, calls) = mpsc::unbounded_channel();
            let saved_state = self.saved_states.remove(thread_id);
            let task = tokio::spawn(ShellTask::new(self.settings.clone(), thread_id.clone(), saved_state).run(calls));
            ShellTaskHandle { call_sender, _abort_on_drop: AbortOnDropHandle::new(task) }
        })
    }
}
