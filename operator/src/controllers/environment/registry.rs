//! Finds the handles of environments, and takes snapshots of them.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    handle::EnvironmentHandle,
    snapshot::{Environment, NamespaceQuotas, Snapshot},
};
use crate::{builders, cache::CacheKey, clock::Now, context::Context, metrics::EnvironmentGauges};

/// Every environment that the leader manages. It is empty on a standby.
pub struct Registry {
    pub(super) context: Arc<Context>,
    /// The resources that have each key, in order of precedence.
    handles: Mutex<BTreeMap<CacheKey, Vec<Arc<EnvironmentHandle>>>>,
}

impl Registry {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, handles: Mutex::default() }
    }

    /// Returns the environment whose settings apply to the sessions with this key.
    pub fn get_owner(&self, key: &CacheKey) -> Option<Arc<EnvironmentHandle>> {
        self.handles.lock().unwrap().get(key)?.first().cloned()
    }

    /// Returns every resource with this key, in order of precedence.
    pub fn get_handles(&self, key: &CacheKey) -> Vec<Arc<EnvironmentHandle>> {
        self.handles.lock().unwrap().get(key).cloned().unwrap_or_default()
    }

    pub fn find_handles(&self, predicate: impl Fn(&CacheKey) -> bool) -> Vec<Arc<EnvironmentHandle>> {
        let handles = self.handles.lock().unwrap();
        handles.iter().filter(|(key, _)| predicate(key)).flat_map(|(_, handles)| handles).cloned().collect()
    }

    pub(super) fn set_handles(&self, key: &CacheKey, handles: Vec<Arc<EnvironmentHandle>>) {
        let mut all_handles = self.handles.lock().unwrap();
        if handles.is_empty() {
            all_handles.remove(key);
        } else {
            all_handles.insert(key.clone(), handles);
        }
    }

    /// Wakes and reconciles the environments whose key matches `predicate`.
    pub fn notify_changed(&self, predicate: impl Fn(&CacheKey) -> bool) {
        self.find_handles(predicate).iter().for_each(|handle| handle.notify_changed());
    }

    /// Notifies the environments that have this id. Whether one may serve depends on the others' specs and keys.
    pub(super) fn notify_duplicates(&self, key: &CacheKey) {
        self.notify_changed(|other| other.id == key.id);
    }

    /// Notifies the environments that give a Pod the Secret with this one's key. They must stop serving.
    pub(super) fn notify_key_consumers(&self, owner: &EnvironmentHandle) {
        let secret_name = &owner.resource().spec.environment_key_secret_ref.name;
        for handle in self.find_handles(|other| other.namespace == owner.key.namespace) {
            if handle.get_current().secret_names.contains(secret_name) {
                handle.notify_changed();
            }
        }
    }

    /// Do not hold the result across an `.await`: see [`crate::cache::EnvironmentObjects`].
    pub(super) fn take_snapshot(&self, handle: &Arc<EnvironmentHandle>) -> Snapshot {
        let (caches, key) = (&self.context.caches, &handle.key);
        let (environment, quotas) =
            (handle.get_current(), caches.quotas.snapshot(&CacheKey::for_namespace(&key.namespace)));
        let depends_on_namespace = !quotas.is_empty() || !environment.secret_names.is_empty();
        let related =
            self.find_handles(|other| other.id == key.id || (depends_on_namespace && other.namespace == key.namespace));
        let peers: Vec<_> =
            related.iter().filter(|other| !Arc::ptr_eq(other, handle)).map(|peer| peer.get_current()).collect();
        let quotas = (!quotas.is_empty()).then(|| {
            let owners = peers.chunk_by(|first, second| first.key == second.key).map(|same_key| &same_key[0]);
            let competitors = owners.filter(|peer| peer.key.namespace == key.namespace && peer.key != *key);
            let competitors = competitors.map(|peer| (peer.clone(), caches.snapshot(&peer.key))).collect();
            NamespaceQuotas { quotas, competitors }
        });
        Snapshot {
            now: Now::read(),
            environment,
            objects: caches.snapshot(key),
            network_policy: caches.network_policies.get(key, &builders::get_network_policy_name(&key.id)),
            peers,
            is_rate_limited: self.context.rate_limiter.is_paused(key),
            quotas,
        }
    }

    /// Returns when no work item is between its poll and its ack.
    pub async fn wait_for_claims_to_finish(&self) {
        while self.find_handles(|_| true).iter().any(|handle| !handle.get_current().state.reserved_slots.is_empty()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub fn collect_gauges(&self) -> Vec<EnvironmentGauges> {
        let collect = |Environment { key, resource, state, .. }| {
            let age = state.queue.oldest_queued_at.map(|queued_at| Timestamp::now().duration_since(queued_at));
            EnvironmentGauges {
                namespace: key.namespace,
                name: resource.name_any(),
                status: resource.status.clone().unwrap_or_default(),
                oldest_queued_age: age.and_then(|age| age.try_into().ok()).unwrap_or_default(),
            }
        };
        self.find_handles(|_| true).iter().map(|handle| handle.get_current()).map(collect).collect()
    }
}
