//! What the operator knows about an environment beyond its Kubernetes objects.
//!
//! The state lives only in the leader's memory, and a new leader rebuilds it. It changes only through
//! [`EnvironmentState::apply_event`].

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::Timestamp;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use tokio::time::Instant;

use super::{circuit_breaker::CircuitBreaker, usage::ReservedSlot};
use crate::{
    builders::Template,
    cache::PodQuotaUsage,
    crd::{DEFAULT_PROFILE, Reason, StatusReason},
};

/// With `warmPool.maxSize`, the pool's size follows the number of new sessions in this window.
pub const DEMAND_WINDOW: Duration = Duration::from_secs(60);
/// The longest time for which a poll asks the API to hide work items that have no ack.
pub const MAX_RECLAIM_WINDOW: Duration = Duration::from_mins(4);
/// Admission rules and LimitRanges can change without an event that the operator watches.
const REVALIDATION_INTERVAL: Duration = Duration::from_mins(10);
const VALIDATION_RETRY: ExponentialBuilder = build_retry_policy(Duration::from_millis(500), Duration::from_secs(4));
const WARM_POD_RETRY: ExponentialBuilder = build_retry_policy(Duration::from_secs(1), Duration::from_secs(30));

#[derive(Clone, Default)]
pub struct EnvironmentState {
    pub credential: KeyState,
    /// The latest validation. `None` until the first one has finished.
    pub validation: Option<CompletedValidation>,
    pub queue: QueueState,
    /// The work items that another worker acknowledged and never started.
    pub abandoned_work_count: u32,
    pub poll_activity: PollActivity,
    pub quota_wait: QuotaWait,
    pub reserved_slots: Vec<ReservedSlot>,
    /// The sessions of the last [`DEMAND_WINDOW`] that a warm Pod could have served, oldest first.
    pub arrivals: VecDeque<Arrival>,
    /// By work item id.
    pub deferred_work: BTreeMap<String, DeferredWork>,
    pub warm_pool: WarmPoolState,
    pub status_written_at: Option<Instant>,
    pub pod_events_read_at: Option<Instant>,
}

/// The environment key, and whether the API accepted it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum KeyState {
    /// The key's Secret has not been read yet.
    #[default]
    Unread,
    /// The Secret has no usable key, or `spec.baseUrl` is not allowed.
    Invalid(StatusReason),
    /// The API has not answered a request with this key yet.
    Unverified,
    Accepted,
    /// The API refused the key, does not know the environment, or cannot be reached.
    Failing(StatusReason),
}

/// What a validation depends on. It is repeated as soon as one of these changes.
#[derive(Clone, Debug, PartialEq)]
pub struct ValidationInputs {
    pub generation: i64,
    /// Why no Pod may be created because of another environment.
    pub conflict: Option<StatusReason>,
    pub network_policy: Option<NetworkPolicySpec>,
    /// A session's refused Pod suggests that an admission rule has changed.
    pub refused_pod_count: u32,
}

/// The result of applying the NetworkPolicy, building the templates and dry-running a Pod and a PVC.
#[derive(Clone)]
pub struct Validation {
    pub inputs: ValidationInputs,
    /// A problem that affects every profile.
    pub problem: Option<StatusReason>,
    /// By profile name. Empty while no Pod may be created.
    pub profiles: BTreeMap<String, ValidatedProfile>,
}

#[derive(Clone)]
pub struct ValidatedProfile {
    pub template: Arc<Template>,
    pub quota_usage: Arc<PodQuotaUsage>,
    pub admission: Admission,
}

/// The result of a Pod's dry run.
#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    Admitted,
    /// A quota refused the Pod, so its quota usage is an estimate that lacks what admission adds.
    OverQuota(StatusReason),
    Failed(StatusReason),
}

#[derive(Clone)]
pub struct CompletedValidation {
    pub result: Validation,
    pub completed_at: Instant,
    /// When to repeat it even if its inputs have not changed.
    pub expires_at: Instant,
    consecutive_failures: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueState {
    pub depth: u32,
    pub oldest_queued_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PollActivity {
    #[default]
    Idle,
    /// A poll is in flight. It can return a work item, so it counts as one Pod against the namespace's quotas.
    Polling,
}

/// An environment's position among those that wait for the same ResourceQuota.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QuotaWait {
    /// The environment with the earliest start polls first. `None` while it does not wait.
    pub started_at: Option<Instant>,
    /// Since when its Pod would not fit even without the operator's other Pods.
    pub blocked_since: Option<Instant>,
}

#[derive(Clone)]
pub struct Arrival {
    pub profile: String,
    pub arrived_at: Instant,
}

/// A polled work item that was left in the queue, because its profile cannot serve it.
#[derive(Clone)]
pub struct DeferredWork {
    pub profile: String,
    pub deferred_at: Instant,
}

#[derive(Clone, Default)]
pub struct WarmPoolState {
    /// By template hash.
    pub templates: BTreeMap<String, TemplatePoolState>,
    pub ready_pod_count: u32,
}

/// The state of one template's Pods. No template's state affects another's.
#[derive(Clone, Default)]
pub struct TemplatePoolState {
    pub breaker: CircuitBreaker,
    /// A storage quota has refused a warm Pod's PVC since the last plan.
    pub was_pvc_over_quota: bool,
    pub ready_pod_count: usize,
    pub consecutive_failures: usize,
    /// No warm Pod is created before this time.
    pub create_not_before: Option<Instant>,
}

/// The result of a task or an action.
pub enum StateEvent {
    KeyChecked(KeyState),
    Validated(Box<Validation>),
    QueueMeasured(QueueState),
    AbandonedWorkCounted(u32),
    QuotaWaitUpdated(QuotaWait),
    PollStarted,
    PollFinished,
    /// A work item was passed to its session. `warm_profile` is its profile, if a warm Pod could have served it.
    WorkItemDispatched {
        warm_profile: Option<String>,
    },
    WorkItemDeferred {
        work_id: String,
        profile: String,
    },
    SlotReserved(ReservedSlot),
    SlotReleased(ReservedSlot),
    WarmPoolPlanned(WarmPoolState),
    WarmPodFailed {
        template_hash: String,
    },
    /// A storage quota refused a warm Pod's PVC.
    WarmPvcOverQuota {
        template_hash: String,
    },
    StatusWritten,
    PodEventsRead,
}

impl EnvironmentState {
    /// Returns whether the event can change a decision, so that the environment must be reconciled.
    pub fn apply_event(&mut self, event: StateEvent, now: Instant) -> bool {
        match event {
            // Each failure's message has another request ID, which is not worth a status write.
            StateEvent::KeyChecked(KeyState::Failing(failure)) if matches!(&self.credential, KeyState::Failing(first) if first.reason == failure.reason) =>
                {}
            StateEvent::KeyChecked(key) => return replace_if_changed(&mut self.credential, key),
            StateEvent::QueueMeasured(queue) => return replace_if_changed(&mut self.queue, queue),
            StateEvent::AbandonedWorkCounted(count) => {
                return replace_if_changed(&mut self.abandoned_work_count, count);
            }
            StateEvent::Validated(validation) => {
                self.validation = Some(CompletedValidation::new(*validation, self.validation.as_ref(), now));
                return true;
            }
            StateEvent::SlotReserved(slot) => {
                self.reserved_slots.push(slot);
                return true;
            }
            StateEvent::SlotReleased(slot) => {
                let index = self.reserved_slots.iter().position(|reserved| *reserved == slot);
                return index.map(|index| self.reserved_slots.remove(index)).is_some();
            }
            StateEvent::WarmPoolPlanned(warm_pool) => {
                let previous = std::mem::replace(&mut self.warm_pool, warm_pool);
                return !previous.list_blocking_failures().eq(self.warm_pool.list_blocking_failures());
            }
            StateEvent::QuotaWaitUpdated(wait) => self.quota_wait = wait,
            StateEvent::PollStarted => (self.poll_activity, self.quota_wait.started_at) = (PollActivity::Polling, None),
            StateEvent::PollFinished => self.poll_activity = PollActivity::Idle,
            StateEvent::WorkItemDispatched { warm_profile } => {
                self.queue.depth = self.queue.depth.saturating_sub(1);
                while self.arrivals.pop_front_if(|arrival| now >= arrival.arrived_at + DEMAND_WINDOW).is_some() {}
                self.arrivals.extend(warm_profile.map(|profile| Arrival { profile, arrived_at: now }));
            }
            StateEvent::WarmPodFailed { template_hash } => {
                self.warm_pool.templates.entry(template_hash).or_default().back_off(now);
            }
            StateEvent::WarmPvcOverQuota { template_hash } => {
                self.warm_pool.templates.entry(template_hash).or_default().was_pvc_over_quota = true;
                return true;
            }
            StateEvent::WorkItemDeferred { work_id, profile } => {
                // A work item that is not offered again within two windows was stopped or served.
                self.deferred_work.retain(|_, work| now < work.deferred_at + 2 * MAX_RECLAIM_WINDOW);
                self.deferred_work.insert(work_id, DeferredWork { profile, deferred_at: now });
            }
            StateEvent::StatusWritten => self.status_written_at = Some(now),
            StateEvent::PodEventsRead => self.pod_events_read_at = Some(now),
        }
        false
    }

    /// The profiles that Pods may be created from.
    pub fn list_profiles(&self) -> impl Iterator<Item = (&String, &ValidatedProfile)> {
        self.validation.iter().flat_map(|validation| &validation.result.profiles)
    }

    pub fn get_profile(&self, profile: &str) -> Option<&ValidatedProfile> {
        self.validation.as_ref()?.result.profiles.get(profile)
    }

    pub fn get_quota_usage(&self, profile: &str) -> Arc<PodQuotaUsage> {
        self.get_profile(profile).map(|profile| profile.quota_usage.clone()).unwrap_or_default()
    }
}

impl KeyState {
    /// Whether there is a key to send requests with.
    pub fn is_loaded(&self) -> bool {
        !matches!(self, Self::Unread | Self::Invalid(_))
    }
}

impl Validation {
    /// Whether the templates are unknown only because a request failed. Existing warm Pods may then still be current.
    pub fn is_inconclusive(&self) -> bool {
        let is_request_failure =
            |problem: &StatusReason| matches!(problem.reason, Reason::CanaryUnreachable | Reason::NetworkPolicyFailed);
        self.profiles.is_empty() && self.problem.as_ref().is_some_and(is_request_failure)
    }

    /// Returns the first failed dry run of a Pod, or else the problem that affects every profile.
    pub fn find_failure(&self) -> Option<&StatusReason> {
        let failed_dry_run = self.profiles.values().find_map(|profile| match &profile.admission {
            Admission::Failed(reason) => Some(reason),
            Admission::Admitted | Admission::OverQuota(_) => None,
        });
        failed_dry_run.or(self.problem.as_ref())
    }

    /// Returns the refusal if a quota refused the default profile's Pod.
    pub fn find_quota_refusal(&self) -> Option<&StatusReason> {
        match &self.profiles.get(DEFAULT_PROFILE)?.admission {
            Admission::OverQuota(reason) => Some(reason),
            Admission::Admitted | Admission::Failed(_) => None,
        }
    }
}

impl CompletedValidation {
    fn new(mut result: Validation, previous: Option<&Self>, now: Instant) -> Self {
        // One failed connection to the canary says nothing about the templates, so the last good ones stay.
        if let Some(previous) = previous
            && result.problem.as_ref().is_some_and(|problem| problem.reason == Reason::CanaryUnreachable)
        {
            result.profiles.clone_from(&previous.result.profiles);
        }
        let previous_failures = previous.map_or(0, |previous| previous.consecutive_failures);
        let (consecutive_failures, lifetime) = match result.find_failure().or(result.find_quota_refusal()) {
            Some(_) => (previous_failures + 1, get_retry_delay(VALIDATION_RETRY, previous_failures)),
            None => (0, REVALIDATION_INTERVAL),
        };
        Self { result, completed_at: now, expires_at: now + lifetime, consecutive_failures }
    }
}

impl WarmPoolState {
    fn list_blocking_failures(&self) -> impl Iterator<Item = &StatusReason> {
        self.templates.values().filter_map(|template| template.find_blocking_failure())
    }
}

impl TemplatePoolState {
    /// Returns why the template cannot serve a session. A ready warm Pod can serve one whatever another Pod does,
    /// unless the failure is of a kind that shows only after a Pod looks ready.
    pub fn find_blocking_failure(&self) -> Option<&StatusReason> {
        self.breaker.get_open_reason().filter(|_| self.ready_pod_count == 0 || self.breaker.requires_probation())
    }

    /// Delays the next warm Pod. Failures of Pods that were created together count once.
    pub fn back_off(&mut self, now: Instant) {
        if self.create_not_before.is_none_or(|time| time <= now) {
            self.create_not_before = Some(now + get_retry_delay(WARM_POD_RETRY, self.consecutive_failures));
            self.consecutive_failures += 1;
        }
    }
}

const fn build_retry_policy(min_delay: Duration, max_delay: Duration) -> ExponentialBuilder {
    ExponentialBuilder::new().with_min_delay(min_delay).with_max_delay(max_delay).with_max_times(8)
}

fn get_retry_delay(policy: ExponentialBuilder, previous_failures: usize) -> Duration {
    policy.build().take(previous_failures + 1).last().expect("the policy has at least one delay")
}

fn replace_if_changed<T: PartialEq>(field: &mut T, value: T) -> bool {
    std::mem::replace(field, value) != *field
}
