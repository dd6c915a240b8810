//! A model of the Kubernetes API server, whose watch events reach the operator's production cache with a delay.
//!
//! Objects are stored directly as the views that the operator caches.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use sandbox_operator::{
    cache::{
        EnvironmentObjects, ObjectVersion, PodDeletion, PodLifecycle, PodView, Presence, PvcView, SecretView, Store,
        View,
    },
    controllers::session::state_machine::ActionFailure,
    crd::SandboxSession,
};
use tokio::time::Instant;

use crate::fault_schedule::{FaultSchedule, Millis, draw_bool};

const POD_GRACE_PERIOD: Duration = Duration::from_secs(75);

/// HTTP 404 or 409: the object does not exist, exists already, or fails a precondition.
#[derive(Debug)]
pub struct Conflict;

impl From<Conflict> for ActionFailure {
    fn from(_: Conflict) -> Self {
        Self::StaleObservation
    }
}

#[derive(Clone)]
pub struct Object<V> {
    pub name: Arc<str>,
    pub uid: u64,
    pub resource_version: u64,
    pub view: Arc<V>,
    /// Set while the object lacks the label that lists and watches select: when the user puts the label back.
    pub unlabelled_until: Option<Millis>,
}

/// All objects of one kind.
pub struct Collection<V> {
    pub stored: Vec<Object<V>>,
    /// The operator's cache.
    pub cache: Arc<Store<V>>,
    /// Watch events that the cache has not received yet, oldest first.
    pending_events: VecDeque<(Object<V>, Presence)>,
    watch_stalled_until: Millis,
    last_resource_version: u64,
}

impl<V> Default for Collection<V> {
    fn default() -> Self {
        Self {
            stored: Vec::new(),
            cache: Arc::default(),
            pending_events: VecDeque::new(),
            watch_stalled_until: 0,
            last_resource_version: 0,
        }
    }
}

impl<V: View> Collection<V> {
    pub fn get(&self, name: &str) -> Option<&Object<V>> {
        self.stored.iter().find(|object| *object.name == *name)
    }

    /// Returns the UID of the cached object, which the operator uses as the precondition of a deletion.
    pub fn get_cached_uid(&self, name: &str) -> Option<u64> {
        Some(self.cache.get_version(name)?.uid.parse().expect("a UID must be an integer"))
    }

    /// Returns the new object's UID. `build_view` receives that UID, which is also the first resource version.
    pub fn create(&mut self, name: &str, build_view: impl FnOnce(u64) -> V) -> Result<u64, Conflict> {
        if self.get(name).is_some() {
            return Err(Conflict);
        }
        self.last_resource_version += 1;
        let uid = self.last_resource_version;
        let object = Object {
            name: name.into(),
            uid,
            resource_version: uid,
            view: Arc::new(build_view(uid)),
            unlabelled_until: None,
        };
        self.pending_events.push_back((object.clone(), Presence::Present));
        self.stored.push(object);
        Ok(uid)
    }

    /// `modify_view` receives the new resource version.
    pub fn update(
        &mut self,
        name: &str,
        precondition: impl FnOnce(&Object<V>) -> bool,
        modify_view: impl FnOnce(&mut V, u64),
    ) -> Result<(), Conflict> {
        let object = self.stored.iter_mut().find(|object| *object.name == *name);
        let object = object.filter(|object| precondition(object)).ok_or(Conflict)?;
        self.last_resource_version += 1;
        object.resource_version = self.last_resource_version;
        modify_view(Arc::make_mut(&mut object.view), self.last_resource_version);
        if object.unlabelled_until.is_none() {
            self.pending_events.push_back((object.clone(), Presence::Present));
        }
        Ok(())
    }

    pub fn remove_label(&mut self, name: &str, until: Millis) {
        if let Some(object) = self.stored.iter_mut().find(|object| *object.name == *name) {
            object.unlabelled_until = Some(until);
        }
    }

    /// The operator restores the label of each object that it has cached, and the user eventually restores the others.
    fn restore_labels(&mut self, now: Millis) {
        for object in &mut self.stored {
            let is_cached =
                || self.cache.get_version(&object.name).is_some_and(|cached| cached.uid == object.uid.to_string());
            if object.unlabelled_until.is_some_and(|until| now >= until || (draw_bool(0.3) && is_cached())) {
                object.unlabelled_until = None;
                self.pending_events.push_back((object.clone(), Presence::Present));
            }
        }
    }

    pub fn delete_where(&mut self, predicate: impl Fn(&Object<V>) -> bool) {
        for mut object in self.stored.extract_if(.., |object| predicate(object)) {
            self.last_resource_version += 1;
            object.resource_version = self.last_resource_version;
            self.pending_events.push_back((object, Presence::Deleted));
        }
    }

    /// Updates the cache as an uncached read, or the response to a write, does.
    pub fn refresh_cache(&mut self, name: &str, now: Instant) {
        match self.get(name) {
            Some(object) => self.insert_into_cache(object.clone(), Presence::Present, now),
            None => drop(Arc::make_mut(&mut self.cache).mark_missing(name, now, now)),
        }
    }

    fn insert_into_cache(&mut self, object: Object<V>, presence: Presence, now: Instant) {
        let version = ObjectVersion { uid: object.uid.to_string(), resource_version: object.resource_version };
        Arc::make_mut(&mut self.cache).insert(&object.name, version, object.view, presence, now);
    }

    fn deliver_watch_events(&mut self, faults: &FaultSchedule) {
        self.restore_labels(faults.now);
        if self.pending_events.is_empty() || faults.now < self.watch_stalled_until {
            return;
        }
        if faults.occurs(faults.rates.stale_cache) {
            self.watch_stalled_until =
                faults.draw_time_after(if fastrand::u8(..10) == 0 { 0..30_000 } else { 0..2_000 });
        }
        while let Some((object, presence)) =
            self.pending_events.pop_front_if(|_| faults.now >= self.watch_stalled_until)
        {
            self.insert_into_cache(object, presence, faults.clock.monotonic);
        }
    }

    fn rebuild_cache(&mut self, now: Instant) {
        self.pending_events.clear();
        self.cache = Arc::default();
        for object in self.stored.clone().into_iter().filter(|object| object.unlabelled_until.is_none()) {
            self.insert_into_cache(object, Presence::Present, now);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeletionKind {
    Graceful,
    Forced,
}

#[derive(Default)]
pub struct Kubernetes {
    pub sessions: Collection<SandboxSession>,
    pub pods: Collection<PodView>,
    pub secrets: Collection<SecretView>,
    pub pvcs: Collection<PvcView>,
}

impl Kubernetes {
    pub fn snapshot_cache(&self) -> EnvironmentObjects {
        EnvironmentObjects {
            sessions: self.sessions.cache.clone(),
            pods: self.pods.cache.clone(),
            secrets: self.secrets.cache.clone(),
            pvcs: self.pvcs.cache.clone(),
        }
    }

    pub fn deliver_watch_events(&mut self, faults: &FaultSchedule) {
        self.sessions.deliver_watch_events(faults);
        self.pods.deliver_watch_events(faults);
        self.secrets.deliver_watch_events(faults);
        self.pvcs.deliver_watch_events(faults);
    }

    /// Replaces the cache with the initial list of a new operator process.
    pub fn rebuild_cache(&mut self, now: Instant) {
        self.sessions.rebuild_cache(now);
        self.pods.rebuild_cache(now);
        self.secrets.rebuild_cache(now);
        self.pvcs.rebuild_cache(now);
    }

    /// After a graceful deletion, a Pod that is active on a node remains until its kubelet removes it.
    pub fn delete_pod(&mut self, name: &str, uid: u64, kind: DeletionKind, faults: &FaultSchedule) {
        let mark_terminating = |pod: &mut PodView, _| {
            pod.deletion.get_or_insert(PodDeletion::Graceful(faults.clock.wall + POD_GRACE_PERIOD));
            pod.runner_ended |= !pod.is_scheduled();
        };
        self.pods.update(name, |pod| pod.uid == uid, mark_terminating).ok();
        self.pods.delete_where(|pod| {
            let needs_kubelet = pod.view.is_scheduled() && pod.view.lifecycle == PodLifecycle::Active;
            pod.uid == uid && (kind == DeletionKind::Forced || !needs_kubelet)
        });
    }
}
