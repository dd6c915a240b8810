//! Starts Pods as the faults allow, and keeps the production cache of the environment's objects.

use std::{collections::BTreeMap, sync::Arc};

use sandbox_operator::{
    builders::Template,
    cache::{
        EnvironmentObjects, NodeState, ObjectVersion, PodView, Presence, Role, SecretView, StartProblem, Store, View,
    },
    crd::{Reason, SandboxSession, SessionStatus, StatusReason},
};

use super::faults::{Faults, PROFILES, ProfileFault, SCALE_UP_DELAY, Seconds};
use crate::{fault_schedule::trace, request::build_session};

struct Pod {
    profile_index: usize,
    is_volume_stuck: bool,
    /// Since when the autoscaler has been adding a node for this Pod.
    scale_up_started_at: Option<Seconds>,
}

pub struct Cluster {
    pub objects: EnvironmentObjects,
    /// Counts the writes, so it also shows whether the cache has changed.
    pub resource_version: u64,
    /// The template of each of [`PROFILES`].
    pub templates: [Arc<Template>; PROFILES.len()],
    pods: BTreeMap<String, Pod>,
    has_node: [bool; PROFILES.len()],
}

impl Cluster {
    pub fn new(templates: [Arc<Template>; PROFILES.len()], faults: &Faults) -> Self {
        let has_node = std::array::from_fn(|index| faults.get_profile_fault(index) != Some(ProfileFault::NoNode));
        Self { objects: Default::default(), resource_version: 0, templates, pods: BTreeMap::new(), has_node }
    }

    /// Returns the new Pod's name, or `None` if admission refuses it.
    pub fn create_pod(&mut self, profile_index: usize, role: Role, faults: &Faults) -> Option<String> {
        if faults.get_profile_fault(profile_index) == Some(ProfileFault::AdmissionRefuses) {
            return None;
        }
        let (name, created_at) = (format!("pod-{}", self.resource_version), faults.get_clock().wall);
        let is_volume_stuck = faults.occurs(faults.stuck_volume_rate);
        trace!(faults, "{name}: created as {role:?} for profile {profile_index}, stuck volume: {is_volume_stuck}");
        self.pods.insert(name.clone(), Pod { profile_index, is_volume_stuck, scale_up_started_at: None });
        let template_hash = self.templates[profile_index].hash.clone();
        let view =
            PodView { name: name.clone(), uid: name.clone(), created_at, role, template_hash, ..Default::default() };
        self.store(|objects| &mut objects.pods, &name, view, faults);
        if role == Role::Warm {
            let secret = SecretView {
                name: name.clone(),
                resource_version: None,
                created_at,
                session: None,
                pod_uid: Some(name.clone()),
                base_url: None,
                assignment: None,
            };
            self.store(|objects| &mut objects.secrets, &name, secret, faults);
        }
        Some(name)
    }

    pub fn store_session(&mut self, name: &str, status: SessionStatus, faults: &Faults) {
        let session: SandboxSession = build_session(name, self.resource_version + 1, Some(status));
        self.store(|objects| &mut objects.sessions, name, session, faults);
    }

    /// Deletes the Pod, the Secret or the `SandboxSession` with this name.
    pub fn delete_objects(&mut self, name: &str, faults: &Faults) {
        trace!(faults, "{name}: deleted");
        let now = faults.get_clock().monotonic;
        self.resource_version += 1;
        self.pods.remove(name);
        Arc::make_mut(&mut self.objects.pods).mark_missing(name, now, now);
        Arc::make_mut(&mut self.objects.secrets).mark_missing(name, now, now);
        Arc::make_mut(&mut self.objects.sessions).mark_missing(name, now, now);
        Arc::make_mut(&mut self.objects.pods).remove_expired_tombstones(now);
    }

    pub fn is_serving(&self, pod_name: &str) -> bool {
        self.objects.pods.get(pod_name).is_some_and(|pod| pod.is_healthy())
    }

    /// Lets the autoscaler, the scheduler and the kubelet act on each Pod that has not started.
    pub fn start_pods(&mut self, faults: &Faults) {
        let starting: Vec<_> = self.objects.pods.iter().filter(|pod| pod.is_starting()).cloned().collect();
        for view in starting {
            let pod = self.pods.get_mut(&view.name).expect("each cached Pod exists");
            let (fault, has_node) =
                (faults.get_profile_fault(pod.profile_index), &mut self.has_node[pod.profile_index]);
            if fault != Some(ProfileFault::NoNode) {
                *has_node |= faults.now >= *pod.scale_up_started_at.get_or_insert(faults.now) + SCALE_UP_DELAY;
            }
            let build_problem =
                |reason, is_transient| Some(StartProblem { reason: StatusReason::new(reason, ""), is_transient });
            let mut next = PodView { node: NodeState::Reachable, start_problem: None, ..(*view).clone() };
            if !*has_node {
                (next.node, next.start_problem) = (NodeState::Unscheduled, build_problem(Reason::Unschedulable, true));
            } else if fault == Some(ProfileFault::ImagePullFails) {
                next.start_problem = build_problem(Reason::ImagePullFailed, false);
            } else if !pod.is_volume_stuck {
                trace!(faults, "{}: serving", view.name);
                next.serving_since = Some(faults.get_clock().wall);
            }
            let summarize = |pod: &PodView| (pod.node, pod.serving_since, pod.start_problem.is_some());
            if summarize(&next) != summarize(&view) {
                self.store(|objects| &mut objects.pods, &view.name, next, faults);
            }
        }
    }

    fn store<V: View>(
        &mut self,
        select_store: fn(&mut EnvironmentObjects) -> &mut Arc<Store<V>>,
        name: &str,
        view: V,
        faults: &Faults,
    ) {
        self.resource_version += 1;
        let version = ObjectVersion { uid: name.into(), resource_version: self.resource_version };
        let store = Arc::make_mut(select_store(&mut self.objects));
        store.insert(name, version, view, Presence::Present, faults.get_clock().monotonic);
    }
}
