//! A bounded log of API requests. It contains no credential and no request body.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::faults::RequestAttributes;
use crate::clock::Time;
use crate::route::Route;

const MAX_ENTRIES: usize = 200_000;

/// The part of a log entry that is known when the request arrives.
#[derive(Serialize)]
pub struct LoggedRequest {
    #[serde(flatten)]
    pub attributes: RequestAttributes,
    pub path: String,
    pub query: Vec<(String, String)>,
    pub body_bytes: usize,
    /// The `anthropic-workspace-id` header.
    pub workspace_id: Option<String>,
    /// The name of the injected effect.
    pub fault: Option<&'static str>,
}

#[derive(Serialize)]
pub struct LogEntry {
    sequence: usize,
    #[serde(rename = "at")]
    received_at: Time,
    /// When the response headers were ready. `None` if the request is in flight or the client disconnected first.
    finished_at: Option<Time>,
    #[serde(flatten)]
    request: LoggedRequest,
    /// `None` for an unfinished request, and for one that a fault dropped.
    status: Option<u16>,
}

/// The query of `GET /_sim/log`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LogFilter {
    /// The lowest sequence number to return.
    #[serde(default)]
    since: usize,
    route: Option<Route>,
    environment: Option<String>,
    session: Option<String>,
}

impl LogFilter {
    fn matches(&self, request: &RequestAttributes) -> bool {
        self.route.is_none_or(|route| route == request.route)
            && (self.environment.is_none() || self.environment == request.environment_id)
            && (self.session.is_none() || self.session == request.session_id)
    }
}

#[derive(Default)]
pub struct RequestLog {
    entries: VecDeque<LogEntry>,
    /// The number of old entries that were removed to stay within [`MAX_ENTRIES`].
    pub evicted_count: usize,
}

impl RequestLog {
    /// Records the arrival of `request`, and returns its sequence number.
    pub fn record_start(&mut self, request: LoggedRequest) -> usize {
        if self.entries.len() == MAX_ENTRIES {
            self.entries.pop_front();
            self.evicted_count += 1;
        }
        let sequence = self.evicted_count + self.entries.len();
        self.entries.push_back(LogEntry {
            sequence,
            received_at: Time::now(),
            finished_at: None,
            request,
            status: None,
        });
        sequence
    }

    pub fn record_finish(&mut self, sequence: usize, status: Option<u16>) {
        if let Some(index) = sequence.checked_sub(self.evicted_count)
            && let Some(entry) = self.entries.get_mut(index)
        {
            entry.finished_at = Some(Time::now());
            entry.status = status;
        }
    }

    pub fn find_entries(&self, filter: &LogFilter) -> Vec<&LogEntry> {
        let first_index = filter.since.saturating_sub(self.evicted_count);
        self.entries.iter().skip(first_index).filter(|entry| filter.matches(&entry.request.attributes)).collect()
    }
}
