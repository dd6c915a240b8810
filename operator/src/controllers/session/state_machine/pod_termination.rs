//! Deletes the Pod in `status.retiring`, waits until its runner has certainly exited, and records how it exited.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use runner_protocol::{Outcome, Report};

use super::{
    action::{Action, ApiCall, PodDeleteMode, Transition},
    machine::StateMachine,
    observation::Observation,
    provision::derive_replacement_name,
    status::build_token_refused_reason,
};
use crate::{
    cache::{PodDeletion, PodView},
    clock::add_saturating,
    crd::{Exit, Phase, Reason, Retiring, SessionStatus, StatusReason, WorkspaceState},
};

/// A Pod that still exists this long after its grace period is assumed to be on a dead node.
const DEAD_NODE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a new run waits for the API to confirm that the session has not ended.
const END_CHECK_TIMEOUT: Duration = Duration::from_secs(15);

impl StateMachine {
    pub(super) fn terminate_retiring_pod(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let retiring = status.retiring.as_ref()?;
        let now = observed.now.wall;
        let pod = observed.snapshot.retiring_pod.as_deref().filter(|pod| !self.is_retired(pod));
        // A timed-out create request can later create a Pod with this name and another UID. Store that UID in
        // `status.retiring.uid`.
        if let Some(pod) = pod.filter(|pod| retiring.uid.as_ref() != Some(&pod.uid)) {
            let retiring = Some(Retiring { pod: pod.name.clone(), uid: Some(pod.uid.clone()), ended: false });
            let next = SessionStatus { retiring, ..status.clone() };
            return Some(Action::update_status(status, next, Transition::UpdateRetiringPod));
        }
        if let Some(pod) = pod.filter(|pod| pod.runner_ended && !retiring.ended) {
            let next = status.clone().with_runner_exit(pod, now);
            let transition =
                if next.phase == status.phase { Transition::UpdateRetiringPod } else { Transition::ShutDown };
            return Some(Action::update_status(status, next, transition));
        }
        if let Some(action) = pod.and_then(|pod| self.record_eviction(status, pod, now)) {
            return Some(action);
        }
        // The API may queue the work item of an ended session again at once. That run must not get a Pod.
        let may_have_ended =
            matches!(pod.and_then(PodView::get_outcome), Some(Outcome::SessionOver | Outcome::StopRequested));
        if may_have_ended
            && self.turn.is_none()
            && !status.has_been_in_phase_for(END_CHECK_TIMEOUT, now)
            && let Some(end_check) = self.call_api(observed, ApiCall::GetTurnState)
        {
            return Some(end_check);
        }

        // A runner whose exit was not observed may still be running tools. If it can reach the API, it exits at its
        // next heartbeat. If it cannot, it exits when its lease expires, after one TTL.
        let is_runner_fenced = |fencing_period| {
            retiring.ended || self.has_session_ended() || self.lease.has_excluded_runners_for(fencing_period)
        };
        let Some(pod) = pod.filter(|pod| !pod.is_deleted()) else {
            return is_runner_fenced(self.lease.get_silence_timeout())
                .then(|| self.finish_retirement(observed, status, status.pod.clone()));
        };
        match pod.deletion {
            None if retiring.ended => Some(Action::DeleteRetiringPod(PodDeleteMode::SidecarsOnly)),
            None => Some(Action::DeleteRetiringPod(PodDeleteMode::Graceful)),
            Some(PodDeletion::Graceful(deadline) | PodDeletion::Forced(deadline))
                if now < add_saturating(deadline, DEAD_NODE_TIMEOUT) || !is_runner_fenced(self.lease.ttl()) =>
            {
                None
            }
            Some(PodDeletion::Graceful(_)) => Some(Action::DeleteRetiringPod(PodDeleteMode::Forced)),
            // Only a finalizer keeps a Pod after a forced deletion, so its replacement needs another name.
            Some(PodDeletion::Forced(_)) => {
                Some(self.finish_retirement(observed, status, status.pod.as_deref().map(derive_replacement_name)))
            }
        }
    }

    /// Finds out why the kubelet ended a Pod that nobody had deleted. The Pod's status does not say so reliably: it has
    /// the cause only after the runner's exit, and not at all if every container exits with 0.
    fn record_eviction(&self, status: &SessionStatus, pod: &PodView, now: Timestamp) -> Option<Action> {
        let was_stopped = pod.get_outcome() == Some(Outcome::Cancelled) || pod.disruption.is_some();
        if !was_stopped || !pod.runner_ended || pod.deletion.is_some() || pod.is_deleted() {
            return None;
        }
        let Some(lookup) = self.eviction_lookup.as_ref().filter(|lookup| lookup.pod_uid == pod.uid) else {
            return Some(Action::GetEviction { pod_uid: pod.uid.clone() });
        };
        let reason = StatusReason::new(Reason::from("Evicted"), lookup.message.as_deref()?.trim());
        if status.eviction.as_ref() == Some(&reason.message) {
            return None;
        }
        let eviction = Some(reason.message.clone());
        let next = SessionStatus { eviction, last_exit: Some(build_exit(reason, now)), ..status.clone() };
        Some(Action::update_status(status, next, Transition::UpdateDetails))
    }

    /// Clears `status.retiring`, which permits a new Pod with the name `next_pod_name`.
    fn finish_retirement(
        &self,
        observed: &Observation,
        status: &SessionStatus,
        next_pod_name: Option<String>,
    ) -> Action {
        let mut next = SessionStatus { pod: next_pod_name, ..status.clone() };
        if let Some(retiring) = next.retiring.take().filter(|retiring| !retiring.ended) {
            next = next.with_lost_pod(&retiring.pod, observed.now.wall);
        }
        let uid = observed.snapshot.retiring_pod.as_ref().map(|pod| pod.uid.clone());
        self.require_uncached_read(Action::update_status(status, next, Transition::FinishRetirement { uid }))
    }
}

impl SessionStatus {
    /// Records that the retiring Pod disappeared before its runner's exit was observed.
    fn with_lost_pod(mut self, pod_name: &str, now: Timestamp) -> Self {
        let message = format!(
            "Pod {pod_name} was removed before its kubelet reported the runner's exit status; \
             open tool calls are treated as interrupted"
        );
        self.last_exit = Some(build_exit(StatusReason::new(Reason::PodLost, message), now));
        if let Some(run) = &mut self.run {
            run.waiting_since = Time(now);
        }
        // The wait for a dead node must not count against the time in which a failing run answers tool calls.
        if self.phase == Phase::Failing {
            self.since = Time(now);
        }
        self.with_unclean_exit()
    }

    /// Records how the runner of the retiring `pod` exited.
    pub(super) fn with_runner_exit(mut self, pod: &PodView, now: Timestamp) -> Self {
        if let Some(retiring) = &mut self.retiring {
            retiring.ended = true;
        }
        match &pod.report {
            Some(report) => {
                // A short run can end before its Pod is seen to be healthy.
                self = self.with_started_pod(pod);
                self.record_report(report, pod, now);
            }
            None if pod.may_have_run_tools => self = self.with_unclean_exit(),
            None => {}
        }
        let exit_reason = pod.get_failure().or_else(|| pod.disruption.clone());
        if let Some(reason) = &exit_reason {
            self.last_exit = Some(build_exit(reason.clone(), now));
        }

        // The exit of a previous run's Pod affects neither the failure count nor the phase of this run.
        let is_pod_of_this_run =
            self.pod.as_ref().is_none_or(|name| *name == pod.name) && self.secret.as_ref() == Some(&pod.secret_name);
        if !is_pod_of_this_run {
            return self;
        }
        self.update_failure_count(pod);
        if self.phase != Phase::Pending {
            return self;
        }
        // The run was about to replace the Pod. Some outcomes make a replacement pointless.
        let has_stopped_item = pod.report.as_ref().is_some_and(|report| report.stopped);
        match (pod.get_outcome(), exit_reason) {
            _ if has_stopped_item => Self { secret: None, ..self.with_phase(Phase::Stopping, now).without_reason() },
            (Some(Outcome::SessionOver | Outcome::StopRequested), _) => {
                self.with_phase(Phase::Stopping, now).without_reason()
            }
            (Some(Outcome::TokenRefused), _) => {
                self.with_phase(Phase::Failing, now).with_reason(build_token_refused_reason())
            }
            (_, Some(reason)) => self.with_reason(reason),
            (_, None) => self,
        }
    }

    fn record_report(&mut self, report: &Report, pod: &PodView, now: Timestamp) {
        self.open_calls_may_have_started = !report.clean;
        // A problem can quote a hook's output, so it never goes into `status.message`, which the agent may be shown.
        self.problems = report
            .problems
            .iter()
            .map(|problem| build_exit(StatusReason::new(Reason::from(&problem.reason), &problem.message), now))
            .collect();
        if report.ran_tools || pod.runner_restarted {
            self.workspace = WorkspaceState::Used;
        }
        // The expiry notice is attached to a runner's first tool result. A restarted runner may have posted none.
        if report.ran_tools && report.clean && !pod.runner_restarted {
            self.files_expired = false;
        }
        // An eviction's notice is less important, and must not be repeated after a runner that was stopped uncleanly.
        if report.ran_tools {
            self.eviction = None;
        }
    }

    /// Counts the consecutive Pods that failed by their own fault and without running a tool.
    fn update_failure_count(&mut self, pod: &PodView) {
        let Some(run) = &mut self.run else { return };
        if pod.report.as_ref().is_some_and(|report| report.ran_tools) {
            run.failures = 0;
        }
        if pod.get_failure().is_some() && pod.disruption.is_none() && !pod.has_failed_canary() {
            run.failures = run.failures.saturating_add(1);
        }
    }
}

fn build_exit(StatusReason { reason, message }: StatusReason, now: Timestamp) -> Exit {
    Exit { reason, message, at: Time(now) }
}
