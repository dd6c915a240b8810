//! Decides when the PVC and the `SandboxSession` of a session without a run are deleted.
//!
//! Such a session has no task. The `retention` and `ended_sessions` controllers each call one public function
//! to start one at the right time.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    action::{Action, Transition},
    observation::{Observation, SessionPolicy},
    snapshot::{PvcState, SessionObject, Snapshot},
};
use crate::{
    cache::EnvironmentObjects,
    clock::add_saturating,
    crd::{Phase, SessionStatus, WorkspaceState},
};

/// How long a `SandboxSession` without a PVC is kept for administrators to inspect.
const EMPTY_SESSION_RETENTION: Duration = Duration::from_hours(1);
const MINUTES_PER_DAY: u64 = 24 * 60;
/// The due time of a step that does not wait.
const IMMEDIATELY: Timestamp = Timestamp::UNIX_EPOCH;

enum Step {
    AdoptPvc,
    /// Move the PVC's name from `status.volumeClaim` to `status.discardedClaim`. The deletion follows that write.
    DiscardPvc,
    DeleteSession,
}

struct ScheduledStep {
    step: Step,
    due_at: Timestamp,
}

/// Returns when the state machine next has an action for a session without a run. The time may be in the past.
///
/// Returns `None` if the session has a run, or if nothing is due until an object or the `policy` changes.
pub fn get_next_action_time(
    objects: &EnvironmentObjects,
    session_name: &str,
    policy: Option<&SessionPolicy>,
) -> Option<Timestamp> {
    let snapshot = Snapshot::capture(objects, session_name, SessionObject::Absent);
    if snapshot.get_status().is_some_and(|status| status.run.is_some()) {
        return None;
    }
    if snapshot.has_discarded_pvc || snapshot.needs_recovery() {
        return Some(IMMEDIATELY);
    }
    Some(schedule_next_step(snapshot.get_status()?, policy, snapshot.pvc)?.due_at)
}

/// Returns when to ask the API whether a sleeping session has ended, or `None` if the answer would change nothing.
///
/// Most finished sessions stay idle indefinitely, so the checks are due after 1, 2, 4, ... minutes of sleep, and then
/// after each whole day. The times depend only on `status.since`, so a new leader continues the same schedule. The
/// result is the first of them after `checked_until`.
pub fn get_next_end_check_time(status: &SessionStatus, checked_until: Timestamp) -> Option<Timestamp> {
    if status.phase != Phase::Sleeping || (status.volume_claim.is_none() && !has_state_for_next_run(status)) {
        return None;
    }
    let elapsed_minutes = u64::try_from(checked_until.duration_since(status.since.0).as_mins()).unwrap_or(0);
    let next_whole_day = (elapsed_minutes + 1).next_multiple_of(MINUTES_PER_DAY);
    let due_minutes = match (elapsed_minutes + 1).next_power_of_two() {
        minutes if minutes < MINUTES_PER_DAY => minutes,
        _ => next_whole_day,
    };
    Some(add_saturating(status.since.0, Duration::from_mins(due_minutes)))
}

pub(super) fn get_due_action(observed: &Observation, status: &SessionStatus) -> Option<Action> {
    let pvc = observed.snapshot.pvc;
    let scheduled = schedule_next_step(status, observed.policy, pvc)?;
    (observed.now.wall >= scheduled.due_at).then(|| match scheduled.step {
        Step::AdoptPvc => Action::AdoptPvc,
        Step::DeleteSession => Action::DeleteSession,
        Step::DiscardPvc => {
            let mut next = status.clone().with_empty_workspace();
            // An absent PVC is discarded too, because a timed-out request may still create it.
            next.discarded_claim = next.volume_claim.take().filter(|_| pvc != PvcState::Foreign);
            Action::update_status(status, next, Transition::UpdateDetails)
        }
    })
}

fn schedule_next_step(status: &SessionStatus, policy: Option<&SessionPolicy>, pvc: PvcState) -> Option<ScheduledStep> {
    if pvc.is_usable() && pvc != PvcState::Adopted {
        return Some(ScheduledStep { step: Step::AdoptPvc, due_at: IMMEDIATELY });
    }
    // The sessions of a deleted `SelfHostedEnvironment` are kept, because it may be applied again.
    let policy = policy?;
    let has_ended = status.phase == Phase::Ended;
    if status.volume_claim.is_none() {
        let is_needed = !has_ended && (has_state_for_next_run(status) || status.retiring.is_some());
        return (!is_needed).then(|| ScheduledStep {
            step: Step::DeleteSession,
            due_at: add_saturating(status.since.0, EMPTY_SESSION_RETENTION),
        });
    }
    let retention = match status.workspace {
        WorkspaceState::Used if has_ended => policy.retention,
        WorkspaceState::Used => policy.idle_retention?,
        WorkspaceState::Unused => Duration::ZERO,
    };
    Some(ScheduledStep { step: Step::DiscardPvc, due_at: add_saturating(status.since.0, retention) })
}

/// Whether the status holds an instruction that the session's next runner must receive.
fn has_state_for_next_run(status: &SessionStatus) -> bool {
    status.open_calls_may_have_started || status.files_expired
}
