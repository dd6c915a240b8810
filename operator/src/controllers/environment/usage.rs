//! Counts an environment's sessions from the cached objects, so there is no counter that could drift.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    cache::EnvironmentObjects,
    crd::{Phase, Reason, SessionCounts, SessionStatus},
};

/// The slot of a polled work item that its `SandboxSession` does not show yet.
#[derive(Clone, Debug, PartialEq)]
pub struct ReservedSlot {
    pub session_name: String,
    pub profile: String,
    /// The warm Pod that is reserved with the slot.
    pub warm_pod: Option<String>,
}

/// How much of `spec.maxSessions`, of the quotas and of the warm pool an environment's sessions use.
#[derive(Default)]
pub struct SessionUsage<'a> {
    /// `active` includes the reserved slots.
    pub counts: SessionCounts,
    /// The profile of each session that needs a Pod that no quota counts yet.
    pub uncreated_pod_profiles: Vec<&'a str>,
    pub waiting_for_quota_count: u32,
    /// The sessions whose Pod admission has refused.
    pub refused_pod_count: u32,
    /// The Pods that a `SandboxSession` or a reserved slot names, including warm Pods.
    pub assigned_pods: BTreeSet<&'a str>,
    /// The sessions that wait for a slot, by the start of their wait and their name.
    slot_queue: BTreeSet<(Timestamp, &'a str)>,
}

impl<'a> SessionUsage<'a> {
    pub fn compute(objects: &'a EnvironmentObjects, reserved_slots: &'a [ReservedSlot], now: Timestamp) -> Self {
        let mut usage = Self::default();
        for session in objects.sessions.iter() {
            if let Some((name, status)) = session.metadata.name.as_deref().zip(session.status.as_ref()) {
                usage.add_session(objects, name, status, now);
            }
        }
        for slot in reserved_slots {
            usage.assigned_pods.extend(slot.warm_pod.as_deref());
            let status = objects.sessions.get(&slot.session_name).and_then(|session| session.status.as_ref());
            if !status.is_some_and(needs_slot) {
                usage.counts.active += 1;
                usage.uncreated_pod_profiles.extend(slot.warm_pod.is_none().then_some(slot.profile.as_str()));
            }
        }
        usage
    }

    /// Whether another work item may be claimed.
    pub fn has_free_slot(&self, max_sessions: u32) -> bool {
        self.counts.active < max_sessions
    }

    /// Whether a session that waits for a slot may take one. Sessions that have waited longer go first.
    pub fn has_slot_for(&self, session_name: &str, max_sessions: u32) -> bool {
        let itself_and_later_count = self.slot_queue.iter().skip_while(|(_, name)| *name != session_name).count();
        self.counts.active - (itself_and_later_count as u32) < max_sessions
    }

    /// Counts the claimed sessions that wait for a slot or for quota.
    pub fn count_waiting_for_capacity(&self) -> u32 {
        self.waiting_for_quota_count + self.slot_queue.len() as u32
    }

    fn add_session(&mut self, objects: &EnvironmentObjects, name: &'a str, status: &'a SessionStatus, now: Timestamp) {
        *match status.phase {
            Phase::Pending | Phase::Starting => &mut self.counts.waiting,
            Phase::Running => &mut self.counts.running,
            Phase::Failing => &mut self.counts.failing,
            Phase::Stopping | Phase::Sleeping => &mut self.counts.sleeping,
            Phase::Ended => &mut self.counts.ended,
        } += 1;
        let Some(run) = &status.run else { return };
        let find_active_pod = |pod_name: &str| objects.pods.get(pod_name).filter(|pod| pod.is_active());
        let retiring_pod = status.retiring.as_ref().map(|retiring| retiring.pod.as_str());
        self.assigned_pods.extend(status.pod.as_deref().into_iter().chain(retiring_pod));
        if !needs_slot(status) {
            // A Pod that outlasts its grace period is probably on a dead node, and must not hold a slot indefinitely.
            let is_terminating = retiring_pod
                .and_then(find_active_pod)
                .is_some_and(|pod| pod.deletion_timestamp().is_none_or(|deadline| now < deadline));
            self.counts.active += u32::from(is_terminating);
            return;
        }
        self.counts.active += 1;
        if retiring_pod.is_some() || status.pod.as_deref().and_then(find_active_pod).is_none() {
            self.uncreated_pod_profiles.push(&run.profile);
        }
        match status.reason.as_ref().filter(|_| status.phase == Phase::Pending) {
            Some(Reason::WaitingForQuota) => self.waiting_for_quota_count += 1,
            Some(Reason::WaitingForSlot) => drop(self.slot_queue.insert((status.since.0, name))),
            Some(Reason::PodRefused) => self.refused_pod_count += 1,
            _ => {}
        }
    }
}

/// A session that waits for storage holds no slot, so that a full storage quota does not block returning sessions.
fn needs_slot(status: &SessionStatus) -> bool {
    status.run.is_some() && status.phase.needs_pod() && !status.has_reason(&Reason::WaitingForStorage)
}
