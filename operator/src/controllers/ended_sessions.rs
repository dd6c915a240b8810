//! Asks the API whether sleeping sessions have ended.
//!
//! A finished session stays idle indefinitely, and archiving or deleting it queues no work item. Only a request finds
//! out, and `workspace.retention` starts from there.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use kube::ResourceExt;

use super::{
    environment::EnvironmentContext,
    session::{SessionMessage, has_session_ended, retention::get_next_end_check_time},
};
use crate::{cache::CacheKey, crd::SandboxSession, rate_limiter::Priority};

/// The pause between two passes over the cached sessions.
const SCAN_INTERVAL: Duration = Duration::from_secs(10);
/// The checks that were due in this time before the leader started are repeated, because the failover may have
/// interrupted them. The previous leader made the earlier ones.
const FAILOVER_MARGIN: Duration = Duration::from_secs(60);

pub async fn run(context: &EnvironmentContext) -> ! {
    let sessions = &context.operator.caches.sessions;
    // By the UID of the `SandboxSession`. Each pass drops the entries of deleted sessions.
    let mut checked_at: HashMap<String, Timestamp> = HashMap::new();
    let previous_leader_checked_until = Timestamp::now() - FAILOVER_MARGIN;
    loop {
        let mut previous_checks = std::mem::take(&mut checked_at);
        for key in sessions.list_keys() {
            let mut due_sessions = Vec::new();
            for session in sessions.snapshot(&key).iter() {
                let Some((uid, status)) = session.metadata.uid.as_ref().zip(session.status.as_ref()) else { continue };
                checked_at.extend(previous_checks.remove_entry(uid));
                let checked_until = checked_at.get(uid).copied().unwrap_or(previous_leader_checked_until);
                if get_next_end_check_time(status, checked_until).is_some_and(|time| time <= Timestamp::now()) {
                    due_sessions.push(session.clone());
                }
            }
            for session in due_sessions {
                if context
                    .registry
                    .get_owner(&key)
                    .and_then(|owner| owner.get_background_client(&context.operator.rate_limiter))
                    .is_none()
                {
                    break;
                }
                context.operator.rate_limiter.acquire(Priority::Background).await;
                check_session(context, &key, &session).await;
                checked_at.insert(session.uid().unwrap_or_default(), Timestamp::now());
            }
        }
        tokio::time::sleep(SCAN_INTERVAL).await;
    }
}

/// Tells the session's task if the API reports that the session has ended.
pub async fn check_session(context: &EnvironmentContext, key: &CacheKey, session: &SandboxSession) {
    let Some(client) =
        context.registry.get_owner(key).and_then(|owner| owner.get_background_client(&context.operator.rate_limiter))
    else {
        return;
    };
    match has_session_ended(&client, &session.spec.session_id).await {
        Ok(true) => context.sessions.send_message(key, &session.name_any(), SessionMessage::SessionEnded),
        Ok(false) => {}
        Err(error) => context.operator.record_api_error(key, &error),
    }
}
