//! Reads start problems, crashes and disruptions from a Pod's status.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition, PodStatus};
use kube::ResourceExt;

use crate::{
    builders::{RUNNER_CONTAINER, SANDBOX_CONTAINER, SEED_CONTAINER},
    crd::{Reason, StatusReason, annotation},
};

/// How much of the end of a crashed container's log goes into a status message.
const LOG_TAIL_BYTES: usize = 800;
const SIGKILL_EXIT_CODE: i32 = 137;

/// Why a Pod does not start.
#[derive(Clone, Debug)]
pub struct StartProblem {
    pub reason: StatusReason,
    /// The problem can resolve itself, as when an autoscaler adds a node or a volume is attached.
    pub is_transient: bool,
}

pub fn find_condition<'a>(status: &'a PodStatus, condition_type: &str, value: &str) -> Option<&'a PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == condition_type && condition.status == value)
}

pub fn get_running_since(container: &ContainerStatus) -> Option<Timestamp> {
    Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0)
}

pub fn get_current_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

fn get_latest_exit(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    get_current_exit(container).or_else(|| container.last_state.as_ref()?.terminated.as_ref())
}

pub fn may_have_started(container: &ContainerStatus) -> bool {
    let is_waiting = container.state.as_ref().is_some_and(|state| state.waiting.is_some());
    !is_waiting || get_latest_exit(container).is_some()
}

/// A container's first failure is not a crash, because the kubelet restarts it at once. The back-off before any later
/// restart takes longer than a new Pod.
pub fn find_crash(container: &ContainerStatus, pod_status: &PodStatus) -> Option<StatusReason> {
    let state = container.state.as_ref().filter(|state| state.running.is_none())?;
    let exit = get_latest_exit(container).filter(|exit| exit.exit_code != 0)?;
    let is_pod_terminated = matches!(pod_status.phase.as_deref(), Some("Succeeded" | "Failed"));
    let is_backing_off =
        state.waiting.as_ref().is_some_and(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"));
    (is_pod_terminated || is_backing_off || container.restart_count > 0).then(|| {
        StatusReason::new(Reason::from(exit.reason.as_deref().unwrap_or("Error")), describe_exit(container, exit))
    })
}

pub fn find_disruption(pod: &Pod) -> Option<StatusReason> {
    let status = pod.status.as_ref()?;
    let has_ended = pod.metadata.deletion_timestamp.is_some() || status.phase.as_deref() == Some("Failed");
    let (reason, message) = match find_condition(status, "DisruptionTarget", "True") {
        Some(condition) => (condition.reason.as_deref()?, &condition.message),
        None => (status.reason.as_deref().filter(|_| has_ended)?, &status.message),
    };
    Some(StatusReason::new(Reason::from(reason), message.clone().unwrap_or_default()))
}

pub fn find_start_problem(pod: &Pod) -> Option<StartProblem> {
    let status = pod.status.as_ref()?;
    // Even a selector that matches no node is transient, because an autoscaler can scale a node pool from zero.
    if let Some(condition) = find_condition(status, "PodScheduled", "False") {
        let reason = StatusReason::new(Reason::Unschedulable, condition.message.clone().unwrap_or_default());
        return Some(StartProblem { reason, is_transient: true });
    }
    let init_containers = status.init_container_statuses.iter().flatten();
    if let Some(reason) =
        init_containers.chain(status.container_statuses.iter().flatten()).find_map(find_container_problem)
    {
        return Some(StartProblem { reason, is_transient: false });
    }
    // The annotation is outdated once the Pod's volumes and network are set up.
    let is_setting_up = status.phase.as_deref() == Some("Pending")
        && find_condition(status, "PodReadyToStartContainers", "True").is_none();
    let warning = pod.annotations().get(annotation::START_PROBLEM).filter(|_| is_setting_up)?;
    Some(StartProblem { reason: StatusReason::new(Reason::PodNotStarting, warning), is_transient: true })
}

fn find_container_problem(container: &ContainerStatus) -> Option<StatusReason> {
    let state = container.state.as_ref().filter(|state| state.running.is_none())?;
    let waiting = state.waiting.as_ref();
    let detail = waiting.and_then(|waiting| waiting.message.as_deref()).unwrap_or_default();
    let name = &container.name;
    match waiting.and_then(|waiting| waiting.reason.as_deref()) {
        Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName") => {
            let message = format!("container {name} cannot pull image {}: {detail}", container.image);
            return Some(StatusReason::new(Reason::ImagePullFailed, message));
        }
        Some("CreateContainerConfigError" | "CreateContainerError") => {
            return Some(StatusReason::new(Reason::ContainerCannotStart, format!("container {name}: {detail}")));
        }
        _ => {}
    }
    // A container that exits within a second, and again after a restart, cannot run at all: for example, its image
    // is for another architecture.
    let exit = get_latest_exit(container).filter(|exit| ![0, SIGKILL_EXIT_CODE].contains(&exit.exit_code))?;
    let lifetime =
        exit.finished_at.as_ref().zip(exit.started_at.as_ref()).map(|(end, start)| end.0.duration_since(start.0));
    let is_start_error = matches!(exit.reason.as_deref(), Some("StartError" | "ContainerCannotRun"));
    let cannot_run = is_start_error
        || name == SEED_CONTAINER
        || (name != RUNNER_CONTAINER
            && container.restart_count > 0
            && lifetime.is_some_and(|lifetime| lifetime.as_secs() <= 1));
    let may_lack_bash = name == SANDBOX_CONTAINER || (name == SEED_CONTAINER && is_start_error);
    let hint = if may_lack_bash { "the image must be able to run /bin/bash; " } else { "" };
    cannot_run
        .then(|| StatusReason::new(Reason::ContainerCannotStart, format!("{hint}{}", describe_exit(container, exit))))
}

fn describe_exit(container: &ContainerStatus, exit: &ContainerStateTerminated) -> String {
    let log = exit.message.as_deref().unwrap_or_default().trim();
    let tail = &log[log.ceil_char_boundary(log.len().saturating_sub(LOG_TAIL_BYTES))..];
    format!("container {} exited with code {}: {tail}", container.name, exit.exit_code)
}
