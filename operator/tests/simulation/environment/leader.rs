//! Executes the production planner's actions, and polls when the production poll decision allows it.

use std::sync::Arc;

use sandbox_operator::{
    cache::{CacheKey, Role},
    controllers::environment::{
        planner::{PlannedAction, plan},
        poll_decision::{PollDecision, decide_poll, get_reclaim_window},
        readiness::find_profile_problem,
        snapshot::{Environment, Snapshot},
        state::{Admission, KeyState, StateEvent, ValidatedProfile, Validation, ValidationInputs},
        warm_pool::select_warm_pod,
    },
    crd::{Phase, Reason, Run, SelfHostedEnvironment, SessionStatus, StatusReason, WorkspaceKind},
};
use tokio::time::Instant;

use super::{
    cluster::Cluster,
    faults::{Faults, PROFILES, ProfileFault, Seconds},
};
use crate::fault_schedule::trace;

/// How long the API hides a work item that has no ack, unless the poll asks for another time.
const DEFAULT_RECLAIM_WINDOW: Seconds = 5;

/// A deliberate bug, which the liveness checks must detect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mutation {
    /// Does not poll while any profile has a problem.
    BlockEveryProfile,
    /// Never deletes a warm Pod that has not started.
    KeepStuckWarmPods,
    /// Writes no status once `Ready` is true.
    KeepReadyStatus,
}

pub struct WorkItem {
    pub name: String,
    pub profile_index: usize,
    pub state: ItemState,
}

pub enum ItemState {
    Queued {
        polled_at: Option<Seconds>,
    },
    /// The Pod is `None` while admission refuses it.
    Claimed {
        claimed_at: Seconds,
        pod_name: Option<String>,
    },
}

pub struct Leader {
    environment: Environment,
    mutation: Option<Mutation>,
    /// `None` if a reconciliation is queued.
    requeue_at: Option<Instant>,
    reconciled_version: u64,
    /// The actions of the reconciliation in progress, and when admission lets them take effect.
    pending_actions: Option<(Seconds, Vec<PlannedAction>)>,
}

impl Leader {
    pub fn new(resource: Arc<SelfHostedEnvironment>, mutation: Option<Mutation>) -> Self {
        let key = CacheKey { namespace: "agents".into(), id: resource.spec.environment_id.clone() };
        let environment = Environment::new(key, resource, Arc::default());
        Self { environment, mutation, requeue_at: None, reconciled_version: 0, pending_actions: None }
    }

    pub fn get_resource(&self) -> &Arc<SelfHostedEnvironment> {
        &self.environment.resource
    }

    /// As in the `Controller`, only a change or the requeue time starts a reconciliation, and one runs at a time.
    pub fn reconcile(&mut self, cluster: &mut Cluster, faults: &Faults) {
        let is_due = self.requeue_at.is_none_or(|requeue_at| faults.get_clock().monotonic >= requeue_at);
        if self.pending_actions.is_none() && (is_due || self.reconciled_version != cluster.resource_version) {
            let plan = plan(&self.take_snapshot(cluster, faults));
            (self.requeue_at, self.reconciled_version) = (Some(plan.requeue_at), cluster.resource_version);
            self.record_event(StateEvent::WarmPoolPlanned(plan.warm_pool), faults);
            let latency = if plan.actions.is_empty() { 0 } else { faults.admission_latency };
            self.pending_actions = Some((faults.now + latency, plan.actions));
        }
        let due_actions = self.pending_actions.take_if(|(takes_effect_at, _)| faults.now >= *takes_effect_at);
        for action in due_actions.into_iter().flat_map(|(_, actions)| actions) {
            self.execute_action(action, cluster, faults);
        }
        self.record_event(StateEvent::KeyChecked(KeyState::Accepted), faults);
    }

    /// Sends one poll, which returns the oldest visible work item. Returns whether that item was left in the queue.
    pub fn poll_queue(&mut self, items: &mut [WorkItem], cluster: &mut Cluster, faults: &Faults) -> bool {
        let state = &self.environment.state;
        let window = get_reclaim_window(state).map_or(DEFAULT_RECLAIM_WINDOW, |window| window.as_secs());
        let Some(item) = items.iter_mut().find(|item| {
            matches!(item.state, ItemState::Queued { polled_at } if polled_at.is_none_or(|at| faults.now >= at + window))
        }) else {
            return false;
        };
        let snapshot = self.take_snapshot(cluster, faults);
        let usage = snapshot.compute_usage();
        let is_blocked = |profile: &str| find_profile_problem(state, profile).is_some();
        if decide_poll(&snapshot, &usage) != PollDecision::Poll
            || (self.mutation == Some(Mutation::BlockEveryProfile) && PROFILES.into_iter().any(is_blocked))
        {
            return false;
        }
        let profile = PROFILES[item.profile_index];
        if is_blocked(profile) {
            item.state = ItemState::Queued { polled_at: Some(faults.now) };
            self.record_event(
                StateEvent::WorkItemDeferred { work_id: item.name.clone(), profile: profile.into() },
                faults,
            );
            return true;
        }
        let template_hash = &cluster.templates[item.profile_index].hash;
        let warm_pod = select_warm_pod(&snapshot.objects, &usage, template_hash, WorkspaceKind::Ephemeral);
        let pod_name = (warm_pod.map(|pod| pod.name.clone()))
            .or_else(|| cluster.create_pod(item.profile_index, Role::Session, faults));
        trace!(faults, "{}: claimed with {pod_name:?}", item.name);
        store_run(item, pod_name.clone(), cluster, faults);
        item.state = ItemState::Claimed { claimed_at: faults.now, pod_name };
        self.record_event(StateEvent::WorkItemDispatched { warm_profile: Some(profile.into()) }, faults);
        false
    }

    fn execute_action(&mut self, action: PlannedAction, cluster: &mut Cluster, faults: &Faults) {
        match action {
            PlannedAction::Validate(inputs) => {
                self.record_event(StateEvent::Validated(Box::new(validate(*inputs, cluster, faults))), faults);
            }
            PlannedAction::CreateWarmPod(template) => {
                let profile_index = cluster.templates.iter().position(|known| known.hash == template.hash).unwrap();
                if cluster.create_pod(profile_index, Role::Warm, faults).is_none() {
                    self.record_event(StateEvent::WarmPodFailed { template_hash: template.hash.clone() }, faults);
                    // The error policy requeues the environment.
                    self.requeue_at = None;
                }
            }
            PlannedAction::DeleteWarmPod(name) => {
                let is_assigned = self.take_snapshot(cluster, faults).compute_usage().assigned_pods.contains(&*name);
                if !is_assigned && (self.mutation != Some(Mutation::KeepStuckWarmPods) || cluster.is_serving(&name)) {
                    cluster.delete_objects(&name, faults);
                }
            }
            PlannedAction::ExplainStuckPods(_) => self.record_event(StateEvent::PodEventsRead, faults),
            PlannedAction::WriteStatus(update) => {
                let status = &mut Arc::make_mut(&mut self.environment.resource).status;
                let is_ready = status.as_ref().is_some_and(|status| status.is_ready());
                if !is_ready || self.mutation != Some(Mutation::KeepReadyStatus) {
                    trace!(faults, "ready: {}, {:?}", update.status.is_ready(), update.status.profiles);
                    *status = Some(update.status);
                }
                self.record_event(StateEvent::StatusWritten, faults);
            }
        }
    }

    fn record_event(&mut self, event: StateEvent, faults: &Faults) {
        if Arc::make_mut(&mut self.environment.state).apply_event(event, faults.get_clock().monotonic) {
            self.requeue_at = None;
        }
    }

    fn take_snapshot(&self, cluster: &Cluster, faults: &Faults) -> Snapshot {
        Snapshot {
            now: faults.get_clock(),
            environment: self.environment.clone(),
            objects: cluster.objects.clone(),
            network_policy: None,
            peers: Vec::new(),
            is_rate_limited: false,
            quotas: None,
        }
    }
}

/// Stores the `SandboxSession` of a claimed work item. Without a Pod, it reports that admission refused one.
pub fn store_run(item: &WorkItem, pod_name: Option<String>, cluster: &mut Cluster, faults: &Faults) {
    let now = faults.get_clock().wall;
    let status = SessionStatus {
        phase: if pod_name.is_some() { Phase::Starting } else { Phase::Pending },
        reason: pod_name.is_none().then_some(Reason::PodRefused),
        run: Some(Run::new(item.name.clone(), String::new(), PROFILES[item.profile_index].into(), now)),
        pod: pod_name,
        ..SessionStatus::new_sleeping(now)
    };
    cluster.store_session(&item.name, status, faults);
}

fn validate(inputs: ValidationInputs, cluster: &Cluster, faults: &Faults) -> Validation {
    if faults.occurs(faults.canary_failure_rate) {
        let problem = Some(StatusReason::new(Reason::CanaryUnreachable, ""));
        return Validation { inputs, problem, profiles: Default::default() };
    }
    let profiles = cluster.templates.iter().enumerate().map(|(index, template)| {
        let admission = match faults.get_profile_fault(index) {
            Some(ProfileFault::AdmissionRefuses) => Admission::Failed(StatusReason::new(Reason::PodRefused, "")),
            _ => Admission::Admitted,
        };
        (
            PROFILES[index].into(),
            ValidatedProfile { template: template.clone(), quota_usage: Arc::default(), admission },
        )
    });
    Validation { inputs, problem: None, profiles: profiles.collect() }
}
