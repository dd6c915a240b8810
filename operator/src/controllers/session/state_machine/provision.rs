//! Creates the PVC, the Secret and the Pod of a run that has no Pod.
//!
//! The phase becomes `Starting` before the Pod is created. A later leader can therefore distinguish a Pod that was
//! never created (`Pending`) from one that may have run and disappeared (`Starting`).

use std::time::Duration;

use super::{
    action::{Action, Transition},
    lease_watch::ItemState,
    machine::{Admission, StateMachine},
    observation::Observation,
    snapshot::PvcState,
};
use crate::crd::{Phase, Reason, SessionStatus, StatusReason};

/// A poll that was in flight when the session requested a slot has returned by then, and its work item is counted.
const SLOT_GRANT_DELAY: Duration = Duration::from_secs(3);

impl StateMachine {
    /// Moves a `Pending` run to `Starting` once it has its PVC, its Secret and a slot, and a dry run has passed.
    pub(super) fn prepare_pod(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let is_waiting_for_storage = status.has_reason(&Reason::WaitingForStorage);
        // Keep `WaitingForStorage`: it holds no slot, and any other reason would count against `spec.maxSessions`.
        // Keep `WaitingForSlot` while a new leader validates the environment: no other reason makes the run wait for one.
        let must_keep_reason =
            is_waiting_for_storage || (status.has_reason(&Reason::WaitingForSlot) && observed.policy.is_some());
        if !must_keep_reason
            && let Some(blocker) = self.find_blocker(observed)
            && !status.has_reason(&blocker.reason)
        {
            return Some(Action::update_status(status, status.clone().with_reason(blocker), Transition::UpdateDetails));
        }
        let is_backing_off =
            matches!(self.admission, Admission::Rejected { retry_at, .. } if observed.now.monotonic < retry_at);
        if is_backing_off
            || status.retiring.is_some()
            || self.lease.get_item_state() != Some(&ItemState::Held)
            || observed.policy?.template_hash.is_none()
        {
            return None;
        }
        if let Some(action) = self.ensure_pvc_and_secret(observed, status) {
            return Some(action);
        }
        if is_waiting_for_storage {
            let next = status.clone().with_slot_request(observed);
            return Some(Action::update_status(status, next, Transition::UpdateDetails));
        }
        if status.has_reason(&Reason::WaitingForSlot)
            && !(observed.has_slot && status.has_been_in_phase_for(SLOT_GRANT_DELAY, observed.now.wall))
        {
            return None;
        }
        if self.admission != Admission::DryRunPassed {
            return Some(Action::DryRunPod);
        }
        let next = status.clone().with_phase(Phase::Starting, observed.now.wall);
        Some(Action::update_status(status, next, Transition::PermitPodCreation))
    }

    /// Creates the Pod of a `Starting` run that certainly has not had one, or returns the run to `Pending`.
    pub(super) fn create_pod(&self, observed: &Observation, status: &SessionStatus) -> Action {
        if let Some(blocker) = self.find_blocker(observed) {
            let next = status.clone().with_phase(Phase::Pending, observed.now.wall).with_reason(blocker);
            return Action::update_status(status, next, Transition::ContinueRun);
        }
        self.ensure_pvc_and_secret(observed, status).unwrap_or(Action::CreatePod)
    }

    /// Returns the reason why no Pod can be created.
    fn find_blocker(&self, observed: &Observation) -> Option<StatusReason> {
        let message = match (observed.policy, &self.admission) {
            (None, _) => "the SelfHostedEnvironment was deleted",
            (Some(policy), _) if policy.template_hash.is_none() => {
                "the SelfHostedEnvironment has no valid Pod template; see its status.conditions"
            }
            (Some(_), Admission::Rejected { reason, .. }) => return Some(reason.clone()),
            (Some(_), Admission::Unknown | Admission::DryRunPassed) => return None,
        };
        Some(StatusReason::new(Reason::EnvironmentNotReady, message))
    }

    /// Returns the next action toward the PVC and the Secret that a new Pod mounts, or `None` if both are ready.
    fn ensure_pvc_and_secret(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        if let Some(pvc_name) = &status.volume_claim
            && !observed.snapshot.pvc.is_usable()
        {
            // The status records the loss of the files before an empty PVC replaces them.
            let mut next = status.clone().with_empty_workspace();
            if observed.snapshot.pvc != PvcState::Absent {
                next.volume_claim = Some(derive_replacement_name(pvc_name));
            }
            return Some(if next == *status {
                Action::CreatePvc
            } else {
                self.require_uncached_read(Action::update_status(status, next, Transition::UpdateDetails))
            });
        }
        let instructions = status.to_instructions();
        (observed.snapshot.get_stored_instructions() != Some(instructions)).then_some(Action::WriteSecret(instructions))
    }
}

/// Returns a new name for an object whose current name is occupied by an object that cannot be used or removed.
pub(super) fn derive_replacement_name(name: &str) -> String {
    format!("{name}n")
}
