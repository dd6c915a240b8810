//! The one function that decides what a reconciliation does.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    ownership,
    poll_decision::decide_poll,
    snapshot::Snapshot,
    state::{ValidationInputs, WarmPoolState},
    status::{StatusUpdate, plan_status},
    usage::SessionUsage,
    warm_pool::{WarmPoolPlan, plan_warm_pool},
};
use crate::{
    builders::Template,
    cache::PodView,
    crd::{Reason, StatusReason},
};

/// The time between two reconciliations when nothing changes.
const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// A burst of work items changes the session counts hundreds of times a second.
const MIN_STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// Limits the rate of writes when another controller keeps changing the NetworkPolicy.
const MIN_VALIDATION_INTERVAL: Duration = Duration::from_millis(200);
/// How long a Pod may take to start before its Events are read, and the time between two reads.
const POD_EVENTS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Plan {
    /// The actions are independent of each other, so they can run concurrently.
    pub actions: Vec<PlannedAction>,
    /// The state that the next plan and the poller start from.
    pub warm_pool: WarmPoolState,
    /// When to reconcile again if nothing changes before.
    pub requeue_at: Instant,
}

#[derive(Debug)]
pub enum PlannedAction {
    /// Apply the NetworkPolicy, build the templates, and dry-run a Pod of each profile and a PVC.
    Validate(Box<ValidationInputs>),
    CreateWarmPod(Arc<Template>),
    /// Delete the warm Pod, the Secret and the PVC with this name.
    DeleteWarmPod(String),
    /// Copy the kubelet's latest warning about each of these Pods into an annotation of the Pod.
    ExplainStuckPods(Vec<Arc<PodView>>),
    WriteStatus(Box<StatusUpdate>),
}

pub fn plan(snapshot: &Snapshot) -> Plan {
    let (state, now) = (&snapshot.environment.state, snapshot.now.monotonic);
    let usage = snapshot.compute_usage();
    let mut actions = Vec::new();

    // While no template is known, every existing warm Pod would look obsolete.
    let manages_pool = ownership::owns_objects(snapshot)
        && state.validation.as_ref().is_some_and(|validation| !validation.result.is_inconclusive());
    let WarmPoolPlan { state: warm_pool, creations, deletions, replan_at } =
        if manages_pool { plan_warm_pool(snapshot, &usage) } else { WarmPoolPlan::default() };
    let mut requeue_at = replan_at.unwrap_or(now + IDLE_INTERVAL);
    actions.extend(deletions.into_iter().map(PlannedAction::DeleteWarmPod));

    let inputs = collect_validation_inputs(snapshot, &usage);
    let (validate_at, are_templates_current) = match &state.validation {
        Some(validation) if validation.result.inputs == inputs => (validation.expires_at, true),
        Some(validation) => (validation.completed_at + MIN_VALIDATION_INTERVAL, false),
        None => (now, false),
    };
    if are_templates_current {
        actions.extend(creations.into_iter().map(PlannedAction::CreateWarmPod));
    }
    if now >= validate_at {
        actions.push(PlannedAction::Validate(Box::new(inputs)));
    } else {
        requeue_at = requeue_at.min(validate_at);
    }

    let stuck_pods = list_stuck_pods(snapshot);
    if !stuck_pods.is_empty() && state.pod_events_read_at.is_none_or(|read_at| now >= read_at + POD_EVENTS_INTERVAL) {
        actions.push(PlannedAction::ExplainStuckPods(stuck_pods));
    }

    // The status shows the decision that the poller makes from the updated circuit breakers.
    let mut updated = snapshot.clone();
    Arc::make_mut(&mut updated.environment.state).warm_pool = warm_pool.clone();
    if let Some(update) = plan_status(&updated, &usage, &decide_poll(&updated, &usage)) {
        match state.status_written_at.map(|written_at| written_at + MIN_STATUS_INTERVAL) {
            Some(write_at) if now < write_at => requeue_at = requeue_at.min(write_at),
            _ => actions.push(PlannedAction::WriteStatus(Box::new(update))),
        }
    }
    Plan { actions, warm_pool, requeue_at }
}

/// The scheduled Pods that are slow to start for a cause that their status does not give. The kubelet reports a volume
/// that does not mount, or a Pod sandbox that it cannot create, only in Events.
fn list_stuck_pods(snapshot: &Snapshot) -> Vec<Arc<PodView>> {
    let stuck_pods = snapshot.objects.pods.iter().filter(|pod| {
        pod.is_starting()
            && pod.is_scheduled()
            && pod.start_problem.as_ref().is_none_or(|problem| problem.is_transient)
            && pod.created_at <= snapshot.now.wall - POD_EVENTS_INTERVAL
    });
    stuck_pods.cloned().collect()
}

fn collect_validation_inputs(snapshot: &Snapshot, usage: &SessionUsage) -> ValidationInputs {
    // A spec with an unreadable field is incomplete, so no NetworkPolicy or template may be built from it.
    let parse_error = snapshot.environment.resource.get_parse_error();
    ValidationInputs {
        generation: snapshot.environment.generation(),
        conflict: (parse_error.map(|message| StatusReason::new(Reason::InvalidSpec, message)))
            .or_else(|| ownership::find_duplicate(snapshot))
            .or_else(|| ownership::find_exposed_key(snapshot)),
        network_policy: snapshot.network_policy.as_ref().and_then(|policy| policy.spec.clone()),
        refused_pod_count: usage.refused_pod_count,
    }
}
