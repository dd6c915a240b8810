//! A session's past events. They are read newest first, and only as far back as the caller needs.

use std::collections::HashSet;
use std::sync::Arc;

use reqwest::Method;

use crate::client::Client;
use crate::error::{Error, Result};
use crate::event::{Event, EventKind, StopReason};
use crate::page::Page;
use crate::session_state::{HistoryCoverage, SessionState};

/// The event types that [`SessionState`] depends on.
const STATE_EVENT_TYPES: &[&str] = &[
    "agent.tool_use",
    "agent.custom_tool_use",
    "agent.tool_result",
    "user.tool_result",
    "user.custom_tool_result",
    "user.tool_confirmation",
    "session.status_idle",
    "session.status_running",
    "session.status_rescheduled",
    "session.status_terminated",
    "session.thread_status_running",
    "session.thread_status_rescheduled",
    "session.thread_status_idle",
    "session.thread_status_terminated",
];
/// The first five of [`STATE_EVENT_TYPES`]: tool calls and their results.
const CALL_AND_RESULT_EVENT_TYPES: &[&str] = STATE_EVENT_TYPES.split_at(5).0;

/// The first request is small, because most callers need only a few events and each result includes its whole output.
const FIRST_PAGE_SIZE: u32 = 32;
const MAX_PAGE_SIZE: u32 = 1000;

/// The sort order of a list of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// Ascending by time.
    OldestFirst,
    /// Descending by time.
    NewestFirst,
}

/// The parameters of [`Client::list_events`].
#[derive(Clone, Copy, Debug)]
pub struct EventQuery<'a> {
    /// The sort order.
    pub order: Order,
    /// The maximum number of events per page.
    pub limit: u32,
    /// The event types to return. An empty slice selects all types.
    pub types: &'a [&'a str],
}

/// The newest events of a session, oldest first.
struct RecentEvents {
    events: Vec<Event>,
    coverage: HistoryCoverage,
}

impl RecentEvents {
    /// `next_page` is the cursor that the last response returned.
    fn from_newest_first(mut events: Vec<Event>, next_page: Option<&str>) -> Self {
        events.reverse();
        let coverage = if next_page.is_some() { HistoryCoverage::Partial } else { HistoryCoverage::Complete };
        Self { events, coverage }
    }
}

impl Client {
    /// Returns one page of a session's events. `page` is the previous [`Page::next_page`].
    pub async fn list_events(
        &self,
        session_id: &str,
        query: EventQuery<'_>,
        page: Option<&str>,
    ) -> Result<Page<Event>> {
        let order = match query.order {
            Order::OldestFirst => "asc",
            Order::NewestFirst => "desc",
        };
        let types: Vec<_> = query.types.iter().map(|event_type| ("types[]", event_type)).collect();
        let send_request = || async {
            let request = self
                .build_request(Method::GET, &["sessions", session_id, "events"])?
                .query(&[("limit", query.limit)])
                .query(&[("order", Some(order)), ("page", page)])
                .query(&types);
            self.start_request(request).await
        };
        self.event_page_reader.fetch_page(self.request_timeout, send_request).await
    }

    /// Reads the session's current state from its history.
    pub async fn get_session_state(&self, session_id: &str) -> Result<SessionState> {
        let mut state = SessionState::default();
        self.update_session_state(session_id, &mut state).await?;
        Ok(state)
    }

    /// Applies the events that `state` has missed, and returns whether there were any. Cancel safe.
    ///
    /// For an empty `state`, the history is read back to the end of a turn: the session does not wait for a call from
    /// before that point unless a later event lists it. Otherwise it is read back to an event that `state` has already
    /// applied. The whole history is read if `state` missed an event in between, or
    /// [needs earlier events](SessionState::needs_earlier_history).
    pub async fn update_session_state(&self, session_id: &str, state: &mut SessionState) -> Result<bool> {
        let was_empty = state.is_empty();
        // A queued event has no final position in the history, so it cannot mark where reading may stop.
        let is_checkpoint = |event: &Event| event.processed_at.is_some() && state.has_applied(event);
        let should_stop_at = |event: &Event| match event.kind {
            EventKind::SessionIdle(StopReason::TurnEnded) if was_empty => true,
            _ => is_checkpoint(event),
        };
        let RecentEvents { mut events, coverage } =
            self.read_recent_events(session_id, STATE_EVENT_TYPES, should_stop_at).await?;
        events.retain(|event| !matches!(event.kind, EventKind::Other));
        // A history never shrinks, so an empty response must not discard the open calls that `state` has.
        if events.is_empty() && !was_empty {
            return Ok(false);
        }
        let has_new_events = events.last().is_some_and(|newest| !state.has_applied(newest));

        let mut has_gap = false;
        if coverage == HistoryCoverage::Complete || was_empty {
            *state = SessionState::with_coverage(coverage);
            apply_events(state, events);
        } else {
            let overlap_start = events.iter().position(is_checkpoint).unwrap_or_default();
            let overlap_end = events.iter().rposition(is_checkpoint).map_or(0, |index| index + 1);
            has_gap = !events[overlap_start..overlap_end].iter().all(|event| state.has_applied(event));
            if !has_gap {
                apply_events(state, events.drain(overlap_end..));
            }
        }
        if has_gap || state.needs_earlier_history() {
            let full_history = self.read_pages(session_id, STATE_EVENT_TYPES, |_| false).await?;
            *state = SessionState::default();
            apply_events(state, full_history.events);
        }
        Ok(has_new_events || has_gap)
    }

    /// Whether the primary thread's history contains a result for `call_id`.
    pub async fn has_tool_result(&self, session_id: &str, call_id: &str) -> Result<bool> {
        let is_result = |event: &Event| matches!(&event.kind, EventKind::ToolResult { call_id: id } if id == call_id);
        let should_stop_at = |event: &Event| is_result(event) || event.id == call_id;
        let recent = self.read_recent_events(session_id, CALL_AND_RESULT_EVENT_TYPES, should_stop_at).await?;
        Ok(recent.events.iter().any(is_result))
    }

    /// Like [`Client::read_pages`], but tries one small page first.
    async fn read_recent_events(
        &self,
        session_id: &str,
        types: &[&str],
        should_stop_at: impl Fn(&Event) -> bool,
    ) -> Result<RecentEvents> {
        let query = EventQuery { order: Order::NewestFirst, limit: FIRST_PAGE_SIZE, types };
        match self.list_events(session_id, query, None).await {
            Ok(page) if page.next_page.is_none() || page.data.iter().any(&should_stop_at) => {
                return Ok(RecentEvents::from_newest_first(page.data, page.next_page.as_deref()));
            }
            Ok(_) | Err(Error::ResponseTooLarge(_)) => {}
            Err(error) => return Err(error),
        }
        // Restart from the newest event, because a cursor is valid only for a query with the same parameters.
        self.read_pages(session_id, types, should_stop_at).await
    }

    /// Reads pages, newest first, until one contains an event that satisfies `should_stop_at` or the history ends.
    async fn read_pages(
        &self,
        session_id: &str,
        types: &[&str],
        should_stop_at: impl Fn(&Event) -> bool,
    ) -> Result<RecentEvents> {
        let mut query = EventQuery { order: Order::NewestFirst, limit: MAX_PAGE_SIZE, types };
        let mut events = Vec::new();
        let mut answered_call_ids = HashSet::new();
        let mut cursor = None;
        loop {
            let page = match self.list_events(session_id, query, cursor.as_deref()).await {
                // A page of results with images can exceed the body size limit. Restart with smaller pages.
                Err(Error::ResponseTooLarge(_)) if query.limit > 1 => {
                    query.limit /= 10;
                    (events, answered_call_ids, cursor) = Default::default();
                    continue;
                }
                result => result?,
            };
            let is_last_page = page.next_page.is_none() || page.data.iter().any(&should_stop_at);
            for mut event in page.data {
                drop_input_if_answered(&mut event, &mut answered_call_ids);
                events.push(event);
            }
            cursor = page.next_page;
            if is_last_page {
                return Ok(RecentEvents::from_newest_first(events, cursor.as_deref()));
            }
        }
    }
}

/// Frees the input of a call that already has a result, which can be as large as a whole file. Events must be passed
/// newest first, so that each result precedes its call.
fn drop_input_if_answered(event: &mut Event, answered_call_ids: &mut HashSet<String>) {
    match &mut event.kind {
        EventKind::ToolResult { call_id } => {
            answered_call_ids.insert(call_id.clone());
        }
        EventKind::ToolCall(call) if answered_call_ids.remove(&call.id) => Arc::make_mut(call).input = Box::default(),
        _ => {}
    }
}

fn apply_events(state: &mut SessionState, events: impl IntoIterator<Item = Event>) {
    for event in events {
        state.apply_event(event);
    }
}
