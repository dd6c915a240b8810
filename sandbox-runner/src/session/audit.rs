//! The audit log: one line for each tool call.

use std::sync::Arc;
use std::time::Duration;

use agents_api::{ToolCall, ToolOutput};

use super::options::SessionOptions;
use super::result_sender::Delivery;

/// The `tracing` target of audit lines.
pub const AUDIT_TARGET: &str = "audit";

/// How the execution of a tool call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallOutcome {
    /// The tool succeeded.
    Ok,
    /// The tool returned an error.
    Error,
    /// The call exceeded the tool's own timeout or [`SessionOptions::call_timeout`].
    TimedOut,
    /// An interrupt, a stop request or the end of the run cancelled the call.
    Stopped,
    /// The call was not executed, because this runner or an earlier one may already have started it.
    Interrupted,
}

impl CallOutcome {
    fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Error => "error",
            Self::TimedOut => "timed_out",
            Self::Stopped => "stopped",
            Self::Interrupted => "interrupted",
        }
    }
}

/// A finished tool call, as [`SessionRunner::on_call`](crate::SessionRunner::on_call) receives it.
#[derive(Clone, Debug)]
pub struct CallRecord {
    /// The call, as the session's event described it.
    pub call: Arc<ToolCall>,
    /// The result for the agent.
    pub output: ToolOutput,
    /// How the execution ended.
    pub outcome: CallOutcome,
    /// How long the tool executed.
    pub duration: Duration,
    /// Whether the API received the result.
    pub delivery: Delivery,
}

impl CallRecord {
    pub(super) fn write_audit_line(&self, session_id: &str, options: &SessionOptions) {
        let input = self.call.input.get();
        tracing::info!(
            target: AUDIT_TARGET,
            parent: None,
            session_id,
            call_id = self.call.id,
            thread_id = self.call.thread_id,
            tool = self.call.name,
            custom = self.call.is_custom(),
            duration_ms = self.duration.as_micros() as f64 / 1000.0,
            outcome = self.outcome.as_str(),
            delivery = self.delivery.as_str(),
            input_bytes = input.len(),
            output_bytes = self.output.byte_count(),
            input = options.log_tool_inputs.then_some(input),
            "tool call",
        );
    }
}
