//! Holds a work item's lease. Heartbeats have their own task, so they continue during downloads, calls and teardown.

use std::time::Duration;

use agents_api::{Client, Error, HeartbeatOutcome, Lease, NO_HEARTBEAT};
use runner_protocol::Outcome;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::supervision::RunMode;
use super::work_item::WorkItem;
use crate::session::{ExitReason, RunSignals};

/// The minimum interval between heartbeats that are sent early because of [`RunSignals::long_call`].
const MIN_EARLY_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum LeaseState {
    /// No heartbeat has succeeded yet.
    Pending,
    Held,
    /// Another party has requested a stop, which this worker must confirm.
    Stopping,
    Stopped,
    Lost(ExitReason),
}

impl LeaseState {
    /// Whether the heartbeats have ended.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Stopped | Self::Lost(_))
    }
}

/// Sends heartbeats until it is dropped. It cancels the run when a stop is requested or the lease is lost.
pub(super) struct HeartbeatTask {
    lease_state: watch::Receiver<LeaseState>,
    _handle: AbortOnDropHandle<()>,
}

impl HeartbeatTask {
    pub fn spawn(client: Client, item: WorkItem, signals: RunSignals, mode: RunMode) -> Self {
        let (state_sender, lease_state) = watch::channel(LeaseState::Pending);
        let task = async move {
            let lease = match mode {
                RunMode::Standalone => Lease::new(Instant::now()),
                RunMode::Supervised => Lease::for_takeover(Instant::now()),
            };
            let final_state = hold_lease(&client, &item, &signals, lease, &state_sender).await;
            if matches!(final_state, LeaseState::Lost(_)) {
                signals.abandon.cancel();
            }
            state_sender.send_replace(final_state);
            signals.cancel.cancel();
        };
        Self { lease_state, _handle: AbortOnDropHandle::new(tokio::spawn(task.in_current_span())) }
    }

    pub fn lease_state(&self) -> LeaseState {
        self.lease_state.borrow().clone()
    }

    /// Waits until `condition` holds. It never returns if the lease reaches a final state for which it does not.
    pub async fn wait_until(&self, condition: impl FnMut(&LeaseState) -> bool) {
        if self.lease_state.clone().wait_for(condition).await.is_err() {
            std::future::pending().await
        }
    }
}

/// Sends heartbeats and publishes each intermediate state to `state_sender`. Returns the final state.
async fn hold_lease(
    client: &Client,
    item: &WorkItem,
    signals: &RunSignals,
    mut lease: Lease,
    state_sender: &watch::Sender<LeaseState>,
) -> LeaseState {
    let lease_lost = |message: String| LeaseState::Lost(ExitReason::new(Outcome::LeaseLost, message));
    let mut last_error = None;
    loop {
        let sent_at = Instant::now();
        let client = client.with_timeout(lease.request_timeout(sent_at));
        let result = client.send_heartbeat(&item.environment_id, &item.work_id, lease.expected_last_heartbeat()).await;
        if let Err(error) = &result
            && error.is_transient()
        {
            tracing::warn!(%error, "a heartbeat failed");
        }
        // The last request of a lease gets only its remaining time, so a timeout must not hide an earlier cause.
        last_error = match &result {
            Ok(_) => None,
            Err(Error::Timeout) if last_error.is_some() => last_error,
            Err(error) => Some(error.to_string()),
        };
        let outcome = lease.apply_result(result, sent_at, Instant::now());
        let may_send_early = matches!(outcome, HeartbeatOutcome::Held);
        match outcome {
            HeartbeatOutcome::Held => {
                state_sender.send_replace(LeaseState::Held);
            }
            HeartbeatOutcome::Retry => {}
            HeartbeatOutcome::StopRequested => {
                state_sender.send_replace(LeaseState::Stopping);
                signals.cancel.cancel();
            }
            HeartbeatOutcome::Stopped => return LeaseState::Stopped,
            HeartbeatOutcome::Expired => {
                let cause = last_error.map(|error| format!("; the last error was: {error}")).unwrap_or_default();
                return lease_lost(format!("no heartbeat succeeded before the lease expired{cause}"));
            }
            HeartbeatOutcome::Rejected(error) => {
                return LeaseState::Lost(classify_rejection(&error, &state_sender.borrow()));
            }
            HeartbeatOutcome::Conflict(_) => {
                return lease_lost("the work item was queued again, or another worker holds its lease".into());
            }
            HeartbeatOutcome::RecoverableConflict(current) => {
                lease.resume_from(current.last_heartbeat.as_deref().unwrap_or(NO_HEARTBEAT), Instant::now());
                continue;
            }
        }
        let early_heartbeat_due = async {
            signals.long_call.notified().await;
            sleep_until(sent_at + MIN_EARLY_HEARTBEAT_INTERVAL).await;
        };
        tokio::select! {
            () = sleep_until(lease.next_heartbeat_at()) => {}
            () = early_heartbeat_due, if may_send_early => {}
        }
    }
}

/// A rejection is an error only if no heartbeat has succeeded, because then the runner's IDs or credential are wrong.
fn classify_rejection(error: &Error, state: &LeaseState) -> ExitReason {
    let outcome = if error.is_unauthorized() { Outcome::TokenRefused } else { Outcome::LeaseLost };
    let message = format!("the API rejected a heartbeat: {error}");
    ExitReason { outcome, message, is_error: *state == LeaseState::Pending }
}
