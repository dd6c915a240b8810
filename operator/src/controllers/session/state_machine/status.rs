//! Edits and queries of a `SessionStatus` that several rules share.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::observation::Observation;
use crate::{
    builders::RunInstructions,
    cache::PodView,
    clock::add_saturating,
    crd::{Phase, Reason, SessionStatus, StatusReason, WorkspaceState},
};

impl SessionStatus {
    /// Sets the phase, and clears the fields that do not apply in it.
    pub(super) fn with_phase(mut self, phase: Phase, now: Timestamp) -> Self {
        if phase != self.phase {
            self.phase = phase;
            self.since = Time(now);
        }
        if !phase.needs_pod() {
            self.pod = None;
        }
        if matches!(phase, Phase::Sleeping | Phase::Ended) {
            self.run = None;
            self.secret = None;
        }
        self
    }

    pub(super) fn with_reason(self, StatusReason { reason, message }: StatusReason) -> Self {
        Self { reason: Some(reason), message: Some(message), ..self }
    }

    pub(super) fn without_reason(self) -> Self {
        Self { reason: None, message: None, ..self }
    }

    /// Records that the workspace's files are gone. If it had any, the next runner tells the agent so.
    pub(super) fn with_empty_workspace(self) -> Self {
        let files_expired = self.files_expired || self.workspace == WorkspaceState::Used;
        Self { workspace: WorkspaceState::Unused, files_expired, seeded_template: String::new(), ..self }
    }

    /// Records that a runner exited without a report, so it may have started any open call and written files.
    pub(super) fn with_unclean_exit(self) -> Self {
        // If the node has failed, the seed container's files may not have reached the disk.
        Self {
            open_calls_may_have_started: true,
            workspace: WorkspaceState::Used,
            seeded_template: String::new(),
            ..self
        }
    }

    /// Records that the runner of `pod` has started, which implies that its seed container has succeeded.
    pub(super) fn with_started_pod(mut self, pod: &PodView) -> Self {
        if pod.has_seed_container {
            self.seeded_template.clone_from(&pod.template_hash);
        }
        self
    }

    /// Queues the session for one of the environment's slots. `since` determines its position in that queue.
    pub(super) fn with_slot_request(self, observed: &Observation) -> Self {
        let message = match observed.policy {
            Some(policy) => format!("waiting for a session slot: spec.maxSessions is {}", policy.max_sessions),
            None => "waiting for a session slot: the SelfHostedEnvironment was deleted".to_owned(),
        };
        let now = observed.now.wall;
        let next = self.with_phase(Phase::Pending, now).with_reason(StatusReason::new(Reason::WaitingForSlot, message));
        // A run's Pod has the name of its Secret, which restores `status.pod` after `Stopping` has cleared it.
        Self { since: Time(now), pod: next.pod.clone().or_else(|| next.secret.clone()), ..next }
    }

    pub(super) fn has_been_in_phase_for(&self, duration: Duration, now: Timestamp) -> bool {
        now >= add_saturating(self.since.0, duration)
    }

    /// Returns when the current run reaches `spec.maxRunDuration`.
    pub(super) fn get_run_deadline(&self, observed: &Observation) -> Option<Timestamp> {
        Some(add_saturating(self.run.as_ref()?.claimed_at.0, observed.policy?.max_run_duration?))
    }

    /// Returns the instructions for a runner that starts under this status.
    pub(super) fn to_instructions(&self) -> RunInstructions {
        RunInstructions {
            run: self.runs,
            open_calls_may_have_started: self.open_calls_may_have_started,
            // Without a PVC, the files of a used workspace were deleted with its Pod.
            workspace_expired: self.files_expired
                || (self.volume_claim.is_none() && self.workspace == WorkspaceState::Used),
            was_evicted: self.eviction.is_some(),
            release_when_idle: false,
        }
    }
}

/// The reason for failing a run whose session token got HTTP 401, in the operator or in the runner.
pub(super) fn build_token_refused_reason() -> StatusReason {
    StatusReason::new(Reason::TokenRefused, "the API refused the session's token")
}
