//! The short-lived Pods of `cp` and `doctor`.
//!
//! Each is derived from a session's Pod, so that the same admission and scheduling rules apply to it.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::{
    ResourceExt,
    api::{DeleteParams, LogParams, PostParams},
};

use super::{
    connection::Connection,
    output::{format_error, print_warning},
    wait::{run_until_signal, wait_for_object},
};
use crate::{
    builders::{SANDBOX_CONTAINER, SEED_CONTAINER},
    cache::{PodView, View},
    crd::{Reason, StatusReason, annotation, label},
    kubelet_events::list_pod_warnings,
};

const MAX_LOG_BYTES: i64 = 4096;

/// A value of a Pod's `status.phase` that a command can wait for.
#[derive(Clone, Copy)]
pub enum PodPhase {
    Running,
    Succeeded,
}

impl PodPhase {
    fn as_str(self) -> &'static str {
        match self {
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
        }
    }
}

/// Reduces a session's `pod` to the container `container_name`, as `edit_container` leaves it, and to the volumes that
/// it then mounts. None of those may hold a credential of the operator's. The Pod's name becomes its `generateName`.
///
/// If the command is killed before it deletes the Pod, the kubelet ends the Pod after `lifetime`.
pub fn build_helper_pod(
    mut pod: Pod,
    container_name: &str,
    lifetime: Duration,
    edit_container: impl FnOnce(&mut Container),
) -> Pod {
    pod.labels_mut().remove(label::SESSION);
    pod.labels_mut().insert(label::ROLE.into(), label::ROLE_HELPER.into());
    pod.annotations_mut().remove(annotation::TEMPLATE_HASH);
    pod.metadata.generate_name = pod.metadata.name.take();

    let spec = pod.spec.get_or_insert_default();
    spec.containers.retain(|container| container.name == container_name);
    let container = &mut spec.containers[0];
    container.args = None;
    container.liveness_probe = None;
    edit_container(container);
    let mounts = container.volume_mounts.as_deref().unwrap_or_default();
    spec.volumes.get_or_insert_default().retain(|volume| mounts.iter().any(|mount| mount.name == volume.name));
    // The sandbox container mounts files that the seed container writes.
    let init_containers = spec.init_containers.get_or_insert_default();
    init_containers.retain(|container| container_name == SANDBOX_CONTAINER && container.name == SEED_CONTAINER);
    spec.restart_policy = Some("Never".into());
    spec.termination_grace_period_seconds = Some(1);
    spec.active_deadline_seconds = lifetime.as_secs().try_into().ok();
    pod
}

/// Creates `pod`, calls `task` with its name, and deletes the Pod even if `task` fails or a signal arrives.
pub async fn run_with_helper_pod<T>(
    connection: &Connection,
    pod: &Pod,
    task: impl AsyncFnOnce(&str) -> Result<T>,
) -> Result<T> {
    let pods = connection.api::<Pod>();
    let name = pods.create(&PostParams::default(), pod).await.context("cannot create a helper Pod")?.name_any();
    let result = run_until_signal(task(&name)).await;
    if let Err(error) = pods.delete(&name, &DeleteParams::background()).await {
        print_warning(format!("cannot delete Pod {name}: {}", format_error(&error.into())));
    }
    result
}

/// Runs `pod`, and returns its log. The inner error is the reason why the Pod did not succeed.
pub async fn run_pod_to_completion(
    connection: &Connection,
    pod: &Pod,
    timeout: Duration,
) -> Result<Result<String, StatusReason>> {
    let wait_for_log = async |name: &str| -> Result<Result<String, StatusReason>> {
        let params = LogParams { limit_bytes: Some(MAX_LOG_BYTES), ..Default::default() };
        Ok(match wait_for_phase(connection, name, PodPhase::Succeeded, timeout).await? {
            Ok(()) => Ok(connection.api::<Pod>().logs(name, &params).await?),
            Err(reason) => Err(reason),
        })
    };
    run_with_helper_pod(connection, pod, wait_for_log).await
}

/// Waits until the Pod is in `phase`. The outer error is a failed request, and the inner error is the reason why the
/// Pod did not reach the phase.
pub async fn wait_for_phase(
    connection: &Connection,
    name: &str,
    phase: PodPhase,
    timeout: Duration,
) -> Result<Result<(), StatusReason>> {
    let is_done = |pod: &Pod| !matches!(check_progress(pod, phase), Progress::Waiting(_));
    let pod = wait_for_object(&connection.api(), name, timeout, is_done).await?;
    let pod = pod.with_context(|| format!("the helper Pod {name} was deleted"))?;
    Ok(match check_progress(&pod, phase) {
        Progress::Reached => Ok(()),
        Progress::Failed(reason) | Progress::Waiting(Some(reason)) => Err(reason),
        Progress::Waiting(None) => {
            let cause = match list_pod_warnings(&connection.kube, &connection.namespace).await {
                Ok(mut warnings) => pod.uid().and_then(|uid| warnings.remove(&uid)),
                Err(error) => Some(format!("its Events may have the cause, but {error}")),
            };
            let suffix = cause.map_or_else(String::new, |cause| format!("; {cause}"));
            let message = format!("Pod {name} did not reach the phase {} within {timeout:?}{suffix}", phase.as_str());
            Err(StatusReason::new(Reason::PodNotStarting, message))
        }
    })
}

enum Progress {
    Reached,
    /// The Pod may still reach the phase. The value is a transient problem that delays it.
    Waiting(Option<StatusReason>),
    Failed(StatusReason),
}

fn check_progress(pod: &Pod, phase: PodPhase) -> Progress {
    let is_in_phase = pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some(phase.as_str()));
    let view = PodView::from_object(pod.clone());
    match (view.start_problem, view.crash) {
        (Some(problem), _) if problem.is_transient => Progress::Waiting(Some(problem.reason)),
        (Some(problem), _) => Progress::Failed(problem.reason),
        (None, Some(crash)) => Progress::Failed(crash),
        (None, None) if is_in_phase => Progress::Reached,
        (None, None) => view.disruption.map_or(Progress::Waiting(None), Progress::Failed),
    }
}
