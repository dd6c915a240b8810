//! Handles one work item, from its first heartbeat to its stop.

use std::sync::Arc;
use std::time::Duration;

use agents_api::{Client, Error, Session, SessionState, SessionStatus, parse_sessions_token};
use runner_protocol::{Outcome, Problem};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::finished::Finished;
use super::heartbeat::{HeartbeatTask, LeaseState};
use super::lifecycle::{CredentialKind, ToolLifecycle};
use super::options::WorkerOptions;
use super::supervision::{RunMode, Supervision};
use super::work_item::WorkItem;
use crate::poller::stop_work_item;
use crate::session::{
    CleanExitMarker, ExitReason, Journal, OpenCalls, PreparedRun, RunSignals, RunSummary, SessionRunner,
};
use crate::tool_client::ToolClient;
use crate::toolset::{Directories, SessionActivity, ToolContext, Toolset};

/// How long an exiting run waits for its first heartbeat, which shows whether this worker may stop the work item.
const FIRST_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout of the reads that check whether a session resumed during teardown. A timeout counts as not resumed.
const RESUME_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type ToolsetFactory = dyn Fn(Arc<ToolContext>) -> Toolset + Send + Sync;
/// Held while a session is served, so that one process never serves it twice at the same time.
pub(super) type SessionLock = tokio::sync::Mutex<()>;

/// What all runs of one worker have in common.
#[derive(Clone)]
pub(super) struct WorkerConfig {
    /// The client with the worker's own credential.
    pub client: Client,
    pub options: WorkerOptions,
    pub toolset_factory: Arc<ToolsetFactory>,
}

pub(super) struct ItemRun<'a> {
    worker: &'a WorkerConfig,
    item: WorkItem,
    /// The client for this work item's requests.
    item_client: Client,
    credential_kind: CredentialKind,
    signals: RunSignals,
    heartbeat: HeartbeatTask,
}

impl<'a> ItemRun<'a> {
    /// Selects the work item's credential and starts its heartbeats.
    pub fn start(
        worker: &'a WorkerConfig,
        item: WorkItem,
        mode: RunMode,
        cancel: &CancellationToken,
    ) -> Result<Self, ExitReason> {
        let token = item.secret.as_ref().and_then(parse_sessions_token);
        let (item_client, credential_kind) = match token.and_then(|token| worker.client.with_credential(&token).ok()) {
            Some(client) => (client, CredentialKind::SessionsToken),
            None if mode == RunMode::Supervised => {
                return Err(ExitReason::failed(
                    "the work secret contains no sessions token, and a supervised runner uses no other credential",
                ));
            }
            None => {
                tracing::warn!("the work item has no sessions token; using the environment key");
                (worker.client.clone(), CredentialKind::EnvironmentKey)
            }
        };
        let signals = RunSignals { cancel: cancel.child_token(), ..RunSignals::default() };
        let heartbeat = HeartbeatTask::spawn(item_client.clone(), item.clone(), signals.clone(), mode);
        Ok(Self { worker, item, item_client, credential_kind, signals, heartbeat })
    }

    /// Handles a work item that has no session, such as a health check.
    pub async fn stop_without_serving(self) -> Finished {
        let stopped = self.stop_item().await;
        let ending = self.apply_lease_state(ExitReason::new(Outcome::Idle, "the work item is not a session"));
        Finished { stopped, clean: true, ..Finished::unserved(ending) }
    }

    /// Serves the session, and then stops the work item unless the supervisor should take its lease back.
    pub async fn serve_and_stop(self, session_id: &str, lock: &SessionLock, mut supervision: Supervision) -> Finished {
        let _session_guard = self.signals.cancel.run_until_cancelled(lock.lock()).await;

        let can_restart_tools = supervision.external_tool_client.is_none();
        let mut executed_call_count = 0;
        let mut problems = Vec::new();
        let (mut summary, has_resumed) = loop {
            let mut summary = self.serve_session(session_id, &mut supervision, &mut problems).await;
            executed_call_count += summary.executed_call_count;
            // Teardown takes time. If a message or a confirmation arrived meanwhile, a stop would leave the session in
            // mid-turn without a worker.
            let timed_out_idle = summary.exit_reason.outcome == Outcome::Idle;
            let has_resumed = (timed_out_idle || summary.activity == SessionActivity::Idle)
                && has_session_resumed(&self.item_client, session_id, summary.session_state.as_mut()).await;
            if !(has_resumed && timed_out_idle && can_restart_tools) {
                break (summary, has_resumed);
            }
            supervision.open_calls = OpenCalls::NotStarted;
        };

        let ending = self.apply_lease_state(summary.exit_reason);
        let needs_another_runner = match ending.outcome {
            Outcome::SessionOver | Outcome::StopRequested => false,
            Outcome::Idle => has_resumed,
            Outcome::NetworkOpen | Outcome::NetworkUnverified => true,
            _ => has_resumed || summary.activity == SessionActivity::Active,
        };
        let stopped = match supervision.mode {
            RunMode::Supervised if needs_another_runner => false,
            _ => self.stop_item().await,
        };
        // The stop may have revoked the sessions token, so this check uses the worker's own credential.
        if stopped
            && supervision.mode == RunMode::Standalone
            && summary.activity == SessionActivity::Idle
            && has_session_resumed(&self.worker.client, session_id, summary.session_state.as_mut()).await
        {
            tracing::error!(
                "a message reached the session while its work item was being stopped; \
                 if the session is not queued again, send user.interrupt"
            );
        }
        let clean = summary.open_calls == Some(OpenCalls::NotStarted);
        Finished { ending, stopped, clean, ran_tools: executed_call_count > 0, problems }
    }

    /// Serves the session with one tool server, then shuts that server down and uploads memory. If the tools were
    /// prepared even in part, `problems` is replaced with theirs.
    async fn serve_session(
        &self,
        session_id: &str,
        supervision: &mut Supervision,
        problems: &mut Vec<Problem>,
    ) -> RunSummary {
        let options = &self.worker.options;
        let tool_client = (supervision.external_tool_client.take().or(supervision.early_tool_client.take()))
            .unwrap_or_else(|| ToolClient::spawn(&options.tools.tool_server));
        let directories = Directories::create(&options.tools);
        let inherited_open_calls = match &directories {
            Ok(directories) if Journal::exists(&directories.state_dir, session_id) => OpenCalls::MayHaveStarted,
            _ => supervision.open_calls,
        };
        let mode = supervision.mode;
        let release = supervision.release.child_token();
        let signals = RunSignals { release: release.clone(), ..self.signals.clone() };

        let mut lifecycle = None;
        let mut clean_exit_marker = None;
        let prepare = |session: Session| async {
            let directories = directories.map_err(|error| ExitReason::failed(error.to_string()))?;
            self.heartbeat.wait_until(|state| *state == LeaseState::Held).await;
            let has_exited_cleanly = CleanExitMarker::consume(&directories.state_dir, session_id).map_err(|error| {
                ExitReason::failed(format!("cannot remove the previous runner's clean exit marker: {error}"))
            })?;
            if mode == RunMode::Supervised {
                clean_exit_marker = CleanExitMarker::create(&directories.state_dir, session_id).ok();
            }
            let open_calls = if has_exited_cleanly { OpenCalls::NotStarted } else { supervision.open_calls };
            let journal = Journal::open(&directories.state_dir, session_id, open_calls);
            let client = self.item_client.clone();
            let context = ToolContext::new(client, session, options.tools.clone(), directories, tool_client.clone());
            let lifecycle = lifecycle.insert(ToolLifecycle::new(context.clone()));
            lifecycle.prepare_tools(supervision, self.credential_kind).await?;
            if context.setup_error().is_some() {
                // Exit after this turn, so that the next turn gets a new run whose setup may succeed.
                release.cancel();
            }
            let toolset = (self.worker.toolset_factory)(context);
            if let Some(notice) = supervision.notice.take() {
                toolset.add_note(notice);
            }
            Ok(PreparedRun { toolset, journal })
        };
        let tool_server_failure = async {
            match mode {
                RunMode::Supervised => ExitReason::failed(tool_client.wait_for_failure().await.to_string()),
                // Nothing would replace a standalone runner, so it stays and answers each call with an error.
                RunMode::Standalone => std::future::pending().await,
            }
        };
        let runner = SessionRunner::new(self.item_client.clone(), session_id, options.session.clone());
        let mut summary = runner.serve_session(signals, prepare, tool_server_failure).await;
        if let Some(marker) = clean_exit_marker {
            // After the lease is lost, the next runner may already have started calls.
            let is_clean = summary.open_calls == Some(OpenCalls::NotStarted) && !self.signals.abandon.is_cancelled();
            if is_clean && summary.exit_reason.outcome == Outcome::Cancelled {
                marker.record_clean_exit();
            } else {
                marker.remove_file();
            }
        }
        summary.open_calls.get_or_insert(inherited_open_calls);

        match lifecycle {
            Some(lifecycle) => {
                *problems = lifecycle.close_tools(supervision.hook_client.as_ref(), &mut summary.exit_reason).await;
            }
            None => tool_client.shutdown().await,
        }
        summary
    }

    /// The heartbeat task ends a run by cancelling it, so the lease state can be the real cause of `exit_reason`.
    fn apply_lease_state(&self, exit_reason: ExitReason) -> ExitReason {
        match self.heartbeat.lease_state() {
            LeaseState::Lost(cause) if exit_reason.outcome != Outcome::SessionOver && !exit_reason.is_error => cause,
            LeaseState::Stopping | LeaseState::Stopped if exit_reason.outcome == Outcome::Cancelled => {
                ExitReason::new(Outcome::StopRequested, "a stop of the work item was requested")
            }
            _ => exit_reason,
        }
    }

    /// Stops the work item if this worker holds its lease, and returns whether it is stopped.
    ///
    /// Heartbeats continue meanwhile: if the lease expired first, a delayed stop could end the session's next run.
    async fn stop_item(&self) -> bool {
        let send_stop = async {
            let first_heartbeat = self.heartbeat.wait_until(|state| *state != LeaseState::Pending);
            timeout(FIRST_HEARTBEAT_TIMEOUT, first_heartbeat).await.map_err(|_| Error::Timeout)?;
            let WorkItem { environment_id, work_id, .. } = &self.item;
            stop_work_item(&self.item_client, &self.worker.client, environment_id, work_id).await
        };
        tokio::select! {
            biased;
            () = self.heartbeat.wait_until(LeaseState::is_final) => self.heartbeat.lease_state() == LeaseState::Stopped,
            result = send_stop => {
                result.inspect_err(|error| tracing::error!(%error, "cannot stop the work item")).is_ok()
            }
        }
    }
}

/// Whether a session that was inactive when `state` was last updated is running or has new events.
async fn has_session_resumed(client: &Client, session_id: &str, state: Option<&mut SessionState>) -> bool {
    let Some(state) = state else { return false };
    let client = client.with_timeout(RESUME_CHECK_TIMEOUT);
    let (session, has_new_events) =
        tokio::join!(client.session(session_id), client.update_session_state(session_id, state));
    let is_running =
        session.is_ok_and(|session| matches!(session.status, SessionStatus::Running | SessionStatus::Rescheduling));
    is_running || (matches!(has_new_events, Ok(true)) && !state.has_ended())
}
