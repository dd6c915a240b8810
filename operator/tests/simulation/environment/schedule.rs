//! Runs one schedule from its seed, and checks its liveness.

use std::sync::Arc;

use sandbox_operator::{builders::Template, cache::Role, config::Config, crd::SelfHostedEnvironment};
use serde_json::{from_value, json};

use super::{
    cluster::Cluster,
    faults::{Faults, PROFILES, SCALE_UP_DELAY, Seconds},
    leader::{ItemState, Leader, Mutation, WorkItem, store_run},
};
use crate::fault_schedule::{draw_bool, trace};

const STEP_DURATION: Seconds = 2;
/// Covers the longest backoff of the warm pool, slow admission, and one poll for each queued work item.
const RECOVERY_MARGIN: Seconds = 90;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LivenessViolation {
    /// The work item's profile has no fault left, and the item is not served within the bound.
    WorkItemNotServed,
    /// A work item failed at its start deadline, although it was claimed after the last fault of its profile.
    FailureWithoutFault,
    ReadyWhileNothingCanBeServed,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub served_items: u64,
    /// The work items that had no Pod at their start deadline.
    pub failed_items: u64,
    /// The polls whose work item was left in the queue, because its profile was not ready.
    pub deferred_polls: u64,
    pub not_ready_steps: u64,
}

struct Schedule<'a> {
    faults: Faults,
    cluster: Cluster,
    leader: Leader,
    /// The work items that are queued or wait for their Pod, oldest first.
    items: Vec<WorkItem>,
    start_deadline: Seconds,
    /// The last time at which `Ready` was false, or no work item was waiting in vain.
    ready_justified_at: Seconds,
    statistics: &'a mut Statistics,
}

pub fn run_schedule(
    seed: u64,
    mutation: Option<Mutation>,
    statistics: &mut Statistics,
) -> Result<(), LivenessViolation> {
    fastrand::seed(seed);
    // One schedule in ten has the default deadline, and the others are shorter so that they run faster.
    let resource = generate_environment((!draw_bool(0.1)).then(|| fastrand::u64(150..240)));
    let (faults, spec) = (Faults::generate(), &resource.spec);
    trace!(faults, "{faults:?}\n{}", json!(spec));
    let templates = [spec, &spec.with_profile(&spec.profiles[0])]
        .map(|spec| Arc::new(Template::new(spec, &Config::default(), None).unwrap()));
    let mut schedule = Schedule {
        cluster: Cluster::new(templates, &faults),
        faults,
        start_deadline: spec.start_deadline().as_secs(),
        leader: Leader::new(Arc::new(resource), mutation),
        items: Vec::new(),
        ready_justified_at: 0,
        statistics,
    };
    while schedule.faults.is_injecting() {
        if schedule.faults.occurs(schedule.faults.failover_rate) {
            trace!(schedule.faults, "a new leader starts");
            schedule.leader = Leader::new(schedule.leader.get_resource().clone(), mutation);
        }
        if draw_bool(0.08) {
            schedule.queue_item(fastrand::usize(..PROFILES.len()));
        }
        schedule.run_step()?;
    }
    (0..PROFILES.len()).for_each(|profile_index| schedule.queue_item(profile_index));
    let ends_at = schedule.faults.now + schedule.get_service_bound();
    while schedule.faults.now <= ends_at && schedule.has_open_check() {
        schedule.run_step()?;
    }
    if schedule.list_servable_items().next().is_some() { Err(LivenessViolation::WorkItemNotServed) } else { Ok(()) }
}

fn generate_environment(start_deadline: Option<Seconds>) -> SelfHostedEnvironment {
    let draw_pool = || json!({"size": fastrand::u32(..3)});
    let spec = json!({
        "environmentId": "env_1",
        "environmentKeySecretRef": {"name": "key"},
        "maxSessions": fastrand::u32(2..10),
        "startDeadline": start_deadline.map(|seconds| format!("{seconds}s")),
        "workspace": {"type": "Ephemeral"},
        "warmPool": draw_pool(),
        "profiles": [{"name": PROFILES[1], "image": "gpu", "warmPool": draw_pool()}],
    });
    let metadata = json!({"name": "coding", "namespace": "agents", "uid": "1", "generation": 1});
    from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

impl Schedule<'_> {
    /// How long a work item may wait after the last fault. A Pod that got stuck just before then keeps its session's
    /// slot, or its breaker open, for at most the start deadline. The next Pod may need a new node.
    fn get_service_bound(&self) -> Seconds {
        self.start_deadline + SCALE_UP_DELAY + RECOVERY_MARGIN
    }

    fn list_servable_items(&self) -> impl Iterator<Item = &WorkItem> {
        self.items.iter().filter(|item| !self.faults.has_permanent_fault(item.profile_index))
    }

    fn has_open_check(&self) -> bool {
        self.list_servable_items().next().is_some() || self.ready_justified_at < self.faults.now
    }

    fn queue_item(&mut self, profile_index: usize) {
        let (name, state) = (format!("item-{}", fastrand::u32(..)), ItemState::Queued { polled_at: None });
        trace!(self.faults, "{name}: queued for profile {profile_index}");
        self.items.push(WorkItem { name, profile_index, state });
    }

    fn run_step(&mut self) -> Result<(), LivenessViolation> {
        self.faults.now += STEP_DURATION;
        self.cluster.start_pods(&self.faults);
        self.leader.reconcile(&mut self.cluster, &self.faults);
        // A poll that returns a work item is followed by the next one at once.
        while self.leader.poll_queue(&mut self.items, &mut self.cluster, &self.faults) {
            self.statistics.deferred_polls += 1;
        }
        self.advance_sessions()?;
        self.check_ready()
    }

    /// Ends each session whose Pod serves or whose start deadline has passed, and retries each refused Pod.
    fn advance_sessions(&mut self) -> Result<(), LivenessViolation> {
        let (cluster, faults) = (&mut self.cluster, &self.faults);
        for mut item in std::mem::take(&mut self.items) {
            let ItemState::Claimed { claimed_at, pod_name } = &item.state else {
                self.items.push(item);
                continue;
            };
            let claimed_at = *claimed_at;
            if pod_name.as_ref().is_some_and(|name| cluster.is_serving(name)) {
                // The session outlasts a reconciliation, as it does with any idle timeout.
                if faults.now < claimed_at + 20 {
                    self.items.push(item);
                    continue;
                }
                self.statistics.served_items += 1;
            } else if faults.now < claimed_at + self.start_deadline {
                if pod_name.is_none()
                    && let pod_name @ Some(_) = cluster.create_pod(item.profile_index, Role::Session, faults)
                {
                    store_run(&item, pod_name.clone(), cluster, faults);
                    item.state = ItemState::Claimed { claimed_at, pod_name };
                }
                self.items.push(item);
                continue;
            } else if claimed_at >= faults.injection_ends_at && !faults.has_permanent_fault(item.profile_index) {
                return Err(LivenessViolation::FailureWithoutFault);
            } else {
                self.statistics.failed_items += 1;
            }
            pod_name.iter().chain([&item.name]).for_each(|name| cluster.delete_objects(name, faults));
        }
        Ok(())
    }

    /// While every profile has a fault and a work item of each one waits, `Ready` may stay true only until the
    /// circuit breakers open.
    fn check_ready(&mut self) -> Result<(), LivenessViolation> {
        let is_ready = self.leader.get_resource().status.as_ref().is_some_and(|status| status.is_ready());
        self.statistics.not_ready_steps += u64::from(!is_ready);
        let waits_in_vain = |profile_index| {
            self.faults.get_profile_fault(profile_index).is_some()
                && self.items.iter().any(|item| item.profile_index == profile_index)
        };
        if !is_ready || self.faults.is_injecting() || !(0..PROFILES.len()).all(waits_in_vain) {
            self.ready_justified_at = self.faults.now;
        } else if self.faults.now > self.ready_justified_at + self.start_deadline / 3 + RECOVERY_MARGIN {
            return Err(LivenessViolation::ReadyWhileNothingCanBeServed);
        }
        Ok(())
    }
}
