//! Whether an environment's work queue may be polled. A poll is made only when a Pod could start.

use std::time::Duration;

use super::{
    quota::{QuotaDecision, QuotaSnapshot},
    readiness::{Readiness, evaluate_readiness, find_profile_problem},
    snapshot::Snapshot,
    state::{EnvironmentState, MAX_RECLAIM_WINDOW, QuotaWait},
    usage::SessionUsage,
};
use crate::crd::{DEFAULT_PROFILE, Reason, StatusReason};

/// More concurrent claims would only queue at the API server, while the 5 s that each has for its ack run out.
const MAX_CONCURRENT_CLAIMS: usize = 32;
/// How long an environment keeps its position at a quota that other workloads fill. It covers the delay between the end
/// of one of the operator's Pods and the update of the quota's `status.used`.
const BLOCKED_POSITION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the API hides a polled work item that has no ack.
const DEFAULT_RECLAIM_WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq)]
pub enum PollDecision {
    Poll,
    /// A pause that is too short to show in the status.
    Defer(Deferral),
    AtCapacity(CapacityLimit, StatusReason),
    Suspended,
    /// The API has responded with HTTP 429.
    RateLimited,
    /// The readiness checks have not finished.
    Checking,
    NotReady(StatusReason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deferral {
    /// Another environment is first in line for the free capacity of a ResourceQuota.
    QuotaReservedForOthers,
    /// Too many work items are between their poll and their ack.
    ClaimsInProgress,
}

/// What prevents another Pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CapacityLimit {
    MaxSessions,
    QuotaUsedByOperator,
    QuotaUsedByOtherWorkloads,
    /// The cached quotas have capacity, but a quota refused the Pod's dry run.
    QuotaRefusedDryRun,
}

pub fn decide_poll(snapshot: &Snapshot, usage: &SessionUsage) -> PollDecision {
    let (spec, state) = (&snapshot.environment.resource.spec, &snapshot.environment.state);
    match evaluate_readiness(snapshot) {
        Readiness::Ready => {}
        // The key cannot be verified during the pause.
        Readiness::Checking if snapshot.is_rate_limited => return PollDecision::NotReady(explain_rate_limit()),
        Readiness::Checking => return PollDecision::Checking,
        Readiness::NotReady(reason) => return PollDecision::NotReady(reason),
    }
    if spec.is_suspended() {
        return PollDecision::Suspended;
    }
    if snapshot.is_rate_limited {
        return PollDecision::RateLimited;
    }
    if !usage.has_free_slot(spec.max_sessions) {
        let message = format!("all {} session slots of spec.maxSessions are in use", spec.max_sessions);
        return PollDecision::AtCapacity(CapacityLimit::MaxSessions, StatusReason::new(Reason::AtMaxSessions, message));
    }
    // A work item's profile is not known before the poll, so the default profile stands in for it.
    match QuotaSnapshot::new(snapshot, usage).decide_session_pod(&state.get_quota_usage(DEFAULT_PROFILE)) {
        QuotaDecision::Available => {}
        QuotaDecision::ReservedForOthers => return PollDecision::Defer(Deferral::QuotaReservedForOthers),
        QuotaDecision::UsedByOperator(reason) => {
            return PollDecision::AtCapacity(CapacityLimit::QuotaUsedByOperator, reason);
        }
        QuotaDecision::UsedByOtherWorkloads(reason) => {
            return PollDecision::AtCapacity(CapacityLimit::QuotaUsedByOtherWorkloads, reason);
        }
    }
    // If warm Pods fill the quota, a claimed session takes one or has one evicted.
    if let Some(refusal) = state.validation.as_ref().and_then(|validation| validation.result.find_quota_refusal())
        && snapshot.list_namespace_environments().all(|environment| environment.state.warm_pool.ready_pod_count == 0)
    {
        return PollDecision::AtCapacity(CapacityLimit::QuotaRefusedDryRun, refusal.clone());
    }
    if state.reserved_slots.len() >= MAX_CONCURRENT_CLAIMS {
        return PollDecision::Defer(Deferral::ClaimsInProgress);
    }
    PollDecision::Poll
}

/// Returns how long a work item without an ack stays hidden from the next poll, if that is not the API's default.
///
/// The work items of a blocked profile are left without an ack, and the API offers them again before newer ones. One
/// second for each of them limits them to one poll a second, so that they cannot crowd out the other profiles.
pub fn get_reclaim_window(state: &EnvironmentState) -> Option<Duration> {
    let blocked = state.deferred_work.values().filter(|work| find_profile_problem(state, &work.profile).is_some());
    let window = Duration::from_secs(blocked.count() as u64).min(MAX_RECLAIM_WINDOW);
    (window > DEFAULT_RECLAIM_WINDOW).then_some(window)
}

pub fn explain_rate_limit() -> StatusReason {
    let message = "the API responded with HTTP 429; polls pause for its Retry-After, and for at most 60s at a time";
    StatusReason::new(Reason::RateLimited, message)
}

/// Returns the environment's position among those that wait for a quota, after `decision`.
pub fn update_quota_wait(snapshot: &Snapshot, decision: &PollDecision) -> QuotaWait {
    let (state, now) = (&snapshot.environment.state, snapshot.now.monotonic);
    let QuotaWait { started_at, blocked_since } = state.quota_wait;
    let has_queued_work = state.queue.depth > 0;
    let (is_waiting, blocked_since) = match decision {
        // The environment keeps its position until its poll starts.
        PollDecision::Poll | PollDecision::Defer(Deferral::ClaimsInProgress) => (started_at.is_some(), None),
        PollDecision::Defer(Deferral::QuotaReservedForOthers) => (true, None),
        PollDecision::AtCapacity(CapacityLimit::QuotaUsedByOperator, _) => (has_queued_work, None),
        PollDecision::AtCapacity(CapacityLimit::QuotaUsedByOtherWorkloads | CapacityLimit::QuotaRefusedDryRun, _) => {
            let blocked_since = blocked_since.unwrap_or(now);
            (has_queued_work && now < blocked_since + BLOCKED_POSITION_TIMEOUT, Some(blocked_since))
        }
        PollDecision::AtCapacity(CapacityLimit::MaxSessions, _)
        | PollDecision::Suspended
        | PollDecision::RateLimited
        | PollDecision::Checking
        | PollDecision::NotReady(_) => (false, None),
    };
    QuotaWait { started_at: is_waiting.then(|| started_at.unwrap_or(now)), blocked_since }
}
