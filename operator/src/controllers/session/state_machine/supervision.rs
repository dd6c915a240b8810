//! Supervises a run that needs a Pod: follows the Pod's status, replaces the Pod, and enforces the run's limits.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    action::{Action, Transition},
    lease_watch::ItemState,
    machine::{CredentialState, PodCreation, StateMachine},
    observation::Observation,
    snapshot::PvcState,
    status::build_token_refused_reason,
};
use crate::{
    builders::RunInstructions,
    cache::PodView,
    clock::add_saturating,
    crd::{Phase, Reason, Retiring, Run, SessionStatus, StatusReason, WorkspaceState},
};

/// A run fails after this many consecutive Pods have failed without running a tool.
const MAX_CONSECUTIVE_POD_FAILURES: u32 = 3;
/// Replaces `spec.startDeadline` while the `SelfHostedEnvironment` is deleted. It leaves time to apply it again.
const START_DEADLINE_WITHOUT_ENVIRONMENT: Duration = Duration::from_secs(60);
/// How often a session without a running Pod is checked for having been archived.
const TURN_STATE_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// A Pod that is not serving at this age is replaced if the Pod template has changed.
const EXPECTED_POD_START_TIME: Duration = Duration::from_secs(10);
/// A shorter wait for a node or a volume is routine, and is not reported in the status.
const TRANSIENT_PROBLEM_GRACE_PERIOD: Duration = Duration::from_secs(3);
/// The time that a warm Pod's runner needs from a patch to its first heartbeat.
const PATCH_PROPAGATION_TIME: Duration = Duration::from_millis(400);
const MAX_POD_PATCHES: u32 = 6;

/// What happens to a run after its Pod is retired.
enum AfterRetirement {
    /// The run returns to `Pending` and gets a new Pod. The text is for `status.message`.
    ReplacePod(String),
    /// The run enters `Stopping`.
    StopRun,
    /// The run enters `Failing`.
    FailRun(StatusReason),
}

impl StateMachine {
    pub(super) fn supervise_run(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let is_item_released =
            matches!(self.lease.get_item_state(), Some(ItemState::Queued | ItemState::Stopping | ItemState::Stopped));
        if self.has_session_ended() || is_item_released {
            return Some(self.retire_pod(observed, status, AfterRetirement::StopRun));
        }
        if let Some(reason) = self.find_run_failure(observed, status) {
            return Some(self.retire_pod(observed, status, AfterRetirement::FailRun(reason)));
        }
        let action = match self.get_current_pod(observed, status) {
            Some(pod) => self.supervise_pod(observed, status, pod),
            None if status.phase == Phase::Pending => self.prepare_pod(observed, status),
            None => self.handle_missing_pod(observed, status),
        };
        if action.is_some() || status.phase == Phase::Running {
            return action;
        }
        self.poll_turn_state(observed, TURN_STATE_POLL_INTERVAL)
    }

    /// Returns the reason why the run must fail, if there is one.
    fn find_run_failure(&self, observed: &Observation, status: &SessionStatus) -> Option<StatusReason> {
        if observed.snapshot.session.is_deleted() {
            let message = "the session's SandboxSession was deleted, and its Pod with it";
            return Some(StatusReason::new(Reason::SandboxSessionDeleted, message));
        }
        if observed.snapshot.is_stop_requested() {
            return Some(StatusReason::new(
                Reason::Stopped,
                "an administrator stopped this run; the workspace is kept",
            ));
        }
        if status.get_run_deadline(observed).is_some_and(|deadline| observed.now.wall >= deadline) {
            let seconds = observed.policy?.max_run_duration?.as_secs();
            let message =
                format!("the run reached its limit of {seconds}s (spec.maxRunDuration); the workspace is kept");
            return Some(StatusReason::new(Reason::MaxRunDurationExceeded, message));
        }
        if status.phase == Phase::Running || status.retiring.is_some() {
            return None;
        }
        self.find_start_failure(observed, status, status.run.as_ref()?)
    }

    /// Returns the reason why a run that is waiting for a Pod will not get one.
    fn find_start_failure(&self, observed: &Observation, status: &SessionStatus, run: &Run) -> Option<StatusReason> {
        let pod = self.get_current_pod(observed, status);
        let needs_new_runner = match self.lease.get_item_state() {
            Some(ItemState::Held) => true,
            Some(ItemState::HeldByOther(_)) => pod.is_none(),
            _ => false,
        };
        if needs_new_runner && self.token == CredentialState::Rejected {
            return Some(build_token_refused_reason());
        }
        if needs_new_runner && observed.snapshot.get_stored_instructions().is_none() {
            let message = "no runner can start without the work secret, and the run's Secret is gone";
            return Some(StatusReason::new(Reason::NoWorkSecret, message));
        }
        let last_message = status.message.as_deref().unwrap_or("Kubernetes reported no cause in the Pod's status");
        if run.failures >= MAX_CONSECUTIVE_POD_FAILURES {
            let message = format!("{} Pods in a row failed: {last_message}", run.failures);
            return Some(StatusReason::new(Reason::PodKeepsFailing, message));
        }
        let start_deadline = observed.policy.map_or(START_DEADLINE_WITHOUT_ENVIRONMENT, |policy| policy.start_deadline);
        if observed.now.wall >= add_saturating(run.waiting_since.0, start_deadline)
            && !pod.is_some_and(PodView::is_healthy)
        {
            let seconds = start_deadline.as_secs();
            let message = format!("no Pod started within the start deadline of {seconds}s: {last_message}");
            return Some(StatusReason::new(Reason::StartDeadlineExceeded, message));
        }
        None
    }

    fn supervise_pod(&self, observed: &Observation, status: &SessionStatus, pod: &PodView) -> Option<Action> {
        let now = observed.now.wall;
        if pod.runner_ended || pod.is_deleted() || pod.deletion.is_some() {
            return Some(self.replace_pod(observed, status, format!("Pod {} exited or was deleted", pod.name)));
        }
        if let Some(crash) = &pod.crash {
            return Some(self.replace_pod(observed, status, crash.message.clone()));
        }
        // A deleted PVC remains until its Pod is gone, and whatever the agent writes to it until then is lost.
        if let Some(pvc_name) = &status.volume_claim
            && matches!(observed.snapshot.pvc, PvcState::Absent | PvcState::Terminating)
        {
            let replacement = self.replace_pod(observed, status, format!("PVC {pvc_name} was deleted"));
            return Some(self.require_uncached_read(replacement));
        }
        // A volume that was restored from an earlier snapshot may lack the files that the sandbox container mounts.
        if !pod.has_seed_container
            && !status.seeded_template.is_empty()
            && pod.start_problem.as_ref().is_some_and(|problem| problem.reason.reason == Reason::ContainerCannotStart)
        {
            let unseeded = SessionStatus { seeded_template: String::new(), ..status.clone() };
            return Some(self.replace_pod(observed, &unseeded, format!("Pod {} cannot start a container", pod.name)));
        }
        if let Some(problem) = &pod.start_problem
            && (!problem.is_transient || now >= add_saturating(pod.created_at, TRANSIENT_PROBLEM_GRACE_PERIOD))
        {
            let next = status.clone().with_phase(Phase::Starting, now).with_reason(problem.reason.clone());
            if status.phase != Phase::Starting {
                return Some(Action::update_status(status, next, Transition::ContinueRun));
            }
            if next != *status {
                return Some(Action::update_status(status, next, Transition::UpdateDetails));
            }
        }
        let next = match status.phase {
            Phase::Running => return self.supervise_running_pod(observed, status, pod),
            _ if pod.is_healthy() => {
                status.clone().with_started_pod(pod).with_phase(Phase::Running, now).without_reason()
            }
            Phase::Pending => status.clone().with_phase(Phase::Starting, now),
            _ if status.reason.as_ref().is_some_and(|reason| is_resolved_by(reason, pod)) => {
                return Some(Action::update_status(status, status.clone().without_reason(), Transition::UpdateDetails));
            }
            _ => return self.replace_outdated_pod(observed, status, pod),
        };
        Some(Action::update_status(status, next, Transition::ContinueRun))
    }

    fn supervise_running_pod(&self, observed: &Observation, status: &SessionStatus, pod: &PodView) -> Option<Action> {
        if !pod.is_healthy() {
            return self.lease.is_holder_silent().then(|| {
                let message = format!("Pod {} is not ready, and its runner has stopped sending heartbeats", pod.name);
                self.replace_pod(observed, status, message)
            });
        }
        // The kubelet can process a patch before its own cache shows the filled Secret. The runner then has no work
        // item, so the operator still holds the lease, and patches the Pod again.
        if let Some(patches) = self.pod_patches
            && patches.count < MAX_POD_PATCHES
            && self.lease.is_held()
            && self.lease.was_read_since(patches.last_patched_at + PATCH_PROPAGATION_TIME)
        {
            return Some(Action::PatchPod);
        }
        let instructions = observed.snapshot.get_stored_instructions()?;
        (observed.release_requested && !instructions.release_when_idle)
            .then_some(Action::WriteSecret(RunInstructions { release_when_idle: true, ..instructions }))
    }

    /// Replaces a Pod that fails to start, if a new one would be built from a different template.
    fn replace_outdated_pod(&self, observed: &Observation, status: &SessionStatus, pod: &PodView) -> Option<Action> {
        let is_outdated = *observed.policy?.template_hash.as_ref()? != pod.template_hash;
        let is_stalled =
            pod.start_problem.is_some() || observed.now.wall >= add_saturating(pod.created_at, EXPECTED_POD_START_TIME);
        (is_outdated && is_stalled).then(|| {
            let message = format!("Pod {} has not started, and the environment's Pod template has changed", pod.name);
            self.replace_pod(observed, status, message)
        })
    }

    /// Handles a `Starting` or `Running` run whose Pod is not in the cache.
    fn handle_missing_pod(&self, observed: &Observation, status: &SessionStatus) -> Option<Action> {
        let item_state = self.lease.get_item_state()?;
        // Each Pod creation follows its own status update, which makes a former leader's delayed updates conflict.
        if status.phase == Phase::Running
            || self.pod_creation == PodCreation::PossiblyCreated
            || !self.lease.is_unused_by_runner()
        {
            return Some(self.replace_pod(observed, status, "the Pod in status.pod does not exist".into()));
        }
        (*item_state == ItemState::Held).then(|| self.create_pod(observed, status))
    }

    fn replace_pod(&self, observed: &Observation, status: &SessionStatus, message: String) -> Action {
        self.retire_pod(observed, status, AfterRetirement::ReplacePod(message))
    }

    /// Moves any Pod that the run has, or may have, to `status.retiring`, and enters the phase that follows.
    fn retire_pod(&self, observed: &Observation, status: &SessionStatus, after: AfterRetirement) -> Action {
        let (snapshot, now) = (observed.snapshot, observed.now.wall);
        let pod = self.get_current_pod(observed, status);
        let depends_on_missing_object = pod.is_none()
            || (matches!(after, AfterRetirement::FailRun(_)) && snapshot.get_stored_instructions().is_none());
        let mut next = match after {
            AfterRetirement::ReplacePod(message) => status
                .clone()
                .with_phase(Phase::Pending, now)
                .with_reason(StatusReason::new(Reason::ReplacingPod, message)),
            AfterRetirement::StopRun => status.clone().with_phase(Phase::Stopping, now).without_reason(),
            AfterRetirement::FailRun(reason) => status.clone().with_phase(Phase::Failing, now).with_reason(reason),
        };

        // A reserved warm Pod is not returned to the pool, because a delayed write may still fill its Secret.
        let uid = pod.or(snapshot.reserved_warm_pod.as_deref()).map(|pod| pod.uid.clone());
        let pod_to_retire = status.pod.as_ref().filter(|_| uid.is_some() || self.may_have_had_runner(observed, status));
        if let Some(pod_name) = pod_to_retire {
            next.retiring = Some(Retiring { pod: pod_name.clone(), uid, ended: false });
        } else if status.phase == Phase::Starting
            && self.pod_creation == PodCreation::PossiblyCreated
            && snapshot.pvc.is_usable()
            && snapshot.pvc != PvcState::Warm
        {
            // A whole run may have passed with no operator running, or a delayed request may still create the Pod.
            next.workspace = WorkspaceState::Used;
        }
        // The start deadline restarts after a Pod that was able to serve. One that failed the network check was not.
        if status.phase == Phase::Running
            && !pod.is_some_and(PodView::has_failed_canary)
            && let Some(run) = &mut next.run
        {
            run.waiting_since = Time(now);
        }
        if let Some(pod) = pod.filter(|pod| pod.runner_ended) {
            next = next.with_runner_exit(pod, now);
        }

        let transition = match (status.phase, next.phase) {
            (Phase::Pending, Phase::Pending) => Transition::UpdateRetiringPod,
            (_, Phase::Pending) if pod_to_retire.is_some() => Transition::ReplacePod,
            (_, Phase::Pending) => Transition::ContinueRun,
            _ => Transition::ShutDown,
        };
        let update = Action::update_status(status, next, transition);
        if depends_on_missing_object { self.require_uncached_read(update) } else { update }
    }

    /// Whether a runner may have started in the current phase, judging by the lease alone.
    fn may_have_had_runner(&self, observed: &Observation, status: &SessionStatus) -> bool {
        match (status.phase, self.lease.get_item_state()) {
            (Phase::Pending, _) => false,
            // A queued item was never acked or was stopped by its runner, unless the lease has had time to expire.
            (Phase::Starting, Some(ItemState::Queued)) => {
                // `Starting` gets a reason or is entered again only after the ack. That run has ended, possibly with no
                // operator watching its Pod.
                let was_reentered = status.run.as_ref().is_some_and(|run| status.since > run.claimed_at);
                let was_acked =
                    (status.reason.is_some() || was_reentered) && self.pod_creation == PodCreation::PossiblyCreated;
                was_acked || status.has_been_in_phase_for(self.lease.ttl(), observed.now.wall)
            }
            (Phase::Starting, Some(_)) => !self.lease.is_unused_by_runner(),
            _ => true,
        }
    }
}

/// Whether the state of the run's `pod` shows that `reason` no longer describes what the run waits for.
fn is_resolved_by(reason: &Reason, pod: &PodView) -> bool {
    match reason {
        _ if pod.start_problem.as_ref().is_some_and(|problem| problem.reason.reason == *reason) => false,
        Reason::Unschedulable => pod.is_scheduled(),
        Reason::EnvironmentNotReady | Reason::PodRefused | Reason::WaitingForQuota | Reason::WaitingForSlot => true,
        _ => false,
    }
}
