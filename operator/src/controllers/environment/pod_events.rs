//! Copies the cause of a stuck Pod from the kubelet's Events into an annotation of the Pod.
//!
//! From there it reaches every reader of the Pod: the session's status, the circuit breaker and `kubectl sandbox`.

use std::sync::Arc;

use futures::future::join_all;
use serde_json::json;

use super::{handle::EnvironmentHandle, state::StateEvent};
use crate::{
    cache::PodView,
    context::Context,
    crd::{Reason, StatusReason, annotation},
    error::RequestError,
    kubelet_events::list_pod_warnings,
};

pub async fn explain_stuck_pods(
    operator: &Context,
    handle: &EnvironmentHandle,
    pods: &[Arc<PodView>],
) -> Result<(), RequestError> {
    handle.record(StateEvent::PodEventsRead);
    let warnings = list_pod_warnings(&operator.kube, &handle.key.namespace).await?;
    let patches = pods.iter().filter_map(|pod| {
        let warning = warnings.get(&pod.uid)?;
        // A warning with the same reason often differs only in an id, which is not worth a write.
        let (event_reason, _) = warning.split_once(':')?;
        if pod.start_problem.as_ref().is_some_and(|problem| problem.reason.message.starts_with(event_reason)) {
            return None;
        }
        let cause = StatusReason::new(Reason::PodNotStarting, warning).message;
        let patch = json!({"metadata": {"uid": pod.uid, "annotations": {annotation::START_PROBLEM: cause}}});
        Some(operator.caches.pods.patch(&handle.key, &pod.name, patch))
    });
    join_all(patches).await.into_iter().collect()
}
