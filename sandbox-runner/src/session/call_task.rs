//! Executes one tool call, posts its result and writes its audit line. Each call has its own task, so it makes progress
//! while the event stream is disconnected.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use agents_api::{Client, ToolCall, ToolOutput};
use futures::FutureExt;
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tool_protocol::CallStatus;

use super::audit::{CallOutcome, CallRecord};
use super::options::SessionOptions;
use super::result_sender::{Delivery, ResultSender};
use super::signals::RunSignals;
use crate::tool_client::ToolResult;
use crate::toolset::Toolset;

/// How long a cancelled tool has to return. Replacing an unresponsive tool server takes up to 10 s, and the memory
/// upload after a call up to 5 s more.
const CANCEL_GRACE_PERIOD: Duration = Duration::from_secs(16);
/// How long an exiting run keeps trying to post a result. Together with the final memory upload, this fits in the 60 s
/// between SIGTERM and SIGKILL.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a slow post blocks the next call with the same concurrency key. Results that are posted faster stay in
/// order.
const ORDERED_POST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a post continues after its call has closed. The runner's own result can appear on the event stream before
/// the response to the post arrives, and dropping the request then would close its connection.
const RESPONSE_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How often an executing call raises [`RunSignals::long_call`].
const LONG_CALL_INTERVAL: Duration = Duration::from_secs(5);

const INTERRUPTED_MESSAGE: &str = "This call was interrupted: the worker that had it ended before it \
    could answer. It may have done none, part or all of its work, and was not run again. \
    If it needs a lot of memory, that may be the cause. \
    Shell state and background processes may be gone. Check before you repeat it.";

pub(super) type CallObserver = Box<dyn Fn(&CallRecord) + Send + Sync>;

/// The state that the event loop, the dispatcher and all call tasks of one run share.
pub(super) struct RunContext {
    pub client: Client,
    pub session_id: String,
    pub options: SessionOptions,
    pub observer: Option<CallObserver>,
    pub signals: RunSignals,
    /// Cancelled when the run starts to exit, for any reason.
    pub exiting: CancellationToken,
    pub progress_sender: UnboundedSender<CallProgress>,
}

/// A message from a call task to the dispatcher.
pub(super) enum CallProgress {
    /// The tool has returned but the post is slow, so the next call with the same concurrency key may start.
    ConcurrencyKeyReleased {
        call_id: String,
    },
    Finished {
        call: Arc<ToolCall>,
        delivery: Delivery,
    },
}

#[derive(Clone, Copy)]
pub(super) enum CallAction {
    Execute,
    /// The call may have started before, so it gets an error result and is not executed.
    ReportInterrupted,
}

pub(super) struct CallTask {
    pub context: Arc<RunContext>,
    pub toolset: Arc<Toolset>,
    pub call: Arc<ToolCall>,
    /// Cancelled once the session no longer accepts a result for `call`.
    pub call_closed: CancellationToken,
    pub action: CallAction,
}

impl CallTask {
    pub async fn run(self) {
        let started_at = Instant::now();
        let (result, outcome) = match self.action {
            CallAction::Execute => self.execute_call().await,
            CallAction::ReportInterrupted => (ToolOutput::error(INTERRUPTED_MESSAGE).into(), CallOutcome::Interrupted),
        };
        // The reservation is held for as long as the output is in memory.
        let ToolResult { mut output, reservation: _reservation, .. } = result;
        let duration = started_at.elapsed();
        // An MCP server's tool list can arrive during the call, and show that the call is the application's to answer.
        let delivery = if self.call_closed.is_cancelled() || !self.toolset.handles_call(&self.call) {
            Delivery::Closed
        } else {
            self.toolset.append_pending_notes(&mut output);
            self.post_result(&output).await
        };

        self.report_progress(CallProgress::Finished { call: self.call.clone(), delivery: delivery.clone() });
        // The session's next call may be waiting for this one, so it starts before the audit line is written.
        yield_now().await;
        let record = CallRecord { call: self.call.clone(), output, outcome, duration, delivery };
        record.write_audit_line(&self.context.session_id, &self.context.options);
        if let Some(observer) = &self.context.observer {
            observer(&record);
        }
    }

    async fn execute_call(&self) -> (ToolResult, CallOutcome) {
        let cancel_tool = CancellationToken::new();
        let mut execution = pin!(self.call_tool(cancel_tool.clone()));
        let call_timeout =
            self.context.options.call_timeout.saturating_add(self.toolset.get_timeout_extension(&self.call));
        let cancellation_cause = tokio::select! {
            biased;
            () = self.call_closed.cancelled() => CallOutcome::Stopped,
            () = self.context.exiting.cancelled() => CallOutcome::Stopped,
            result = &mut execution => {
                let result = result.expect("only a cancelled call has no result");
                let outcome = match result.status {
                    CallStatus::TimedOut => CallOutcome::TimedOut,
                    _ if result.output.is_error => CallOutcome::Error,
                    _ => CallOutcome::Ok,
                };
                return (result, outcome);
            }
            _ = timeout(call_timeout, self.signal_long_call()) => CallOutcome::TimedOut,
        };

        cancel_tool.cancel();
        let result = timeout(CANCEL_GRACE_PERIOD, execution).await.ok().flatten();
        self.describe_cancelled_call(result, cancellation_cause)
    }

    /// Calls the tool, and converts a panic into an error result.
    async fn call_tool(&self, cancel: CancellationToken) -> Option<ToolResult> {
        let result = AssertUnwindSafe(self.toolset.call_tool(&self.call, cancel)).catch_unwind().await;
        result.unwrap_or_else(|_| Some(ToolOutput::error(format!("tool '{}' crashed", self.call.name)).into()))
    }

    /// Builds the result of a cancelled call. `result` is `None` if the tool had not started or did not return in time.
    fn describe_cancelled_call(&self, result: Option<ToolResult>, cause: CallOutcome) -> (ToolResult, CallOutcome) {
        let name = &self.call.name;
        let note = match cause {
            CallOutcome::TimedOut => format!("tool '{name}' timed out"),
            _ => format!("tool '{name}' was stopped, and may have done part or all of its work"),
        };
        match result {
            None => (ToolOutput::error(note).into(), cause),
            Some(result) if !result.output.is_error => (result, CallOutcome::Ok),
            // The output of an interrupted call already says that it was stopped.
            Some(result) if result.status == CallStatus::Interrupted && cause == CallOutcome::Stopped => {
                (result, cause)
            }
            Some(mut result) => {
                result.output.append_note(&note);
                (result, cause)
            }
        }
    }

    async fn signal_long_call(&self) -> ! {
        loop {
            sleep(LONG_CALL_INTERVAL).await;
            self.context.signals.long_call.notify_one();
        }
    }

    async fn post_result(&self, output: &ToolOutput) -> Delivery {
        let RunContext { client, session_id, signals, exiting, .. } = &*self.context;
        let sender = ResultSender::new(client, session_id, &self.call, &self.call_closed);
        let closed_during_post = async {
            let _ = timeout(ORDERED_POST_TIMEOUT, self.call_closed.cancelled()).await;
            self.report_progress(CallProgress::ConcurrencyKeyReleased { call_id: self.call.id.clone() });
            self.call_closed.cancelled().await;
            sleep(RESPONSE_GRACE_PERIOD).await;
        };
        let drain_timed_out = async {
            exiting.cancelled().await;
            sleep(DRAIN_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            () = signals.abandon.cancelled() => Delivery::Abandoned,
            delivery = sender.deliver_result(output) => delivery,
            () = closed_during_post => Delivery::Closed,
            () = drain_timed_out => Delivery::Abandoned,
        }
    }

    fn report_progress(&self, progress: CallProgress) {
        // Sending fails only if the run's future was dropped, and then nothing needs the message.
        let _ = self.context.progress_sender.send(progress);
    }
}
