//! Wakes a session that has no run, and so no task, when its workspace or its `SandboxSession` expires, when its PVC
//! has to be adopted, or when its status has to be rebuilt.
//!
//! The session's own task performs the action, so that it cannot race with a new run. The `Controller` holds only the
//! sessions that have a due time. By default a sleeping session has none.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use agents_api::Backoff;
use futures::StreamExt;
use jiff::Timestamp;
use kube::{
    ResourceExt,
    api::ObjectMeta,
    runtime::controller::{Action, Config},
};
use tokio::{sync::oneshot, time::timeout};

use super::{
    environment::EnvironmentContext,
    feed::ControllerFeed,
    session::{EnvironmentSource, SessionMessage, retention::get_next_action_time},
};
use crate::{
    cache::CacheKey,
    crd::{DEFAULT_PROFILE, SandboxSession, SessionSpec},
};

/// After an upgrade or a restore, every session is due at once. This limits their tasks and their requests.
const MAX_CONCURRENT_SESSIONS: u16 = 16;
/// How long one session counts against that limit.
const TASK_TIMEOUT: Duration = Duration::from_secs(30);
/// The delays before a session whose action has failed is woken again, unless one of its objects changes.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);
/// Due times are on the wall clock and requeues on the monotonic clock. This bounds the effect of their drift.
const MAX_REQUEUE_DELAY: Duration = Duration::from_hours(1);

pub struct RetentionScheduler {
    state: Arc<SchedulerState>,
    feed: ControllerFeed<SandboxSession>,
}

struct SchedulerState {
    context: Arc<EnvironmentContext>,
    /// For each session that was still due after it was woken.
    backoffs: Mutex<HashMap<(CacheKey, String), Backoff>>,
}

impl RetentionScheduler {
    /// Also returns the future that runs the retention `Controller`.
    pub fn new(context: Arc<EnvironmentContext>) -> (Self, impl Future<Output = ()>) {
        let state = Arc::new(SchedulerState { context, backoffs: Mutex::default() });
        let (feed, controller) = ControllerFeed::new();
        let controller = controller.with_config(Config::default().concurrency(MAX_CONCURRENT_SESSIONS));
        let reconciliations = controller.run(reconcile, error_policy, state.clone());
        (Self { state, feed }, reconciliations.for_each(|_| std::future::ready(())))
    }

    /// Call this when one of the session's objects or its environment has changed.
    pub fn reschedule_session(&self, key: &CacheKey, session_name: &str) {
        // The `Controller` needs only the identity: `reconcile` reads the current state from the cache.
        let reference = SandboxSession {
            metadata: ObjectMeta {
                name: Some(session_name.into()),
                namespace: Some(key.namespace.clone()),
                ..Default::default()
            },
            spec: SessionSpec { environment_id: key.id.clone(), session_id: String::new() },
            status: None,
        };
        match self.state.get_time_until_due(key, session_name) {
            Some(_) => self.feed.apply(reference),
            None => self.feed.remove(reference),
        }
    }
}

async fn reconcile(session: Arc<SandboxSession>, state: Arc<SchedulerState>) -> Result<Action, !> {
    let key = CacheKey { namespace: session.namespace().unwrap_or_default(), id: session.spec.environment_id.clone() };
    let name = session.name_any();
    let mut time_until_due = state.get_time_until_due(&key, &name);
    if time_until_due == Some(Duration::ZERO) {
        state.context.operator.election.wait_until_leader().await;
        let (idle_signal, task_is_idle) = oneshot::channel();
        state.context.sessions.send_message(&key, &name, SessionMessage::RetentionDue(idle_signal));
        timeout(TASK_TIMEOUT, task_is_idle).await.ok();
        time_until_due = state.get_time_until_due(&key, &name);
    }
    Ok(match time_until_due {
        None => Action::await_change(),
        Some(Duration::ZERO) => {
            let mut backoffs = state.backoffs.lock().unwrap();
            let create_backoff = || Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
            Action::requeue(backoffs.entry((key, name)).or_insert_with(create_backoff).next_delay())
        }
        Some(remaining) => Action::requeue(remaining.min(MAX_REQUEUE_DELAY)),
    })
}

fn error_policy(_: Arc<SandboxSession>, error: &!, _: Arc<SchedulerState>) -> Action {
    *error
}

impl SchedulerState {
    /// Returns `None` if the session has no due time. Resets the backoff of a session that is not due now.
    fn get_time_until_due(&self, key: &CacheKey, session_name: &str) -> Option<Duration> {
        let policy = self.context.registry.resolve_environment(key, DEFAULT_PROFILE).map(|resolved| resolved.policy);
        let due_at = get_next_action_time(&self.context.operator.caches.snapshot(key), session_name, policy.as_ref());
        let remaining = due_at.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        if remaining != Some(Duration::ZERO) {
            self.backoffs.lock().unwrap().remove(&(key.clone(), session_name.into()));
        }
        remaining
    }
}
