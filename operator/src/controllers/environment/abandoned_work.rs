//! Finds the acked work items that no worker serves. The API never offers those again.
//!
//! An item of one of the operator's own sessions is passed to that session's task, which ends it. Such an item follows
//! from a delayed ack, or from a `SandboxSession` that was deleted while no operator ran. The others are only counted.

use std::time::Duration;

use agents_api::{Client, Work, WorkState};
use jiff::Timestamp;

use super::{
    context::EnvironmentContext,
    handle::EnvironmentHandle,
    state::{KeyState, StateEvent},
};
use crate::{
    builders,
    cache::{CacheKey, EnvironmentObjects},
    context::Context,
    controllers::session::{SessionMessage, StrandedWorkItem},
    rate_limiter::Priority,
};

const SCAN_INTERVAL: Duration = Duration::from_mins(10);
const MAX_PAGES: usize = 10;
const PAGE_SIZE: u32 = 100;
/// Longer than any worker needs for its next heartbeat.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);
/// Covers a lease TTL and a scan interval. It keeps a restore from checking every sleeping session.
const MAX_STOPPED_ITEM_AGE: Duration = Duration::from_mins(15);

/// An acked work item that belongs to none of the operator's runs.
struct UnservedItem {
    work_id: String,
    state: WorkState,
    /// The name of the `SandboxSession`, if the operator has served the session before.
    session_name: Option<String>,
    /// Whether it is certain that no worker serves the item.
    is_abandoned: bool,
}

pub async fn run(context: &EnvironmentContext, handle: &EnvironmentHandle) {
    let mut changes = handle.subscribe();
    loop {
        drop(changes.wait_for(|current| current.state.credential == KeyState::Accepted).await);
        let Some(client) = handle.get_client() else { continue };
        let items = list_unserved_items(&context.operator, &handle.key, &client).await;
        let (abandoned, undecided): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| item.is_abandoned);
        let mut abandoned_count = 0;
        for UnservedItem { work_id, state, session_name, .. } in abandoned {
            let item = StrandedWorkItem { state, work_id, base_url: handle.resource().spec.base_url().into() };
            match session_name {
                Some(name) => context.sessions.send_message(&handle.key, &name, SessionMessage::WorkItemStranded(item)),
                None => abandoned_count += 1,
            }
        }
        handle.record(StateEvent::AbandonedWorkCounted(abandoned_count));
        tokio::time::sleep(if undecided.is_empty() { SCAN_INTERVAL } else { HEARTBEAT_TIMEOUT }).await;
    }
}

async fn list_unserved_items(operator: &Context, key: &CacheKey, client: &Client) -> Vec<UnservedItem> {
    let (mut items, mut cursor) = (Vec::new(), None);
    for _ in 0..MAX_PAGES {
        operator.rate_limiter.acquire(Priority::Background).await;
        if operator.rate_limiter.is_paused(key) {
            break;
        }
        let page = client.list_work(&key.id, PAGE_SIZE, cursor.as_deref()).await;
        let Ok(page) = page.inspect_err(|error| operator.record_api_error(key, error)) else { break };
        let objects = operator.caches.snapshot(key);
        items.extend(page.data.iter().filter_map(|work| to_unserved_item(work, key, &objects)));
        cursor = page.next_page;
        if cursor.is_none() {
            break;
        }
    }
    items
}

fn to_unserved_item(work: &Work, key: &CacheKey, objects: &EnvironmentObjects) -> Option<UnservedItem> {
    let session_name = (work.session_id().map(|session_id| builders::get_session_name(&key.id, session_id)))
        .filter(|name| objects.sessions.get(name).is_some() || objects.pvcs.iter_by_session(name).next().is_some());
    let status = session_name.as_ref().and_then(|name| objects.sessions.get(name)?.status.as_ref());
    // A session that has had no run since it was rebuilt may have lost one with its previous `SandboxSession`.
    let is_rebuilt = session_name.is_some() && status.is_none_or(|status| status.runs == 0);
    let is_older_than = |age: Duration| {
        let last_activity_at = work.latest_heartbeat_at.max(work.acknowledged_at);
        last_activity_at.is_none_or(|time| time <= Timestamp::now() - age)
    };
    let is_abandoned = match work.state {
        _ if status.is_some_and(|status| status.run.is_some()) => return None,
        WorkState::Starting | WorkState::Active | WorkState::Stopping if is_rebuilt => true,
        WorkState::Stopped if is_rebuilt && !is_older_than(MAX_STOPPED_ITEM_AGE) => true,
        WorkState::Starting => is_older_than(HEARTBEAT_TIMEOUT),
        // The lease of another worker's item expires by itself.
        WorkState::Active if session_name.is_some() => is_older_than(HEARTBEAT_TIMEOUT),
        _ => return None,
    };
    Some(UnservedItem { work_id: work.id.clone(), state: work.state, session_name, is_abandoned })
}
