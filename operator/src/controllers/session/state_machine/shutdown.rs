//! Ends a run that needs no Pod. `Stopping` verifies that the run is over; `Failing` answers tool calls with an error.
//!
//! Stopping a work item does not requeue it, so a session that is stopped during a turn hangs. The operator therefore
//! stops an item only between turns, and reads the turn state again after every stop.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    action::{Action, ApiCall, Transition, TurnState},
    lease_watch::ItemState,
    machine::{CredentialState, StateMachine, StopRequest},
    observation::Observation,
};
use crate::crd::{Phase, Reason, SessionStatus, StatusReason};

/// How long tool calls are answered with errors before the work item is stopped even though the turn is open.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_mins(10);
/// The time for a user message that raced with the stop to appear in the session, and for its item to be queued.
const STOP_RACE_WINDOW: Duration = Duration::from_secs(2);
/// The time for an ack whose request timed out to reach the API.
const DELAYED_ACK_WINDOW: Duration = Duration::from_secs(60);
const TURN_STATE_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A deleted session has no lease to read. While lease reads fail, the turn state is polled to detect that case.
const DELETED_SESSION_POLL_INTERVAL: Duration = Duration::from_secs(10);

impl StateMachine {
    pub(super) fn shut_down_run(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let has_timed_out = has_shutdown_timed_out(observed, status);
        if !self.is_token_usable(observed)
            && (observed.policy.is_none() || (has_timed_out && !self.is_environment_key_usable(observed)))
        {
            return abandon_run(observed, status);
        }
        let item_state = self.lease.get_item_state();
        if status.retiring.is_some() {
            return match item_state {
                None => self.poll_turn_state(observed, DELETED_SESSION_POLL_INTERVAL),
                Some(_) => None,
            };
        }
        if self.has_session_ended() {
            let is_stopped = self.stop_request == StopRequest::Accepted || item_state == Some(&ItemState::Stopped);
            if is_stopped || has_timed_out {
                return Some(enter_phase(observed, status, Phase::Ended));
            }
            return self.call_api(observed, ApiCall::Stop);
        }
        if status.phase == Phase::Stopping && !status.has_been_in_phase_for(STOP_RACE_WINDOW, observed.now.wall) {
            return None;
        }
        let Some(turn) = self.turn else { return self.call_api(observed, ApiCall::GetTurnState) };
        let Some(item_state) = item_state else { return self.poll_turn_state(observed, DELETED_SESSION_POLL_INTERVAL) };

        // The lease is read after the turn state. Otherwise a new turn, whose work item has been queued since the lease
        // was read, would look like a turn that the stop has stranded.
        let may_be_stranded = status.phase == Phase::Stopping
            && *item_state == ItemState::Stopped
            && matches!(turn.state, TurnState::Generating | TurnState::AwaitingToolResults);
        let earliest_lease_read = turn.requested_at + if may_be_stranded { STOP_RACE_WINDOW } else { Duration::ZERO };
        if !self.lease.was_read_since(earliest_lease_read) {
            return self.read_lease_at(observed, earliest_lease_read);
        }

        let action = match item_state {
            ItemState::HeldByOther(_) => return self.yield_to_external_worker(observed, status),
            ItemState::Queued => return self.yield_to_next_poll(observed, status),
            ItemState::Stopping => self.call_api(observed, ApiCall::Stop),
            ItemState::Held | ItemState::Stopped if status.phase == Phase::Stopping => {
                self.finish_stopping(observed, status, item_state, turn.state)
            }
            ItemState::Held | ItemState::Stopped => self.continue_failing(observed, status, item_state, turn.state),
        };
        if action.is_some() || observed.now.monotonic < turn.requested_at + TURN_STATE_POLL_INTERVAL {
            return action;
        }
        self.call_api(observed, ApiCall::GetTurnState)
    }

    fn read_lease_at(&self, observed: &Observation, due_at: Instant) -> Option<Action> {
        if observed.now.monotonic < due_at {
            return None;
        }
        self.call_api(observed, ApiCall::Heartbeat { expected_value: self.lease.get_expected_value() })
    }

    /// The run has no Pod, so an active lease holder is an external worker, unless the lease belongs to this run.
    fn yield_to_external_worker(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        (self.lease.is_holder_active() && !self.is_lease_for_this_run(observed, status))
            .then(|| enter_phase(observed, status, Phase::Sleeping))
    }

    /// A poll will start a new run from the queued work item, unless a delayed ack of this run dequeues it first.
    fn yield_to_next_poll(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let stays_queued = status.has_been_in_phase_for(DELAYED_ACK_WINDOW, observed.now.wall)
            && self.lease.was_read_since(observed.now.monotonic - STOP_RACE_WINDOW);
        stays_queued.then(|| enter_phase(observed, status, Phase::Sleeping))
    }

    /// Leaves `Stopping`. The runner has exited, and the work item is stopped or held by the operator.
    fn finish_stopping(
        &self,
        observed: &Observation,
        status: &SessionStatus,
        item_state: &ItemState,
        turn_state: TurnState,
    ) -> Option<Action> {
        let failure = match (item_state, turn_state) {
            (ItemState::Stopped, TurnState::Idle { .. } | TurnState::AwaitingOthers) => {
                return Some(finish_run(observed, status, turn_state));
            }
            (ItemState::Stopped, _) => StatusReason::new(
                Reason::WorkStopped,
                "the session's work item was stopped during this turn; the next message starts a new sandbox",
            ),
            (_, TurnState::Idle { .. }) => return self.call_api(observed, ApiCall::Stop),
            // A turn is open and the operator holds the lease, so the run continues in a new Pod.
            _ if self.is_token_usable(observed) && observed.snapshot.get_stored_instructions().is_some() => {
                let next = status.clone().with_slot_request(observed);
                return Some(Action::update_status(status, next, Transition::ContinueRun));
            }
            _ => StatusReason::new(
                Reason::TokenRefused,
                "the run's Secret no longer exists, or the API refused the session's token",
            ),
        };
        let next = status.clone().with_phase(Phase::Failing, observed.now.wall).with_reason(failure);
        Some(Action::update_status(status, next, Transition::ShutDown))
    }

    /// Answers tool calls with the failure's message until the turn ends or the shutdown times out, and then stops the
    /// work item, which is stopped already or held by the operator.
    fn continue_failing(
        &self,
        observed: &Observation,
        status: &SessionStatus,
        item_state: &ItemState,
        turn_state: TurnState,
    ) -> Option<Action> {
        if !turn_state.is_idle() && !has_shutdown_timed_out(observed, status) {
            return match turn_state {
                TurnState::AwaitingToolResults => {
                    self.call_api(observed, ApiCall::FailOpenCalls(format_tool_error(status)))
                }
                _ => None,
            };
        }
        match item_state {
            // A user message may have raced with the operator's own stop, which `Stopping` checks.
            ItemState::Stopped if turn_state.is_idle() && self.stop_request == StopRequest::Accepted => {
                Some(enter_phase(observed, status, Phase::Stopping))
            }
            ItemState::Stopped => Some(finish_run(observed, status, turn_state)),
            _ => self.call_api(observed, ApiCall::Stop),
        }
    }

    fn is_environment_key_usable(&self, observed: &Observation) -> bool {
        self.environment_key == CredentialState::Usable
            && observed.policy.is_some_and(|policy| policy.has_environment_key)
    }
}

fn has_shutdown_timed_out(observed: &Observation, status: &SessionStatus) -> bool {
    status.has_been_in_phase_for(SHUTDOWN_TIMEOUT, observed.now.wall)
}

/// Returns the tool result that the agent receives from a failing run.
fn format_tool_error(status: &SessionStatus) -> String {
    let effect = if status.open_calls_may_have_started { "may have done part of its work" } else { "was not run" };
    let cause = status.message.as_deref().unwrap_or_default();
    format!("No sandbox is available, and this call {effect}: {cause}")
}

fn enter_phase(observed: &Observation, status: &SessionStatus, phase: Phase) -> Action {
    Action::update_status(status, status.clone().with_phase(phase, observed.now.wall), Transition::ShutDown)
}

/// Enters `Sleeping` after the work item has been stopped.
fn finish_run(observed: &Observation, status: &SessionStatus, turn_state: TurnState) -> Action {
    let mut next = status.clone().with_phase(Phase::Sleeping, observed.now.wall);
    // An idle session has no open calls, so every call of the next run is new.
    if turn_state.is_idle() {
        next.open_calls_may_have_started = false;
    }
    Action::update_status(status, next, Transition::ShutDown)
}

/// Enters `Sleeping` without a usable credential, so without reading or stopping the work item.
fn abandon_run(observed: &Observation, status: &SessionStatus) -> Option<Action> {
    if status.retiring.is_some() && !has_shutdown_timed_out(observed, status) {
        return None;
    }
    let mut next = status.clone().with_phase(Phase::Sleeping, observed.now.wall);
    if status.retiring.as_ref().is_some_and(|retiring| !retiring.ended) {
        next = next.with_unclean_exit();
    }
    if status.phase == Phase::Failing || observed.policy.is_some() {
        let message = "both the session's token and the environment key are missing or refused, \
                       so an open turn may hang until it is interrupted";
        next = next.with_reason(StatusReason::new(Reason::NoCredential, message));
    }
    Some(Action::update_status(status, next, Transition::ShutDown))
}
