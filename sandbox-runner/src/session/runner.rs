//! The entry point for serving one session.

use std::sync::Arc;

use agents_api::{Backoff, Client, Session, SessionStatus};
use runner_protocol::Outcome;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::audit::CallRecord;
use super::call_task::{CallObserver, RunContext};
use super::dispatcher::{Dispatcher, PreparedRun, RunSummary};
use super::event_loop::EventLoop;
use super::exit_reason::ExitReason;
use super::journal::Journal;
use super::options::SessionOptions;
use super::request_timeout::RequestTimeout;
use super::signals::RunSignals;
use crate::toolset::Toolset;

/// Executes one session's tool calls with a [`Toolset`], without a work item or a lease.
///
/// It records started calls only in memory, so after a crash another runner would execute an open call again.
/// [`EnvironmentWorker`](crate::EnvironmentWorker) records them on disk.
pub struct SessionRunner {
    client: Client,
    session_id: String,
    options: SessionOptions,
    observer: Option<CallObserver>,
}

impl SessionRunner {
    /// Creates a runner. `client` may hold any credential that can read the session and send events to it.
    pub fn new(client: Client, session_id: impl Into<String>, options: SessionOptions) -> Self {
        Self { client, session_id: session_id.into(), options, observer: None }
    }

    /// Sets a function that is called after each tool call that this runner answered or tried to answer.
    pub fn on_call(mut self, observer: impl Fn(&CallRecord) + Send + Sync + 'static) -> Self {
        self.observer = Some(Box::new(observer));
        self
    }

    /// Serves the session until it is idle or has ended. When `cancel` is cancelled, running calls are cancelled and
    /// answered before this returns.
    pub async fn run(self, toolset: Toolset, cancel: CancellationToken) -> ExitReason {
        let signals = RunSignals { cancel, ..RunSignals::default() };
        let prepare = |_| async { Ok(PreparedRun { toolset, journal: Journal::default() }) };
        self.serve_session(signals, prepare, std::future::pending()).await.exit_reason
    }

    /// Connects to the session's events concurrently with `prepare`, so that neither delays the other. If
    /// `external_failure` completes, the run exits with its value.
    pub(crate) async fn serve_session<F>(
        self,
        signals: RunSignals,
        prepare: impl FnOnce(Session) -> F,
        external_failure: impl Future<Output = ExitReason>,
    ) -> RunSummary
    where
        F: Future<Output = Result<PreparedRun, ExitReason>>,
    {
        let Self { client, session_id, options, observer } = self;
        let (progress_sender, progress_receiver) = mpsc::unbounded_channel();
        let exiting = CancellationToken::new();
        let context = Arc::new(RunContext { client, session_id, options, observer, signals, exiting, progress_sender });
        let mut dispatcher = Dispatcher::new(context.clone(), progress_receiver);

        let (preparation_sender, preparation_receiver) = oneshot::channel();
        let preparation = async {
            let session = fetch_live_session(&context.client, &context.session_id).await?;
            let tool_concurrency = session.tool_concurrency();
            // Sending cannot fail: the event loop holds the receiver for as long as this future is polled.
            let _ = preparation_sender.send((prepare(session).await?, tool_concurrency));
            Ok(())
        };
        let exit_reason = tokio::select! {
            biased;
            () = context.signals.cancel.cancelled() => ExitReason::new(Outcome::Cancelled, "the run was cancelled"),
            Err(exit_reason) = preparation => exit_reason,
            exit_reason = external_failure => exit_reason,
            exit_reason = EventLoop::new(&context, &mut dispatcher, preparation_receiver).run() => exit_reason,
        };
        dispatcher.shut_down(exit_reason).await
    }
}

/// Reads the session, and fails if it has ended. Transient failures are retried until the future is dropped, because
/// exiting would leave the session's turn without a worker.
async fn fetch_live_session(client: &Client, session_id: &str) -> Result<Session, ExitReason> {
    let client = client.with_timeout(RequestTimeout::INITIAL.get());
    let mut backoff = Backoff::default();
    loop {
        let error = match client.session(session_id).await {
            Ok(session) if session.status == SessionStatus::Terminated => return Err(ExitReason::session_ended()),
            Ok(session) => return Ok(session),
            Err(error) => error,
        };
        if let Some(exit_reason) = ExitReason::from_read_error(&error, session_id) {
            return Err(exit_reason);
        }
        tracing::warn!(%error, "cannot read the session; retrying");
        tokio::time::sleep(backoff.next_delay_after(&error)).await;
    }
}
