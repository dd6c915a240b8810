//! Decides which warm Pods to create, delete or assign.
//!
//! A warm Pod is a session's Pod that starts ahead of time. Its empty Secret and its new PVC have the Pod's name.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    circuit_breaker::CircuitBreaker,
    quota::QuotaSnapshot,
    snapshot::Snapshot,
    state::{Admission, DEMAND_WINDOW, TemplatePoolState, ValidatedProfile, WarmPoolState},
    usage::SessionUsage,
};
use crate::{
    builders::Template,
    cache::{EnvironmentObjects, NodeState, PodView, Role},
    crd::WorkspaceKind,
};

/// A warm Pod, Secret or PVC whose counterpart is still missing after this time was left by a crash.
const CREATION_TIMEOUT: Duration = Duration::from_secs(20);
/// Starting a Pod keeps the kubelet busy, so a refill waits until the session that took a warm Pod is served.
const REFILL_DELAY: Duration = Duration::from_millis(300);
/// How often the pool is planned while a Pod is starting, a breaker is open or a quota may change.
const UNSETTLED_INTERVAL: Duration = Duration::from_secs(1);
/// The most Pods of one template that one plan creates or deletes.
const BATCH_SIZE: usize = 8;

#[derive(Default)]
pub struct WarmPoolPlan {
    pub state: WarmPoolState,
    /// One entry for each warm Pod to create.
    pub creations: Vec<Arc<Template>>,
    /// The names of the warm Pods to delete with their Secrets and PVCs.
    pub deletions: Vec<String>,
    /// When the passage of time alone can change the plan.
    pub replan_at: Option<Instant>,
}

/// Returns the oldest warm Pod of a template that can be assigned to a session.
pub fn select_warm_pod<'a>(
    objects: &'a EnvironmentObjects,
    usage: &SessionUsage,
    template_hash: &str,
    workspace_kind: WorkspaceKind,
) -> Option<&'a PodView> {
    list_unassigned_pods(objects, usage).into_iter().find(|pod| {
        // The session cannot adopt a PVC that is not cached yet, and the pool would later delete it as an orphan.
        let has_pvc = workspace_kind == WorkspaceKind::Ephemeral || objects.pvcs.get(&pod.name).is_some();
        pod.template_hash == template_hash && is_ready(objects, pod) && has_pvc
    })
}

/// Returns the names of the unassigned warm Pods that cannot serve, and of the Secrets and PVCs that have no Pod.
pub fn find_obsolete_warm_names(
    objects: &EnvironmentObjects,
    usage: &SessionUsage,
    is_current_template: impl Fn(&str) -> bool,
    now: Timestamp,
) -> BTreeSet<String> {
    let unusable_pods = list_unassigned_pods(objects, usage).into_iter().filter(|pod| {
        let lacks_secret = !has_warm_secret(objects, pod) && now >= pod.created_at + CREATION_TIMEOUT;
        let has_failed = pod.runner_ended || pod.crash.is_some() || pod.node == NodeState::Unreachable;
        !is_current_template(&pod.template_hash) || lacks_secret || has_failed
    });
    let secrets = objects.secrets.iter().filter(|secret| secret.session.is_none());
    let pvcs = objects.pvcs.iter().filter(|pvc| pvc.session.is_none() && !pvc.is_terminating);
    let orphans = (secrets.map(|secret| (&secret.name, secret.created_at)))
        .chain(pvcs.map(|pvc| (&pvc.name, pvc.created_at)))
        .filter(|(name, created_at)| {
            now >= *created_at + CREATION_TIMEOUT
                && objects.pods.get(name).is_none_or(|pod| pod.deletion.is_some())
                && !usage.assigned_pods.contains(name.as_str())
        });
    unusable_pods.map(|pod| &pod.name).chain(orphans.map(|(name, _)| name)).cloned().collect()
}

/// Updates each template's circuit breaker, and brings each profile's pool to its desired size.
pub fn plan_warm_pool(snapshot: &Snapshot, usage: &SessionUsage) -> WarmPoolPlan {
    let (objects, state, now) = (&snapshot.objects, &snapshot.environment.state, snapshot.now);
    let is_current_template = |hash: &str| state.list_profiles().any(|(_, profile)| profile.template.hash == hash);
    let obsolete = find_obsolete_warm_names(objects, usage, is_current_template, now.wall);
    let (obsolete_pods, usable_pods): (Vec<_>, Vec<_>) =
        list_unassigned_pods(objects, usage).into_iter().partition(|pod| obsolete.contains(&pod.name));

    let mut planner = PoolPlanner { snapshot, quota: QuotaSnapshot::new(snapshot, usage), plan: Default::default() };
    planner.plan.state.ready_pod_count = usable_pods.iter().filter(|pod| is_ready(objects, pod)).count() as u32;
    planner.plan.deletions.extend(obsolete.iter().take(BATCH_SIZE).cloned());
    planner.quota.record_warm_pod_deletions(obsolete_pods.len());
    if !obsolete.is_empty() || objects.pods.iter().any(|pod| pod.is_active() && pod.serving_since.is_none()) {
        planner.replan_by(now.monotonic + UNSETTLED_INTERVAL);
    }
    // A Secret or a PVC without its Pod becomes obsolete, and an arrival leaves the demand window, without an event.
    let secret_times = objects.secrets.iter().filter(|secret| secret.session.is_none()).map(|secret| secret.created_at);
    let pvc_times = objects.pvcs.iter().filter(|pvc| pvc.session.is_none()).map(|pvc| pvc.created_at);
    if secret_times.chain(pvc_times).any(|created_at| now.wall - CREATION_TIMEOUT < created_at) {
        planner.replan_by(now.monotonic + CREATION_TIMEOUT);
    }
    if let Some(oldest) = state.arrivals.iter().find(|arrival| now.monotonic < arrival.arrived_at + DEMAND_WINDOW) {
        planner.replan_by(oldest.arrived_at + DEMAND_WINDOW);
    }
    // A third of the start deadline leaves the waiting sessions time for a corrected template to take effect.
    let start_deadline = snapshot.environment.resource.spec.start_deadline();
    let startup_timeout = start_deadline / 3;
    for (profile_name, profile) in state.list_profiles() {
        let hash = &profile.template.hash;
        let has_template = |pod: &&PodView| pod.template_hash == *hash;
        let mut pool = state.warm_pool.templates.get(hash).cloned().unwrap_or_default();
        let all_pods: Vec<_> = objects.pods.iter_including_deleted().map(Arc::as_ref).filter(has_template).collect();
        if std::mem::take(&mut pool.was_pvc_over_quota) {
            // No trial Pod can close the breaker, and a storage quota must not block returning sessions. A Pod that is
            // still stuck opens it again below.
            pool.breaker = CircuitBreaker::default();
        }
        pool.breaker.observe_pods(&all_pods, startup_timeout, now.wall);

        let mut pods: Vec<_> = usable_pods.iter().copied().filter(has_template).collect();
        pool.ready_pod_count = pods.iter().filter(|pod| is_ready(objects, pod)).count();
        // If a replacement is slow too and no other Pod is ready, the cause may be a large image, which needs time.
        let is_template_slow = pool.consecutive_failures > 0 && pool.ready_pod_count == 0;
        let timeout = if is_template_slow { start_deadline } else { startup_timeout };
        let stuck_pods: Vec<_> =
            pods.extract_if(.., |pod| pod.serving_since.is_none() && pod.created_at <= now.wall - timeout).collect();
        if !stuck_pods.is_empty() || obsolete_pods.iter().any(|pod| has_template(pod) && pod.get_failure().is_some()) {
            pool.back_off(now.monotonic);
        }
        planner.plan.deletions.extend(stuck_pods.iter().take(BATCH_SIZE).map(|pod| pod.name.clone()));
        planner.resize_pool(profile_name, profile, &mut pool, &pods);
        planner.plan.state.templates.insert(hash.clone(), pool);
    }
    planner.plan
}

struct PoolPlanner<'a> {
    snapshot: &'a Snapshot,
    quota: QuotaSnapshot,
    plan: WarmPoolPlan,
}

impl PoolPlanner<'_> {
    /// `pods` are the profile's usable, unassigned warm Pods, oldest first.
    fn resize_pool(&mut self, name: &str, profile: &ValidatedProfile, pool: &mut TemplatePoolState, pods: &[&PodView]) {
        let now = self.snapshot.now.monotonic;
        let is_breaker_open = pool.breaker.get_open_reason().is_some();
        let mut desired_count = if is_breaker_open {
            // One trial Pod at a time.
            pods.iter().filter(|pod| pool.breaker.predates_failure(pod)).count() + 1
        } else {
            self.get_desired_size(name)
        };
        if !is_breaker_open && pods.iter().any(|pod| pod.is_healthy()) {
            pool.consecutive_failures = 0;
        }
        if desired_count == 0 && pods.is_empty() {
            return;
        }
        if let eviction_count @ 1.. = self.quota.count_warm_pods_to_evict() {
            desired_count = desired_count.min(pods.len().saturating_sub(eviction_count));
        }
        if pods.len() != desired_count || is_breaker_open || self.snapshot.quotas.is_some() {
            self.replan_by(now + UNSETTLED_INTERVAL);
        }
        for surplus_pod in pods.iter().skip(desired_count).take(BATCH_SIZE) {
            self.plan.deletions.push(surplus_pod.name.clone());
            self.quota.record_warm_pod_deletions(1);
        }
        if pods.len() < desired_count {
            self.refill_pool(name, profile, pool, desired_count - pods.len());
        }
    }

    fn refill_pool(&mut self, name: &str, profile: &ValidatedProfile, pool: &mut TemplatePoolState, count: usize) {
        let (state, now) = (&self.snapshot.environment.state, self.snapshot.now.monotonic);
        // The delay is fixed when it starts, so that a steady stream of sessions cannot postpone the refill.
        let last_arrival = state.arrivals.iter().rfind(|arrival| arrival.profile == name);
        let refill_time = pool.create_not_before.take().or(last_arrival.map(|last| last.arrived_at + REFILL_DELAY));
        if let Some(time) = refill_time.filter(|time| now < *time) {
            pool.create_not_before = Some(time);
            return self.replan_by(time);
        }
        let has_shared_problem = state.validation.as_ref().is_none_or(|validation| validation.result.problem.is_some());
        if !has_shared_problem && !matches!(profile.admission, Admission::Failed(_)) {
            // After a failure, one Pod shows whether the cause persists.
            let batch_size = if pool.consecutive_failures > 0 { 1 } else { BATCH_SIZE };
            let admitted = (0..count.min(batch_size)).take_while(|_| self.quota.try_add_warm_pod(&profile.quota_usage));
            self.plan.creations.extend(admitted.map(|_| profile.template.clone()));
        }
    }

    fn get_desired_size(&self, profile_name: &str) -> usize {
        let (environment, now) = (&self.snapshot.environment, self.snapshot.now.monotonic);
        let spec = &environment.resource.spec;
        let profile = spec.profiles.iter().find(|profile| profile.name == profile_name);
        let pool = profile.map_or(spec.warm_pool, |profile| profile.warm_pool);
        let pool = pool.filter(|_| !spec.is_suspended()).unwrap_or_default();
        let demand = (environment.state.arrivals.iter())
            .filter(|arrival| arrival.profile == profile_name && now < arrival.arrived_at + DEMAND_WINDOW)
            .count() as u32;
        demand.min(pool.max_size.unwrap_or(0)).max(pool.size()).min(spec.max_sessions) as usize
    }

    fn replan_by(&mut self, time: Instant) {
        self.plan.replan_at = Some(self.plan.replan_at.map_or(time, |planned| planned.min(time)));
    }
}

/// The warm Pods that no session has reserved, oldest first.
pub fn list_unassigned_pods<'a>(objects: &'a EnvironmentObjects, usage: &SessionUsage) -> Vec<&'a PodView> {
    let mut pods: Vec<_> = (objects.pods.iter().map(Arc::as_ref))
        .filter(|pod| pod.role == Role::Warm && pod.deletion.is_none())
        .filter(|pod| !usage.assigned_pods.contains(pod.name.as_str()))
        .collect();
    pods.sort_by_key(|pod| pod.created_at);
    pods
}

fn is_ready(objects: &EnvironmentObjects, pod: &PodView) -> bool {
    pod.is_healthy() && has_warm_secret(objects, pod)
}

/// Anyone who can create Pods can copy the labels. Only the operator's own Secret, which names the Pod's UID, shows
/// that the operator created the Pod.
fn has_warm_secret(objects: &EnvironmentObjects, pod: &PodView) -> bool {
    let secret = objects.secrets.get(&pod.name);
    secret.is_some_and(|secret| secret.session.is_none() && secret.pod_uid.as_ref() == Some(&pod.uid))
}
