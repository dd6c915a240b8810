//! The shared, current state of one environment.

use std::sync::{Arc, Mutex};

use agents_api::Client;
use kube::runtime::reflector::ObjectRef;
use tokio::{
    sync::{Notify, mpsc, watch},
    time::Instant,
};

use super::{
    snapshot::Environment,
    state::{KeyState, StateEvent},
};
use crate::{
    cache::CacheKey,
    crd::{SelfHostedEnvironment, StatusReason},
    rate_limiter::RateLimiter,
};

/// The queue of the environment `Controller`.
pub type ReconcileQueue = mpsc::UnboundedSender<ObjectRef<SelfHostedEnvironment>>;

/// Exists from the time that the leader first sees a `SelfHostedEnvironment` until the resource is deleted.
pub struct EnvironmentHandle {
    pub key: CacheKey,
    current: watch::Sender<Environment>,
    /// Set while [`KeyState::is_loaded`]. Each key gets a new `Arc`.
    client: Mutex<Option<Arc<Client>>>,
    /// Notified when a webhook reports that work may be queued.
    pub poll_requested: Notify,
    reconcile_queue: ReconcileQueue,
}

impl EnvironmentHandle {
    pub fn new(key: CacheKey, resource: Arc<SelfHostedEnvironment>, reconcile_queue: ReconcileQueue) -> Self {
        let current = watch::Sender::new(Environment::new(key.clone(), resource, Arc::default()));
        Self { key, current, client: Mutex::default(), poll_requested: Notify::new(), reconcile_queue }
    }

    pub fn get_current(&self) -> Environment {
        self.current.borrow().clone()
    }

    pub fn resource(&self) -> Arc<SelfHostedEnvironment> {
        self.current.borrow().resource.clone()
    }

    /// The receiver is notified when the spec, a cached object or a decision's input in the state changes.
    pub fn subscribe(&self) -> watch::Receiver<Environment> {
        self.current.subscribe()
    }

    /// Wakes the environment's tasks and queues a reconciliation.
    pub fn notify_changed(&self) {
        self.current.send_modify(|_| {});
        self.request_reconcile();
    }

    pub fn request_reconcile(&self) {
        self.reconcile_queue.send(ObjectRef::from_obj(&*self.resource())).ok();
    }

    /// Applies `event` to the state. Returns whether it can change a decision.
    pub fn record(&self, event: StateEvent) -> bool {
        let is_relevant = (self.current)
            .send_if_modified(|current| Arc::make_mut(&mut current.state).apply_event(event, Instant::now()));
        if is_relevant {
            self.request_reconcile();
        }
        is_relevant
    }

    /// Replaces the resource. Returns whether its spec has changed.
    pub fn replace_resource(&self, resource: Arc<SelfHostedEnvironment>) -> bool {
        self.current.send_if_modified(|current| {
            let has_new_spec = resource.metadata.generation != current.resource.metadata.generation;
            if has_new_spec {
                *current = Environment::new(self.key.clone(), resource, current.state.clone());
            } else {
                current.resource = resource;
            }
            has_new_spec
        })
    }

    /// Replaces the client when the key changes.
    pub fn set_client(&self, client: Result<Client, StatusReason>) {
        *self.client.lock().unwrap() = client.as_ref().ok().cloned().map(Arc::new);
        self.record(StateEvent::KeyChecked(client.map_or_else(KeyState::Invalid, |_| KeyState::Unverified)));
        // The poller ends its backoff for a new key, even if the previous key was unverified too.
        self.notify_changed();
    }

    pub fn clear_client(&self) {
        *self.client.lock().unwrap() = None;
        self.record(StateEvent::KeyChecked(KeyState::Unread));
    }

    /// The API client with the environment key.
    pub fn get_client(&self) -> Option<Arc<Client>> {
        self.client.lock().unwrap().clone()
    }

    /// The API client for a request that can wait. `None` while the key does not work or a 429 pauses the environment.
    pub fn get_background_client(&self, rate_limiter: &RateLimiter) -> Option<Arc<Client>> {
        let is_key_accepted = self.current.borrow().state.credential == KeyState::Accepted;
        self.get_client().filter(|_| is_key_accepted && !rate_limiter.is_paused(&self.key))
    }

    /// Whether `client` has the current key. A response to an older key says nothing about the current one.
    pub fn is_current_client(&self, client: &Arc<Client>) -> bool {
        self.get_client().is_some_and(|current| Arc::ptr_eq(&current, client))
    }
}
