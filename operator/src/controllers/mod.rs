//! The controllers, and the routing of cache changes to them. They run only on the leader.
//!
//! | Module | Runs as | Job |
//! |---|---|---|
//! | [`environment`] | a kube-runtime `Controller`, and a poller task for each resource | validates the spec, polls the work queue, and keeps the warm pool and the status |
//! | [`session`] | one task for each session that has a run | takes a work item from its ack to its stop |
//! | `retention` | a kube-runtime `Controller` | wakes a sleeping session when its workspace expires or its objects need repair |
//! | `ended_sessions` | a periodic scan | asks the API whether sleeping sessions have ended |
//! | [`garbage_collector`] | a periodic scan | deletes the leftovers of a crash |

mod change_router;
mod ended_sessions;
pub mod environment;
mod feed;
pub mod garbage_collector;
mod retention;
pub mod session;
mod supervisor;

use std::sync::Arc;

use tokio::sync::mpsc;

use self::{
    change_router::ChangeRouter,
    environment::{EnvironmentContext, EnvironmentLifecycle, Registry},
    retention::RetentionScheduler,
    supervisor::restart_on_panic,
};
use crate::{
    builders,
    cache::{CacheKey, Change},
    context::Context,
    crd::SandboxSession,
};

/// The interface of the controllers to the rest of the operator.
pub(crate) struct Controllers(Arc<EnvironmentContext>);

impl Controllers {
    pub fn new(context: Arc<Context>) -> Self {
        Self(Arc::new(EnvironmentContext::new(context)))
    }

    pub fn context(&self) -> &Context {
        &self.0.operator
    }

    pub fn registry(&self) -> &Registry {
        &self.0.registry
    }

    /// Runs every controller. Call it once this replica is the leader. It returns only if a controller stops.
    pub async fn run(&self, changes: mpsc::UnboundedReceiver<Change>) {
        let (environments, environment_controller) = EnvironmentLifecycle::new(self.0.clone());
        let (retention, retention_controller) = RetentionScheduler::new(self.0.clone());
        let router = ChangeRouter { context: self.0.clone(), environments, retention };
        tokio::select! {
            biased;
            () = router.run(changes) => {}
            () = environment_controller => {}
            () = retention_controller => {}
            _ = restart_on_panic("ended_sessions", || ended_sessions::run(&self.0)) => {}
            _ = restart_on_panic("garbage_collector", || garbage_collector::run(&self.0.operator)) => {}
        }
    }

    /// Polls the work queue of this session at once, or every work queue if the session is new.
    pub fn request_poll(&self, session_id: &str) {
        let sessions = self.find_sessions(session_id);
        let is_candidate = |key: &CacheKey| sessions.is_empty() || sessions.iter().any(|(known, _)| known == key);
        self.0.registry.find_handles(is_candidate).iter().for_each(|handle| handle.poll_requested.notify_one());
    }

    /// Asks the API at once whether the session has ended. Like the requests of a claim, this one follows from the
    /// session's own activity, so it bypasses the rate limiter.
    pub async fn check_session_ended(&self, session_id: &str) {
        for (key, session) in self.find_sessions(session_id) {
            ended_sessions::check_session(&self.0, &key, &session).await;
        }
    }

    fn find_sessions(&self, session_id: &str) -> Vec<(CacheKey, Arc<SandboxSession>)> {
        let sessions = &self.0.operator.caches.sessions;
        let find_session = |key: CacheKey| {
            let session = sessions.get(&key, &builders::get_session_name(&key.id, session_id))?;
            Some((key, session))
        };
        sessions.list_keys().into_iter().filter_map(find_session).collect()
    }
}
