//! Builds an environment's status, and the Events that announce a change of it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::runtime::events::EventType;

use super::{
    ownership,
    poll_decision::{PollDecision, explain_rate_limit},
    readiness::find_profile_problem,
    snapshot::Snapshot,
    usage::SessionUsage,
};
use crate::{
    cache::EnvironmentObjects,
    crd::{EnvironmentStatus, ProfileStatus, QueueStatus, Reason, StatusReason},
};

/// As in kstatus, `Reconciling` and `Stalled` appear only while they are true.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ConditionType {
    Ready,
    Claiming,
    Reconciling,
    Stalled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ConditionStatus {
    True,
    False,
}

struct DesiredCondition(ConditionType, ConditionStatus, StatusReason);

#[derive(Debug)]
pub struct StatusUpdate {
    pub status: EnvironmentStatus,
    /// To be published once the status is written.
    pub events: Vec<(EventType, StatusReason)>,
}

/// Returns the status that `decision` implies, unless the resource already has it.
pub fn plan_status(snapshot: &Snapshot, usage: &SessionUsage, decision: &PollDecision) -> Option<StatusUpdate> {
    let (state, generation) = (&snapshot.environment.state, snapshot.environment.generation());
    let stored = snapshot.environment.resource.status.clone().unwrap_or_default();
    // A new leader repeats checks whose result the stored status already shows. After an edit of the spec, `Ready`
    // stays true for the previous generation until the validation, which normally takes milliseconds, has a result.
    let is_validated = state.validation.as_ref().is_some_and(|done| done.result.inputs.generation == generation);
    let is_stored_status_valid = stored.observed_generation == generation || (stored.is_ready() && !is_validated);
    if *decision == PollDecision::Checking && is_stored_status_valid {
        return None;
    }
    let profiles = list_profile_statuses(snapshot);
    let mut events = list_profile_events(&profiles, stored.list_profiles());
    let mut conditions = Vec::new();
    for DesiredCondition(condition_type, status, reason) in derive_conditions(decision, &profiles) {
        let (type_, status) = (format!("{condition_type:?}"), format!("{status:?}"));
        let previous = stored.conditions.iter().find(|condition| condition.type_ == type_);
        if previous.is_none_or(|previous| previous.reason != reason.reason.as_str()) {
            events
                .extend(get_event_type(condition_type, &reason.reason).map(|event_type| (event_type, reason.clone())));
        }
        let last_transition_time = (previous.filter(|previous| previous.status == status))
            .map_or(Time(snapshot.now.wall), |previous| previous.last_transition_time.clone());
        conditions.push(Condition {
            type_,
            status,
            reason: reason.reason.to_string(),
            message: reason.message,
            observed_generation: Some(generation),
            last_transition_time,
        });
    }
    let owns_objects = ownership::owns_objects(snapshot);
    let status = EnvironmentStatus {
        observed_generation: generation,
        conditions,
        profiles: (!profiles.is_empty()).then_some(profiles),
        queue: QueueStatus { depth: state.queue.depth, abandoned: state.abandoned_work_count },
        sessions: if owns_objects { usage.counts } else { Default::default() },
        warm_pods: state.warm_pool.ready_pod_count,
        retained_storage: format_bytes(if owns_objects { sum_retained_bytes(&snapshot.objects) } else { 0 }),
    };
    (status != stored).then_some(StatusUpdate { status, events })
}

fn list_profile_statuses(snapshot: &Snapshot) -> Vec<ProfileStatus> {
    let environment = &snapshot.environment;
    let profiles = environment.state.list_profiles().filter(|_| !environment.resource.spec.profiles.is_empty());
    let statuses = profiles.map(|(name, _)| {
        let problem = find_profile_problem(&environment.state, name).cloned();
        let (reason, message) = problem.map(|problem| (problem.reason, problem.message)).unzip();
        ProfileStatus { name: name.clone(), ready: reason.is_none(), reason, message }
    });
    statuses.collect()
}

/// One warning for each profile that is not ready for a new reason.
fn list_profile_events(profiles: &[ProfileStatus], stored: &[ProfileStatus]) -> Vec<(EventType, StatusReason)> {
    let is_stored =
        |profile: &ProfileStatus| stored.iter().any(|old| old.name == profile.name && old.reason == profile.reason);
    let events = profiles.iter().filter(|profile| !is_stored(profile)).filter_map(|profile| {
        let message = format!("{} is not ready: {}", profile.describe(), profile.message.as_ref()?);
        Some((EventType::Warning, StatusReason::new(profile.reason.clone()?, message)))
    });
    events.collect()
}

fn derive_conditions(decision: &PollDecision, profiles: &[ProfileStatus]) -> Vec<DesiredCondition> {
    use ConditionStatus::{False, True};
    use ConditionType::{Claiming, Ready, Reconciling, Stalled};

    let build_ready = |is_claiming, reason: StatusReason| {
        let blocked = profiles.iter().filter(|profile| !profile.ready);
        let notes: String = blocked.map(|profile| format!("; {} is not ready", profile.describe())).collect();
        let serving = StatusReason::new(Reason::Serving, reason.message.clone() + &notes);
        vec![DesiredCondition(Ready, True, serving), DesiredCondition(Claiming, is_claiming, reason)]
    };
    let build_not_ready = |detail, reason: StatusReason| {
        let conditions = [(Ready, False), (Claiming, False), (detail, True)];
        conditions.map(|(condition_type, status)| DesiredCondition(condition_type, status, reason.clone())).into()
    };
    match decision {
        PollDecision::Poll | PollDecision::Defer(_) => {
            build_ready(True, StatusReason::new(Reason::Polling, "the queue is being polled"))
        }
        PollDecision::AtCapacity(_, reason) => build_ready(False, reason.clone()),
        PollDecision::RateLimited => build_ready(False, explain_rate_limit()),
        PollDecision::Suspended => {
            build_ready(False, StatusReason::new(Reason::Suspended, "spec.suspend is set; running sessions finish"))
        }
        PollDecision::Checking => {
            let message = "checking the key, the network policy and the Pod template";
            build_not_ready(Reconciling, StatusReason::new(Reason::Checking, message))
        }
        // These resolve without a person's intervention.
        PollDecision::NotReady(reason)
            if matches!(reason.reason, Reason::ApiUnreachable | Reason::KubernetesError | Reason::RateLimited) =>
        {
            build_not_ready(Reconciling, reason.clone())
        }
        PollDecision::NotReady(reason) => build_not_ready(Stalled, reason.clone()),
    }
}

/// The type of the Event for a condition that has a new reason, if that change gets one.
fn get_event_type(condition_type: ConditionType, reason: &Reason) -> Option<EventType> {
    match (condition_type, reason) {
        (ConditionType::Ready, Reason::Checking) => None,
        (ConditionType::Ready, Reason::Serving) => Some(EventType::Normal),
        (ConditionType::Ready, _) | (ConditionType::Claiming, Reason::QuotaExceeded) => Some(EventType::Warning),
        _ => None,
    }
}

/// The storage that sessions without a Pod have requested.
fn sum_retained_bytes(objects: &EnvironmentObjects) -> u64 {
    (objects.sessions.iter().filter_map(|session| session.status.as_ref()))
        .filter(|status| !status.phase.needs_pod())
        .filter_map(|status| objects.pvcs.get(status.volume_claim.as_ref()?))
        .fold(0, |total, pvc| total.saturating_add(pvc.requested_bytes))
}

/// Formats `bytes` as a Kubernetes quantity, in the largest binary unit that divides it.
fn format_bytes(bytes: u64) -> String {
    let units = [("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)];
    let unit = units.into_iter().find(|(_, shift)| bytes > 0 && bytes.trailing_zeros() >= *shift);
    unit.map_or(bytes.to_string(), |(suffix, shift)| format!("{}{suffix}", bytes >> shift))
}
