//! Routes each tool call to a Rust function or to the [`ToolContext`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use agents_api::{ToolCall, ToolOutput};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::context::{SessionActivity, ToolContext};
use crate::tool_client::ToolResult;

type ToolFunction = Box<dyn Fn(Value, CancellationToken) -> BoxFuture<'static, ToolOutput> + Send + Sync>;

/// The tools of one session. A call of any other tool is left for another party to answer.
///
/// The default has no tools, and needs no [`ToolContext`] and no child process.
///
/// ```
/// use sandbox_runner::Toolset;
/// use sandbox_runner::agents_api::ToolOutput;
///
/// let toolset = Toolset::default()
///     .with_tool("echo", |input, _cancel| async move { ToolOutput::text(input.to_string()) });
/// ```
#[derive(Default)]
pub struct Toolset {
    context: Option<Arc<ToolContext>>,
    functions: HashMap<String, ToolFunction>,
    /// Messages for the agent, which are appended to the next result.
    pending_notes: Mutex<Vec<String>>,
}

impl Toolset {
    /// Returns the six built-in tools and the custom tools that the context's options declare.
    pub fn standard(context: Arc<ToolContext>) -> Self {
        Self { context: Some(context), ..Self::default() }
    }

    /// Adds a custom tool that executes in this process. `name` must be the name that the agent declares.
    ///
    /// `tool` receives the call's input and a cancellation token. When the token is cancelled, the tool should return
    /// promptly: its future is dropped 16 s later. Calls from different threads of the session execute concurrently.
    pub fn with_tool<F>(
        mut self,
        name: impl Into<String>,
        tool: impl Fn(Value, CancellationToken) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = ToolOutput> + Send + 'static,
    {
        self.functions.insert(name.into(), Box::new(move |input, cancel| tool(input, cancel).boxed()));
        self
    }

    pub(crate) fn add_note(&self, note: String) {
        self.lock_pending_notes().push(note);
    }

    pub(crate) fn append_pending_notes(&self, output: &mut ToolOutput) {
        let context_notes = self.context.iter().flat_map(|context| context.take_notes());
        for note in context_notes.chain(self.lock_pending_notes().drain(..)) {
            output.append_note(&note);
        }
    }

    pub(crate) fn handles_call(&self, call: &ToolCall) -> bool {
        self.find_function(call).is_some() || self.context.as_ref().is_some_and(|context| context.handles_call(call))
    }

    /// Returns how much longer than other calls `call` may execute.
    pub(crate) fn get_timeout_extension(&self, call: &ToolCall) -> Duration {
        self.context.as_ref().map_or(Duration::ZERO, |context| context.get_timeout_extension(call))
    }

    /// Returns `None` if `cancel` was cancelled before the tool started.
    pub(crate) async fn call_tool(&self, call: &ToolCall, cancel: CancellationToken) -> Option<ToolResult> {
        if cancel.is_cancelled() {
            return None;
        }
        let output = match (self.find_function(call), &self.context) {
            (Some(function), _) => match serde_json::from_str(call.input.get()) {
                Ok(input) => function(input, cancel).await,
                Err(error) => ToolOutput::error(format!("{}: invalid input: {error}", call.name)),
            },
            (None, Some(context)) => return context.call_tool(call, cancel).await,
            (None, None) => ToolOutput::error(format!("{}: no such tool", call.name)),
        };
        Some(output.into())
    }

    /// Terminates a thread's shell and the processes that it started.
    pub(crate) fn close_thread(&self, thread_id: &str) {
        if let Some(context) = &self.context {
            context.close_thread(thread_id);
        }
    }

    pub(crate) fn set_session_activity(&self, activity: SessionActivity) {
        if let Some(context) = &self.context {
            context.set_session_activity(activity);
        }
    }

    fn find_function(&self, call: &ToolCall) -> Option<&ToolFunction> {
        self.functions.get(&call.name).filter(|_| call.is_custom())
    }

    fn lock_pending_notes(&self) -> MutexGuard<'_, Vec<String>> {
        self.pending_notes.lock().expect("no code panics while it holds the lock")
    }
}
