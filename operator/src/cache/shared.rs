//! The stores of one kind, shared between tasks, with a notification for each change.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use kube::{Resource, ResourceExt};
use tokio::{
    sync::{Notify, mpsc},
    time::Instant,
};

use super::{
    store::{ObjectVersion, Presence, Store},
    view::{CacheKey, Change, IdentityLabels, View},
};
use crate::crd::label;

/// The cache of one kind of object, grouped by environment.
pub struct Cache<V> {
    pub(super) client: kube::Client,
    stores: Mutex<HashMap<CacheKey, Arc<Store<V>>>>,
    changes: mpsc::UnboundedSender<Change>,
    /// The objects that may lack a label. `label_repair` empties this set.
    pub(super) repair_queue: Mutex<BTreeSet<(CacheKey, String)>>,
    pub(super) repair_requested: Notify,
}

impl<V: View> Cache<V> {
    pub(super) fn new(client: kube::Client, changes: mpsc::UnboundedSender<Change>) -> Self {
        Self {
            client,
            stores: Mutex::default(),
            changes,
            repair_queue: Mutex::default(),
            repair_requested: Notify::new(),
        }
    }

    pub fn get(&self, key: &CacheKey, name: &str) -> Option<Arc<V>> {
        self.stores.lock().unwrap().get(key)?.get(name).cloned()
    }

    /// Returns the environment's objects as they are now. Do not hold the result across an `.await`.
    pub fn snapshot(&self, key: &CacheKey) -> Arc<Store<V>> {
        self.stores.lock().unwrap().get(key).cloned().unwrap_or_default()
    }

    /// Returns the key of every environment that has an object or a tombstone of this kind.
    pub fn list_keys(&self) -> Vec<CacheKey> {
        self.stores.lock().unwrap().keys().cloned().collect()
    }

    /// Returns the key under which the object with this UID is cached, whatever its labels are now.
    pub(super) fn find_key(&self, object: &impl Resource) -> Option<CacheKey> {
        let metadata = object.meta();
        let (namespace, name, uid) = (metadata.namespace.as_ref()?, metadata.name.as_ref()?, metadata.uid.as_ref()?);
        let stores = self.stores.lock().unwrap();
        let mut candidates = stores.iter().filter(|(key, _)| key.namespace == *namespace);
        let (key, _) =
            candidates.find(|(_, store)| store.get_version(name).is_some_and(|cached| cached.uid == *uid))?;
        Some(key.clone())
    }

    /// Stores an object from a list, a watch event or a response. If it lacks a label, it is stored as if it had the
    /// label, and queued for repair. `known_key` is the object's environment, if the caller knows it.
    pub(super) fn insert(&self, mut object: V::Object, known_key: Option<&CacheKey>, presence: Presence) {
        let missing_labels = self.find_missing_labels(&object, known_key);
        let needs_repair = !missing_labels.is_empty() && presence == Presence::Present;
        object.labels_mut().extend(missing_labels.into_iter().map(|(name, value)| (name.into(), value)));
        let Some(id) = V::get_environment_id(&object) else { return };
        let key = CacheKey { namespace: object.namespace().unwrap_or_default(), id: id.into() };
        let name = object.name_any();
        let version =
            ObjectVersion { uid: object.uid().unwrap_or_default(), resource_version: parse_resource_version(&object) };
        object.meta_mut().managed_fields = None;
        // The view is built outside the lock, so that a panic cannot poison the cache of every environment.
        let view = V::from_object(object);
        let mut has_changed = false;
        let change = view.build_change(key.clone());
        self.update_store(&key, |store| {
            // If the session label has changed, the session that it named before must be notified too.
            let relabelled = store.get(&name).filter(|previous| previous.build_change(key.clone()) != change).cloned();
            let stored = store.insert(&name, version, view, presence, Instant::now());
            has_changed = stored.is_some();
            relabelled.filter(|_| has_changed).into_iter().chain(stored)
        });
        if needs_repair && has_changed {
            self.request_repair(key, name);
        }
    }

    /// Returns the identifying labels that `object` lacks or has with another value.
    pub(super) fn find_missing_labels(&self, object: &V::Object, known_key: Option<&CacheKey>) -> IdentityLabels {
        let mut labels = V::derive_labels(object);
        if let Some(key) = known_key.filter(|_| V::LABEL_SELECTOR.is_some()) {
            labels.entry(label::ENVIRONMENT_ID).or_insert_with(|| key.id.clone());
            // Other tools may overwrite this label, so it is only restored together with the selected one.
            if [label::ENVIRONMENT_ID, label::MANAGED_BY].iter().all(|name| !object.labels().contains_key(*name)) {
                labels.insert(label::MANAGED_BY, label::MANAGED_BY_OPERATOR.into());
            }
            let (store, name) = (self.snapshot(key), object.name_any());
            if store.get_version(&name).map(|cached| &cached.uid) == object.meta().uid.as_ref()
                && let Some(session_name) = store.get(&name).and_then(|view| view.get_indexed_session())
            {
                labels.entry(label::SESSION).or_insert_with(|| session_name.into());
            }
        }
        labels.retain(|name, value| object.labels().get(*name) != Some(value));
        labels
    }

    /// Queues an uncached read of the object, which either restores its labels or finds that it was deleted.
    pub(super) fn request_repair(&self, key: CacheKey, name: String) {
        self.repair_queue.lock().unwrap().insert((key, name));
        self.repair_requested.notify_one();
    }

    /// Records that a request sent at `requested_at` did not find the object.
    pub(super) fn mark_missing(&self, key: &CacheKey, name: &str, requested_at: Instant) {
        self.update_store(key, |store| store.mark_missing(name, requested_at, Instant::now()));
    }

    /// Applies `update` to an environment's store, and sends a notification for each view that it returns.
    fn update_store<Changed: IntoIterator<Item = Arc<V>>>(
        &self,
        key: &CacheKey,
        update: impl FnOnce(&mut Store<V>) -> Changed,
    ) {
        let changed_views = update(Arc::make_mut(self.stores.lock().unwrap().entry(key.clone()).or_default()));
        for view in changed_views {
            self.changes.send(view.build_change(key.clone())).ok();
        }
    }

    pub(super) fn remove_expired_tombstones(&self) {
        let now = Instant::now();
        self.stores.lock().unwrap().retain(|_, store| {
            Arc::make_mut(store).remove_expired_tombstones(now);
            store.iter_including_deleted().next().is_some()
        });
    }
}

fn parse_resource_version(object: &impl Resource) -> u64 {
    object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
