//! Recovers from a restore, a deletion or an edit: rebuilds the status, and links the session to its PVC.
//!
//! Whenever the status may have missed a tool call, the workspace counts as `Used`, because an unused one is deleted.

use std::time::Duration;

use agents_api::WorkState;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    action::{Action, Transition},
    machine::StateMachine,
    observation::Observation,
    snapshot::{PvcState, lacks_run},
};
use crate::{
    cache::PvcView,
    clock::add_saturating,
    crd::{Phase, Reason, Retiring, Run, SessionStatus, StatusReason, WorkspaceState},
};

/// A time that is further in the future was not written by any replica, and would postpone the run's deadlines.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(5);

impl StateMachine {
    /// Returns the write that must precede every other decision, if the status is missing or cannot be trusted.
    pub(super) fn recover_status(&self, observed: &Observation) -> Option<Action> {
        let (snapshot, now) = (observed.snapshot, observed.now.wall);
        if snapshot.session.is_deleted() {
            return None;
        }
        let Some(status) = snapshot.get_status() else {
            // A polled work item supplies the session's ID, which a PVC of the first release lacks.
            if !snapshot.needs_recovery() && (snapshot.unlinked_pvc.is_none() || !self.has_offer()) {
                return None;
            }
            let previous = SessionStatus::new_sleeping(now);
            let rebuild = Action::update_status(&previous, self.rebuild_status(observed), Transition::Recover);
            return Some(self.require_uncached_read(rebuild));
        };
        if let Some(next) = correct_status(status, now) {
            return Some(Action::update_status(status, next, Transition::Recover));
        }
        // The PVC cannot change while a Pod may have mounted it.
        let pvc = snapshot.unlinked_pvc.as_ref().filter(|_| !matches!(status.phase, Phase::Starting | Phase::Running));
        if let Some(pvc) = pvc.filter(|_| status.volume_claim.is_some() || status.phase != Phase::Pending) {
            let link = Action::update_status(status, status.clone().with_pvc(pvc, now), Transition::UpdateDetails);
            return Some(self.require_uncached_read(link));
        }
        if snapshot.pvc == PvcState::Restored && status.workspace == WorkspaceState::Unused {
            let next = SessionStatus { workspace: WorkspaceState::Used, ..status.clone() };
            return Some(Action::update_status(status, next, Transition::UpdateDetails));
        }
        None
    }

    /// Records a run for a stranded work item. Only a poll returns a work secret, so the run fails visibly.
    pub(super) fn recover_stranded_item(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let (item, now) = (self.stranded_item.as_ref()?, observed.now.wall);
        let message =
            "the session's work item was acked, and no worker serves it; the next message starts a new sandbox";
        let mut next = match item.state {
            // As after any stop, the run fails only if the session has an open turn.
            WorkState::Stopped => status.clone().with_phase(Phase::Stopping, now),
            _ => (status.clone().with_phase(Phase::Failing, now))
                .with_reason(StatusReason::new(Reason::WorkItemStranded, message)),
        };
        next.runs = next.runs.saturating_add(1);
        next.run = Some(Run::new(item.work_id.clone(), item.base_url.clone(), status.profile.clone(), now));
        Some(Action::update_status(status, next, Transition::Recover))
    }

    fn rebuild_status(&self, observed: &Observation) -> SessionStatus {
        let (snapshot, now) = (observed.snapshot, observed.now.wall);
        let mut status = SessionStatus {
            // A restored stop annotation must not match a later run.
            runs: snapshot.get_stopped_run().unwrap_or(0),
            workspace: WorkspaceState::Used,
            files_expired: observed.policy.is_none_or(|policy| policy.has_persistent_workspace),
            ..SessionStatus::new_sleeping(now)
        };
        if let Some(pvc) = &snapshot.unlinked_pvc {
            status = status.with_pvc(pvc, now);
        }
        let pods = &snapshot.orphans.pods;
        // A run whose Secret still exists continues. If it has no Pod, that counts as a lost one.
        if let Some(secret) = &snapshot.orphans.secret
            && let Some(assignment) = &secret.assignment
            && self.released_secret.as_ref() != Some(&secret.name)
        {
            let pod = pods.iter().filter(|pod| pod.secret_name == secret.name).max_by_key(|pod| pod.created_at);
            let base_url = secret.base_url.clone().unwrap_or_default();
            status.phase = Phase::Running;
            status.runs = assignment.instructions.run;
            status.run = Some(Run::new(assignment.work_id.clone(), base_url, status.profile.clone(), now));
            status.pod = Some(pod.map_or(&secret.name, |pod| &pod.name).clone());
            status.secret = Some(secret.name.clone());
            status.files_expired = assignment.instructions.workspace_expired;
            status.open_calls_may_have_started = assignment.instructions.open_calls_may_have_started;
        }
        let other_pod = pods.iter().find(|pod| pod.may_have_runner() && status.pod.as_ref() != Some(&pod.name));
        status.retiring =
            other_pod.map(|pod| Retiring { pod: pod.name.clone(), uid: Some(pod.uid.clone()), ended: false });
        status
    }
}

/// Returns a valid status in place of one that the operator cannot have written.
fn correct_status(status: &SessionStatus, now: Timestamp) -> Option<SessionStatus> {
    if lacks_run(status) {
        return Some(SessionStatus {
            workspace: WorkspaceState::Used,
            ..status.clone().with_phase(Phase::Sleeping, now)
        });
    }
    let (run, limit) = (status.run.as_ref()?, add_saturating(now, MAX_CLOCK_SKEW));
    if [&status.since, &run.claimed_at, &run.waiting_since].iter().all(|time| time.0 <= limit) {
        return None;
    }
    let clamp = |time: &Time| Time(time.0.min(now));
    let run = Run { claimed_at: clamp(&run.claimed_at), waiting_since: clamp(&run.waiting_since), ..run.clone() };
    Some(SessionStatus { since: clamp(&status.since), run: Some(run), ..status.clone() })
}

impl SessionStatus {
    /// Makes `pvc` the session's workspace. Its retention starts again.
    fn with_pvc(mut self, pvc: &PvcView, now: Timestamp) -> Self {
        self.volume_claim = Some(pvc.name.clone());
        self.seeded_template.clear();
        self.discarded_claim.take_if(|name| *name == pvc.name);
        (self.workspace, self.files_expired) = (WorkspaceState::Used, false);
        if self.run.is_none() {
            // The API server's clock may be ahead, and a PVC that is newer than `since` counts as restored again.
            self.since = Time(now.max(pvc.created_at));
        }
        if self.profile.is_empty() {
            self.profile.clone_from(&pvc.profile);
        }
        self
    }
}
