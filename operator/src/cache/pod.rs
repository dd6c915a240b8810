//! The cached form of a Pod: what its status means for its session.

mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};
use kube::ResourceExt;
use runner_protocol::{Outcome, Report};

pub use self::status::StartProblem;
use self::status::{
    find_condition, find_crash, find_disruption, find_start_problem, get_current_exit, get_running_since,
    may_have_started,
};
use super::{
    quota_usage::PodQuotaUsage,
    view::{CacheKey, Change, Role, View, get_creation_time, get_session_name},
};
use crate::{
    builders::{HOOKS_CONTAINER, RUNNER_CONTAINER, SANDBOX_CONTAINER, SEED_CONTAINER, WORK_SECRET_VOLUME},
    crd::{Reason, StatusReason, annotation},
};

#[derive(Clone, Debug, Default)]
pub struct PodView {
    pub name: String,
    pub uid: String,
    pub created_at: Timestamp,
    pub role: Role,
    /// The name of the `SandboxSession`. `None` for an unassigned warm Pod.
    pub session: Option<String>,
    /// The Secret that delivers the Pod's work item.
    pub secret_name: String,
    /// The hash of the template that the Pod was built from.
    pub template_hash: String,
    pub has_seed_container: bool,
    pub quota_usage: Arc<PodQuotaUsage>,
    pub node: NodeState,
    /// Since when the runner, sandbox and hooks containers have all been running.
    pub serving_since: Option<Timestamp>,
    pub start_problem: Option<StartProblem>,
    /// Set when a container has failed repeatedly, or will not be restarted.
    pub crash: Option<StatusReason>,
    /// Set when the Pod was evicted or preempted, which does not count as a failure of the Pod.
    pub disruption: Option<StatusReason>,
    /// No runner is running in the Pod, and none will start.
    pub runner_ended: bool,
    pub runner_restarted: bool,
    pub may_have_run_tools: bool,
    /// The runner's termination message.
    pub report: Option<Report>,
    pub lifecycle: PodLifecycle,
    pub deletion: Option<PodDeletion>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum NodeState {
    #[default]
    Unscheduled,
    Reachable,
    /// The node has stopped reporting, so the Pod's status may be outdated.
    Unreachable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PodLifecycle {
    /// The Pod counts against quotas.
    #[default]
    Active,
    /// The Pod's phase is `Succeeded` or `Failed`.
    Terminated,
    /// The Pod object no longer exists, and the view is its last state.
    Deleted,
}

/// A requested deletion, with the end of its grace period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodDeletion {
    Graceful(Timestamp),
    /// The grace period is zero, so only a finalizer can keep the object.
    Forced(Timestamp),
}

impl PodView {
    /// Whether the Pod can serve a session now.
    pub fn is_healthy(&self) -> bool {
        self.serving_since.is_some()
            && self.node != NodeState::Unreachable
            && self.deletion.is_none()
            && !self.is_deleted()
    }

    /// Whether the Pod has never served, and still may.
    pub fn is_starting(&self) -> bool {
        self.is_active()
            && self.serving_since.is_none()
            && !self.runner_ended
            && !self.runner_restarted
            && self.deletion.is_none()
            && self.crash.is_none()
    }

    pub fn is_active(&self) -> bool {
        self.lifecycle == PodLifecycle::Active
    }

    pub fn is_deleted(&self) -> bool {
        self.lifecycle == PodLifecycle::Deleted
    }

    pub fn is_scheduled(&self) -> bool {
        self.node != NodeState::Unscheduled
    }

    pub fn may_have_runner(&self) -> bool {
        self.is_scheduled() && !self.runner_ended && !self.is_deleted()
    }

    /// When the grace period of a requested deletion ends.
    pub fn deletion_timestamp(&self) -> Option<Timestamp> {
        self.deletion.map(|(PodDeletion::Graceful(time) | PodDeletion::Forced(time))| time)
    }

    pub fn get_outcome(&self) -> Option<Outcome> {
        self.report.as_ref().map(|report| report.outcome)
    }

    pub fn has_failed_canary(&self) -> bool {
        self.get_outcome().is_some_and(Outcome::is_canary_failure)
    }

    /// Returns why the Pod failed, from the runner's report or else from a crashed container.
    pub fn get_failure(&self) -> Option<StatusReason> {
        let reported = self.report.as_ref().and_then(|report| match report.outcome {
            Outcome::Failed => Some(StatusReason::new(Reason::RunnerFailed, &report.message)),
            Outcome::LeaseLost => Some(StatusReason::new(Reason::LeaseLost, &report.message)),
            Outcome::NetworkOpen => Some(StatusReason::new(Reason::NetworkPolicyNotEnforced, &report.message)),
            Outcome::NetworkUnverified => Some(StatusReason::new(Reason::CanaryUnreachable, &report.message)),
            _ => None,
        });
        reported.or_else(|| self.crash.clone())
    }
}

impl View for PodView {
    type Object = Pod;

    fn from_object(pod: Pod) -> Self {
        let (default_spec, default_status) = Default::default();
        let spec: &PodSpec = pod.spec.as_ref().unwrap_or(&default_spec);
        let status: &PodStatus = pod.status.as_ref().unwrap_or(&default_status);
        let find_container = |name| status.container_statuses.iter().flatten().find(|container| container.name == name);
        let (runner, sandbox) = (find_container(RUNNER_CONTAINER), find_container(SANDBOX_CONTAINER));
        let has_hooks = spec.containers.iter().any(|container| container.name == HOOKS_CONTAINER);
        let managed_containers =
            || [runner, sandbox].into_iter().chain(has_hooks.then(|| find_container(HOOKS_CONTAINER)));

        let node = get_node_state(spec, status);
        let deletion = get_deletion(&pod);
        let lifecycle = match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodLifecycle::Terminated,
            _ => PodLifecycle::Active,
        };
        let is_terminated = lifecycle == PodLifecycle::Terminated;
        let runner_exit = runner.and_then(get_current_exit);
        let clean_exit = runner_exit.filter(|exit| exit.exit_code == 0);
        // The Pod garbage collector marks the Pods of a lost node as failed, even if their containers still run.
        let is_phase_from_kubelet = runner.and_then(get_running_since).is_none()
            && find_condition(status, "DisruptionTarget", "True")
                .is_none_or(|condition| condition.reason.as_deref() != Some("DeletionByPodGC"));
        let serving_since = managed_containers()
            .try_fold(Timestamp::MIN, |latest, container| Some(latest.max(get_running_since(container?)?)));
        let start_problem = find_start_problem(&pod).filter(|_| serving_since.is_none());
        Self {
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            created_at: get_creation_time(&pod),
            role: Role::from_labels(&pod),
            session: get_session_name(&pod),
            secret_name: (spec.volumes.iter().flatten())
                .find(|volume| volume.name == WORK_SECRET_VOLUME)
                .and_then(|volume| volume.secret.as_ref()?.secret_name.clone())
                .unwrap_or_default(),
            template_hash: pod.annotations().get(annotation::TEMPLATE_HASH).cloned().unwrap_or_default(),
            has_seed_container: spec.init_containers.iter().flatten().any(|container| container.name == SEED_CONTAINER),
            quota_usage: Arc::new(PodQuotaUsage::from_spec(spec)),
            node,
            serving_since,
            crash: (managed_containers().flatten())
                .find_map(|container| find_crash(container, status))
                .filter(|_| start_problem.is_none()),
            start_problem,
            disruption: find_disruption(&pod),
            runner_ended: clean_exit.is_some()
                || (is_terminated && is_phase_from_kubelet)
                || (deletion.is_some() && (runner_exit.is_some() || node == NodeState::Unscheduled)),
            runner_restarted: runner.is_some_and(|runner| runner.restart_count > 0),
            may_have_run_tools: [runner, sandbox].into_iter().all(|container| container.is_some_and(may_have_started)),
            report: clean_exit.and_then(|exit| serde_json::from_str(exit.message.as_deref()?).ok()),
            lifecycle,
            deletion,
        }
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Object { key, session_name: self.session.clone() }
    }

    fn mark_deleted(&mut self) {
        self.lifecycle = PodLifecycle::Deleted;
    }
}

fn get_node_state(spec: &PodSpec, status: &PodStatus) -> NodeState {
    // The node controller clears Ready, and leaves ContainersReady as the kubelet last set it.
    let is_unreachable = find_condition(status, "Ready", "False").is_some()
        && find_condition(status, "ContainersReady", "True").is_some()
        && spec.readiness_gates.is_none();
    match spec.node_name {
        None => NodeState::Unscheduled,
        Some(_) if is_unreachable => NodeState::Unreachable,
        Some(_) => NodeState::Reachable,
    }
}

fn get_deletion(pod: &Pod) -> Option<PodDeletion> {
    let time = pod.metadata.deletion_timestamp.as_ref()?.0;
    let is_forced = pod.metadata.deletion_grace_period_seconds == Some(0);
    Some(if is_forced { PodDeletion::Forced(time) } else { PodDeletion::Graceful(time) })
}
