//! Keeps the dispatcher's session state current: reads the event stream, reconnects, and reads the status of an
//! inactive session.
//!
//! The stream is opened before the history is read, so no event is missed between the two. No call starts while the
//! stream is disconnected.

use std::time::Duration;

use agents_api::{Backoff, Error, EventStream, Session, SessionState, SessionStatus, ToolConcurrency};
use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use runner_protocol::Outcome;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::call_task::{CallProgress, RunContext};
use super::dispatcher::{Dispatcher, PreparedRun};
use super::exit_reason::ExitReason;
use super::idle_timer::Phase;
use super::request_timeout::RequestTimeout;
use super::stream_timeout::StreamTimeout;

/// A connection that lasted this long resets the reconnect backoff, even if it carried only pings.
const HEALTHY_CONNECTION_DURATION: Duration = Duration::from_secs(10);
/// The lower bound of the timeout for opening the event stream, for a very short `stream_timeout`.
const MIN_STREAM_OPEN_TIMEOUT: Duration = Duration::from_secs(1);
/// The minimum interval between two reads of an inactive session's status.
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Reconnects are attempted for `max_wait`, but for at least this long, provided that the lease is held.
const MIN_RECONNECT_TIMEOUT: Duration = Duration::from_mins(15);

pub(super) type PreparationReceiver = oneshot::Receiver<(PreparedRun, ToolConcurrency)>;

/// Why the event loop closes a connection.
enum DisconnectReason {
    RequestFailed(Error),
    Exit(ExitReason),
}

impl From<Error> for DisconnectReason {
    fn from(error: Error) -> Self {
        Self::RequestFailed(error)
    }
}

pub(super) struct EventLoop<'a> {
    context: &'a RunContext,
    dispatcher: &'a mut Dispatcher,
    preparation: Fuse<PreparationReceiver>,
    reconnect_backoff: Backoff,
    /// Reset by each successful read of the history.
    request_timeout: RequestTimeout,
    stream_timeout: StreamTimeout,
    /// When the last read of the session's status started.
    last_checked_at: Option<Instant>,
    /// When the session state was last known to be current.
    last_connected_at: Instant,
}

impl<'a> EventLoop<'a> {
    pub fn new(context: &'a RunContext, dispatcher: &'a mut Dispatcher, preparation: PreparationReceiver) -> Self {
        Self {
            context,
            dispatcher,
            preparation: preparation.fuse(),
            reconnect_backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(5)),
            request_timeout: RequestTimeout::INITIAL,
            stream_timeout: StreamTimeout::new(context.options.stream_timeout),
            last_checked_at: None,
            last_connected_at: Instant::now(),
        }
    }

    /// Serves the session until the run should exit. The future may be dropped at any point, and the dispatcher can
    /// still be shut down afterwards.
    pub async fn run(mut self) -> ExitReason {
        let RunContext { session_id, options, .. } = self.context;
        let reconnect_timeout = options.max_wait.map(|max_wait| max_wait.max(MIN_RECONNECT_TIMEOUT));
        loop {
            let opened_at = Instant::now();
            let error = match self.serve_connection().await {
                Err(DisconnectReason::Exit(exit_reason)) => return exit_reason,
                Err(DisconnectReason::RequestFailed(error)) => error,
            };
            if let Some(exit_reason) = ExitReason::from_read_error(&error, session_id) {
                return exit_reason;
            }
            if let Some(timeout) = reconnect_timeout
                && self.last_connected_at.elapsed() > timeout
            {
                let message = format!("cannot reconnect to the events of session {session_id} within {timeout:?}");
                return ExitReason::failed(format!("{message}: {error}"));
            }
            tracing::warn!(%error, "the event stream is disconnected; reconnecting");
            if opened_at.elapsed() > HEALTHY_CONNECTION_DURATION {
                self.reconnect_backoff.reset();
            }
            self.request_timeout.record_error(&error);
            sleep(self.reconnect_backoff.next_delay_after(&error)).await;
        }
    }

    async fn serve_connection(&mut self) -> Result<!, DisconnectReason> {
        let mut stream = self.open_stream().await?;
        // On the first connection, the run's preparation reads the status.
        if self.dispatcher.session_state.is_some() {
            let session = self.fetch_session().await?;
            self.apply_session_status(&session)?;
        }
        self.read_history().await?;
        // The history has shown whether the previous stream's timeout was too short.
        stream.set_read_timeout(self.stream_timeout.get());

        let release = &self.context.signals.release;
        let mut status_check = Fuse::terminated();
        loop {
            self.last_connected_at = Instant::now();
            self.dispatcher.reconcile_calls();
            let next_check_at = self.get_next_check_time();
            tokio::select! {
                biased;
                read_result = stream.read_chunk() => {
                    if let Err(Error::Timeout) = read_result {
                        self.stream_timeout.record_timeout();
                    }
                    read_result?;
                    self.apply_buffered_events(&mut stream).await?;
                }
                Some(progress) = self.dispatcher.progress_receiver.recv() => self.apply_progress(progress).await?,
                Ok((prepared_run, concurrency)) = &mut self.preparation, if !self.preparation.is_terminated() => {
                    self.dispatcher.enable_calls(prepared_run, concurrency);
                }
                // A release shortens the idle deadline, which the next iteration recomputes.
                () = release.cancelled(), if !release.is_cancelled() => {}
                // The read is concurrent with the stream, so that a slow response delays no call.
                () = sleep_until(next_check_at), if status_check.is_terminated() => {
                    status_check = self.fetch_session().fuse();
                }
                session = &mut status_check, if !status_check.is_terminated() => {
                    self.apply_session_status(&session?)?;
                    self.exit_if_still_inactive().await?;
                }
            }
        }
    }

    async fn open_stream(&mut self) -> Result<EventStream, Error> {
        let RunContext { client, session_id, options, .. } = self.context;
        // `stream_timeout` also bounds the wait for the response headers: a stream that never opens is a silent one.
        let open_timeout = options.stream_timeout.clamp(MIN_STREAM_OPEN_TIMEOUT, RequestTimeout::INITIAL.get());
        client.with_timeout(open_timeout).stream_events(session_id, self.stream_timeout.get()).await
    }

    async fn apply_buffered_events(&mut self, stream: &mut EventStream) -> Result<(), DisconnectReason> {
        let state = self.dispatcher.session_state.get_or_insert_default();
        while let Some(event) = stream.next_buffered_event()? {
            if state.apply_event(event) {
                self.dispatcher.idle_timer.record_activity();
                self.reconnect_backoff.reset();
            }
            // Checked after each event, because the end of the stream may follow in the same chunk.
            exit_if_session_ended(state)?;
        }
        // The second check scans every open call, and its result can change only together with the schedule.
        if !state.is_schedule_current() && state.needs_earlier_history() {
            self.read_history().await?;
        }
        Ok(())
    }

    async fn apply_progress(&mut self, progress: CallProgress) -> Result<(), DisconnectReason> {
        let Err(exit_reason) = self.dispatcher.apply_progress(progress) else {
            return Ok(());
        };
        // An archived session also rejects results, and that is a normal exit.
        if let Ok(session) = self.fetch_session().await {
            self.apply_session_status(&session)?;
        }
        Err(DisconnectReason::Exit(exit_reason))
    }

    async fn read_history(&mut self) -> Result<(), DisconnectReason> {
        let client = self.context.client.with_timeout(self.request_timeout.get());
        let session_id = &self.context.session_id;
        match &mut self.dispatcher.session_state {
            Some(state) => {
                let has_new_events = client.update_session_state(session_id, state).await?;
                self.stream_timeout.record_history_read(has_new_events);
                if has_new_events {
                    self.dispatcher.idle_timer.record_activity();
                }
            }
            None => self.dispatcher.set_initial_state(client.get_session_state(session_id).await?),
        }
        self.request_timeout = RequestTimeout::INITIAL;
        self.dispatcher.session_state.as_ref().map_or(Ok(()), exit_if_session_ended)
    }

    fn get_next_check_time(&self) -> Instant {
        let periodic_check_at = self.dispatcher.idle_timer.get_next_check_time(self.last_checked_at);
        let idle_deadline = self.dispatcher.get_idle_deadline();
        let due_at = idle_deadline.map_or(periodic_check_at, |deadline| deadline.min(periodic_check_at));
        self.last_checked_at.map_or(due_at, |checked_at| due_at.max(checked_at + MIN_CHECK_INTERVAL))
    }

    fn fetch_session(&mut self) -> BoxFuture<'static, Result<Session, Error>> {
        self.last_checked_at = Some(Instant::now());
        let client = self.context.client.with_timeout(self.request_timeout.get());
        let session_id = self.context.session_id.clone();
        async move { client.session(&session_id).await }.boxed()
    }

    fn apply_session_status(&mut self, session: &Session) -> Result<(), DisconnectReason> {
        match session.status {
            SessionStatus::Terminated => return Err(DisconnectReason::Exit(ExitReason::session_ended())),
            SessionStatus::Idle => {}
            // A subagent can still be running after the primary thread's idle event.
            _ if self.dispatcher.get_phase() == Phase::Idle => self.dispatcher.idle_timer.assume_activity(),
            _ => {}
        }
        Ok(())
    }

    /// Exits only if both the status and the history were read after the idle deadline and show no activity. The
    /// history is read second, because a thread that was running during the status read may have made a call since.
    async fn exit_if_still_inactive(&mut self) -> Result<(), DisconnectReason> {
        if self.was_checked_after_deadline() {
            self.read_history().await?;
        }
        if !self.was_checked_after_deadline() {
            return Ok(());
        }
        let message = if self.dispatcher.get_phase() == Phase::Waiting {
            let message = "timed out waiting for a tool confirmation or another party's tool result; \
                send user.interrupt to queue the session again";
            tracing::warn!("{message}");
            message
        } else {
            "the session is idle"
        };
        Err(DisconnectReason::Exit(ExitReason::new(Outcome::Idle, message)))
    }

    fn was_checked_after_deadline(&self) -> bool {
        let deadline = self.dispatcher.get_idle_deadline();
        deadline.zip(self.last_checked_at).is_some_and(|(deadline, checked_at)| deadline <= checked_at)
    }
}

fn exit_if_session_ended(state: &SessionState) -> Result<(), DisconnectReason> {
    if state.has_ended() { Err(DisconnectReason::Exit(ExitReason::session_ended())) } else { Ok(()) }
}
