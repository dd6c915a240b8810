//! Notifies each controller that depends on a changed object.

use std::{collections::BTreeSet, sync::Arc};

use kube::ResourceExt;
use tokio::sync::mpsc;

use super::{
    environment::{EnvironmentContext, EnvironmentLifecycle},
    retention::RetentionScheduler,
    session::SessionMessage,
};
use crate::cache::{CacheKey, Change};

pub struct ChangeRouter {
    pub context: Arc<EnvironmentContext>,
    pub environments: EnvironmentLifecycle,
    pub retention: RetentionScheduler,
}

impl ChangeRouter {
    pub async fn run(mut self, mut changes: mpsc::UnboundedReceiver<Change>) {
        // A standby discards changes, so a new leader starts from the whole cache. The environments go first, because
        // a session without one behaves as if it had been deleted.
        let context = self.context.clone();
        for key in context.operator.caches.environments.list_keys() {
            self.environments.sync_environments(&key);
        }
        let caches = &context.operator.caches;
        for key in caches.sessions.list_keys().into_iter().chain(caches.pvcs.list_keys()).collect::<BTreeSet<_>>() {
            self.notify_all_sessions(&key);
            tokio::task::yield_now().await;
        }
        while let Some(change) = changes.recv().await {
            self.route_change(change);
        }
    }

    fn route_change(&mut self, change: Change) {
        match change {
            Change::Environment(key) => {
                if self.environments.sync_environments(&key) {
                    self.notify_all_sessions(&key);
                }
            }
            Change::Quota { namespace } => self.context.registry.notify_changed(|key| key.namespace == namespace),
            Change::Object { key, session_name } => {
                self.context.registry.get_owner(&key).inspect(|environment| environment.notify_changed());
                session_name.inspect(|name| self.notify_session(&key, name));
            }
        }
    }

    fn notify_all_sessions(&self, key: &CacheKey) {
        let objects = self.context.operator.caches.snapshot(key);
        for session in objects.sessions.iter() {
            self.notify_session(key, &session.name_any());
        }
        let pvc_session_names = objects.pvcs.iter().filter_map(|pvc| pvc.session.as_ref());
        for name in pvc_session_names.filter(|name| objects.sessions.get(name).is_none()) {
            self.notify_session(key, name);
        }
    }

    fn notify_session(&self, key: &CacheKey, session_name: &str) {
        self.context.sessions.send_message(key, session_name, SessionMessage::ObjectChanged);
        self.retention.reschedule_session(key, session_name);
    }
}
