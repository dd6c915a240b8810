//! Whether one more Pod fits the namespace's ResourceQuotas, and which environment gets that capacity.

use std::sync::Arc;

use tokio::time::Instant;

use super::{
    snapshot::{Environment, Snapshot},
    state::PollActivity,
    usage::SessionUsage,
};
use crate::{
    cache::{EnvironmentObjects, PodQuotaUsage, QuotaView, Role},
    crd::{DEFAULT_PROFILE, Reason, StatusReason},
    quantity::Amount,
};

type PodUsages = Vec<Arc<PodQuotaUsage>>;

#[derive(Debug, PartialEq)]
pub enum QuotaDecision {
    Available,
    /// The Pod fits, but another environment is polling with that capacity or has waited longer for it.
    ReservedForOthers,
    /// The Pod fits once some of the operator's other Pods have ended.
    UsedByOperator(StatusReason),
    /// The Pod would not fit even without the operator's other Pods.
    UsedByOtherWorkloads(StatusReason),
}

/// The namespace's quotas, with every demand on them that their `status.used` does not show.
#[derive(Default)]
pub struct QuotaSnapshot {
    quotas: Vec<Arc<QuotaView>>,
    /// Pods that are about to be created.
    uncreated: PodUsages,
    /// One Pod for each other environment that has a poll in flight.
    polling: PodUsages,
    /// One Pod for each other environment that has waited longer than this one.
    waiting_ahead: PodUsages,
    /// Unassigned warm Pods. They are deleted when a session needs their capacity.
    warm: PodUsages,
    /// All of the operator's Pods that count against the quotas.
    existing: PodUsages,
    /// The sessions whose Pod a quota has refused.
    refused_session_count: usize,
    terminating_warm_count: usize,
}

impl QuotaSnapshot {
    pub fn new(snapshot: &Snapshot, usage: &SessionUsage) -> Self {
        let Some(namespace) = &snapshot.quotas else { return Self::default() };
        let mut quota = Self { quotas: namespace.quotas.iter().cloned().collect(), ..Self::default() };
        quota.add_pods(&snapshot.environment, &snapshot.objects, usage);
        for (competitor, objects) in &namespace.competitors {
            let usage = SessionUsage::compute(objects, &competitor.state.reserved_slots, snapshot.now.wall);
            quota.add_pods(competitor, objects, &usage);
            quota.add_poller(competitor, snapshot.environment.state.quota_wait.started_at);
        }
        quota
    }

    pub fn decide_session_pod(&self, pod: &PodQuotaUsage) -> QuotaDecision {
        match self.find_exceeded_limit(pod, &[&self.uncreated], &self.warm) {
            Some(reason) if self.find_exceeded_limit(pod, &[], &self.existing).is_none() => {
                QuotaDecision::UsedByOperator(reason)
            }
            Some(reason) => QuotaDecision::UsedByOtherWorkloads(reason),
            None => {
                let all_demands = [&self.uncreated, &self.polling, &self.waiting_ahead];
                match self.find_exceeded_limit(pod, &all_demands, &self.warm) {
                    Some(_) => QuotaDecision::ReservedForOthers,
                    None => QuotaDecision::Available,
                }
            }
        }
    }

    /// Counts a new warm Pod against the quotas if it fits and no session needs the capacity. Returns whether it did.
    pub fn try_add_warm_pod(&mut self, pod: &Arc<PodQuotaUsage>) -> bool {
        let fits = self.count_warm_pods_to_evict() == 0
            && self.find_exceeded_limit(pod, &[&self.uncreated, &self.waiting_ahead], &[]).is_none();
        self.uncreated.extend(fits.then(|| pod.clone()));
        fits
    }

    /// How many more warm Pods must be deleted for the sessions that a quota has refused.
    pub fn count_warm_pods_to_evict(&self) -> usize {
        self.refused_session_count.saturating_sub(self.terminating_warm_count)
    }

    /// Counts planned deletions, so that the other profiles do not evict Pods for the same sessions.
    pub fn record_warm_pod_deletions(&mut self, count: usize) {
        self.terminating_warm_count += count;
    }

    fn add_pods(&mut self, environment: &Environment, objects: &EnvironmentObjects, usage: &SessionUsage) {
        let state = &environment.state;
        self.uncreated.extend(usage.uncreated_pod_profiles.iter().map(|profile| state.get_quota_usage(profile)));
        self.refused_session_count += usage.waiting_for_quota_count as usize;
        for pod in objects.pods.iter().filter(|pod| pod.is_active()) {
            self.existing.push(pod.quota_usage.clone());
            if pod.role == Role::Warm && !usage.assigned_pods.contains(pod.name.as_str()) {
                self.warm.push(pod.quota_usage.clone());
                self.terminating_warm_count += usize::from(pod.deletion.is_some());
            }
        }
    }

    fn add_poller(&mut self, competitor: &Environment, own_wait_start: Option<Instant>) {
        let state = &competitor.state;
        if state.poll_activity == PollActivity::Polling {
            self.polling.push(state.get_quota_usage(DEFAULT_PROFILE));
        }
        if state.quota_wait.started_at.is_some_and(|start| own_wait_start.is_none_or(|own_start| start < own_start)) {
            self.waiting_ahead.push(state.get_quota_usage(DEFAULT_PROFILE));
        }
    }

    /// Finds a limit that `pod` exceeds, with the `added` Pods counted as used and the `removed` Pods as free.
    fn find_exceeded_limit(
        &self,
        pod: &PodQuotaUsage,
        added: &[&PodUsages],
        removed: &[Arc<PodQuotaUsage>],
    ) -> Option<StatusReason> {
        self.quotas.iter().find_map(|quota| {
            let (resource, limit) = quota.limits.iter().find(|(resource, limit)| {
                let get_amount = |pod: &Arc<PodQuotaUsage>| pod.get_amount(quota, resource);
                let requested = pod.get_amount(quota, resource);
                // `status.used` can lag behind the Pods, and the API server then admits more than the limit.
                let used = limit.used.max(self.existing.iter().map(get_amount).sum());
                requested > Amount::ZERO
                    && used + requested + added.iter().copied().flatten().map(get_amount).sum()
                        > limit.hard + removed.iter().map(get_amount).sum()
            })?;
            let (name, hard) = (&quota.name, &limit.hard_text);
            let message = format!("ResourceQuota {name} does not admit another Pod: {resource} is limited to {hard}");
            Some(StatusReason::new(Reason::QuotaExceeded, message))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
    use serde_json::{from_value, json};

    use super::*;
    use crate::{cache::QuotaLimit, quantity::parse_quantity};

    /// Returns a CPU quota of 300m of which `used` is in use, and a Pod that requests 100m.
    fn build_quota_and_pod(used: &str) -> (QuotaSnapshot, Arc<PodQuotaUsage>) {
        let parse = |text: &str| parse_quantity(&Quantity(text.into())).unwrap();
        let limit = QuotaLimit { hard: parse("300m"), used: parse(used), hard_text: "300m".into() };
        let quota = QuotaView { name: "team".into(), scopes: vec![], limits: [("requests.cpu".into(), limit)].into() };
        let pod = json!({"containers": [{"name": "a", "resources": {"requests": {"cpu": "100m"}}}]});
        (
            QuotaSnapshot { quotas: vec![Arc::new(quota)], ..Default::default() },
            Arc::new(PodQuotaUsage::from_spec(&from_value(pod).unwrap())),
        )
    }

    #[test]
    fn the_last_pod_fits_exactly_unless_another_is_about_to_be_created() {
        let (mut quota, pod) = build_quota_and_pod("200m");
        assert_eq!(quota.decide_session_pod(&pod), QuotaDecision::Available);
        quota.uncreated.push(pod.clone());
        let message = "ResourceQuota team does not admit another Pod: requests.cpu is limited to 300m";
        let expected = QuotaDecision::UsedByOperator(StatusReason::new(Reason::QuotaExceeded, message));
        assert_eq!(quota.decide_session_pod(&pod), expected);
    }

    #[test]
    fn a_warm_pod_is_capacity_for_a_session_but_not_for_another_warm_pod() {
        let (mut quota, pod) = build_quota_and_pod("300m");
        quota.warm.push(pod.clone());
        assert_eq!(quota.decide_session_pod(&pod), QuotaDecision::Available);
        assert!(!quota.try_add_warm_pod(&pod));
    }

    #[test]
    fn warm_pods_of_one_plan_count_against_each_other() {
        let (mut quota, pod) = build_quota_and_pod("100m");
        assert_eq!([(); 3].map(|()| quota.try_add_warm_pod(&pod)), [true, true, false]);
    }

    #[test]
    fn existing_pods_count_before_the_quota_status_shows_them() {
        let (mut quota, pod) = build_quota_and_pod("0");
        quota.existing.extend([pod.clone(), pod.clone()]);
        assert_eq!([(); 2].map(|()| quota.try_add_warm_pod(&pod)), [true, false]);
    }

    #[test]
    fn an_environment_that_has_waited_longer_goes_first() {
        let (mut quota, pod) = build_quota_and_pod("200m");
        quota.waiting_ahead.push(pod.clone());
        assert_eq!(quota.decide_session_pod(&pod), QuotaDecision::ReservedForOthers);
    }

    #[test]
    fn capacity_that_other_workloads_use_is_told_apart_from_the_operators_own() {
        let (mut quota, pod) = build_quota_and_pod("300m");
        assert_matches!(quota.decide_session_pod(&pod), QuotaDecision::UsedByOtherWorkloads(_));
        quota.existing.push(pod.clone());
        assert_matches!(quota.decide_session_pod(&pod), QuotaDecision::UsedByOperator(_));
    }
}
