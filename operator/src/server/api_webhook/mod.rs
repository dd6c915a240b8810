//! The endpoint for the API's webhooks. A delivery only makes the operator query the API sooner. Its content is never
//! trusted, so a lost delivery causes a delay and nothing else.

mod relay;
mod signature;

use std::{
    collections::{HashSet, VecDeque},
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::Context;
use axum::{
    Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State, rejection::BytesRejection},
    http::{HeaderMap, StatusCode},
    routing::post,
};
use jiff::Timestamp;
use serde::Deserialize;

use self::{
    relay::{RELAYED_HEADER, Relay, WEBHOOK_PATH},
    signature::{SignatureError, SigningKeys},
};
use super::state::ServerState;
use crate::controllers::Controllers;

/// A delivery holds a few ids.
const MAX_BODY_BYTES: usize = 64 << 10;
/// A duplicate of an older delivery causes one unnecessary API request.
const MAX_RECENT_IDS: usize = 10_000;

#[derive(Clone, Copy)]
enum Outcome {
    Accepted,
    Ignored,
    Duplicate,
    Relayed(StatusCode),
    Rejected(SignatureError),
    TooLarge,
    Malformed,
    NoKey,
    NoLeader,
}

impl Outcome {
    /// The status code, and the body that is also the metric label. The sender retries after any status but 2xx.
    fn into_response(self) -> (StatusCode, &'static str) {
        match self {
            Self::Accepted => (StatusCode::OK, "accepted"),
            Self::Ignored => (StatusCode::OK, "ignored"),
            Self::Duplicate => (StatusCode::OK, "duplicate"),
            Self::Relayed(status) => (status, "relayed"),
            Self::Rejected(SignatureError::Invalid) => (StatusCode::UNAUTHORIZED, "bad_signature"),
            Self::Rejected(SignatureError::Expired) => (StatusCode::UNAUTHORIZED, "stale"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::Malformed => (StatusCode::BAD_REQUEST, "malformed"),
            Self::NoKey => (StatusCode::SERVICE_UNAVAILABLE, "no_key"),
            Self::NoLeader => (StatusCode::SERVICE_UNAVAILABLE, "no_leader"),
        }
    }
}

/// What a delivery suggests about its session.
enum Hint {
    WorkQueued,
    SessionEnded,
}

#[derive(Deserialize)]
struct Delivery {
    data: Event,
}

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    session_id: Option<String>,
    /// The older name of `session_id`.
    id: Option<String>,
}

struct Endpoint {
    state: ServerState,
    key_file: PathBuf,
    /// The last logged error, so that unauthenticated requests cannot flood the log with it.
    last_key_error: Mutex<Option<String>>,
    relay: Relay,
    recent_ids: Mutex<RecentIds>,
}

pub fn build_router(state: ServerState, key_file: PathBuf, port: u16) -> anyhow::Result<Router> {
    let relay = Relay::new(port)?;
    let endpoint = Endpoint { state, key_file, last_key_error: Mutex::default(), relay, recent_ids: Mutex::default() };
    // This logs an invalid key at startup. It does not stop the operator, which works without webhooks.
    endpoint.load_keys();
    let routes = Router::new().route(WEBHOOK_PATH, post(receive_delivery)).layer(DefaultBodyLimit::max(MAX_BODY_BYTES));
    Ok(routes.with_state(Arc::new(endpoint)))
}

async fn receive_delivery(
    State(endpoint): State<Arc<Endpoint>>,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> (StatusCode, &'static str) {
    let Some(controllers) = endpoint.state.get() else { return Outcome::NoLeader.into_response() };
    let outcome = match body {
        Ok(body) => endpoint.handle_delivery(controllers, &headers, body).await,
        Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => Outcome::TooLarge,
        Err(_) => Outcome::Malformed,
    };
    let (status, label) = outcome.into_response();
    controllers.context().metrics.count_webhook(label);
    (status, label)
}

impl Endpoint {
    /// Reads the key file for each delivery, so that a changed Secret needs no restart.
    fn load_keys(&self) -> Option<SigningKeys> {
        let keys = std::fs::read_to_string(&self.key_file).context("its Secret or entry is missing, or is not UTF-8");
        let keys = keys.and_then(|text| SigningKeys::parse(&text));
        let key_error = keys.as_ref().err().map(ToString::to_string);
        let previous_error = std::mem::replace(&mut *self.last_key_error.lock().unwrap(), key_error.clone());
        if let Some(error) = key_error.filter(|error| previous_error.as_ref() != Some(error)) {
            tracing::error!(error, file = %self.key_file.display(), "cannot use the webhook signing key");
        }
        keys.ok()
    }

    async fn handle_delivery(&self, controllers: &Arc<Controllers>, headers: &HeaderMap, body: Bytes) -> Outcome {
        let Some(keys) = self.load_keys() else { return Outcome::NoKey };
        let id = match keys.verify(headers, &body, Timestamp::now()) {
            Ok(id) => id,
            Err(error) => return Outcome::Rejected(error),
        };
        let Ok(Delivery { data: event }) = serde_json::from_slice(&body) else { return Outcome::Malformed };
        let hint = match event.kind.as_str() {
            "session.status_run_started" => Hint::WorkQueued,
            "session.status_terminated" | "session.deleted" => Hint::SessionEnded,
            _ => return Outcome::Ignored,
        };
        let Some(session_id) = event.session_id.or(event.id) else { return Outcome::Malformed };

        if !controllers.context().election.is_leader() {
            if headers.contains_key(RELAYED_HEADER) {
                return Outcome::NoLeader;
            }
            let relayed = self.relay.forward_delivery(controllers.context(), headers, body).await;
            let relayed = relayed.inspect_err(|error| tracing::warn!(%error, "cannot forward a webhook to the leader"));
            return relayed.map_or(Outcome::NoLeader, Outcome::Relayed);
        }
        if !self.recent_ids.lock().unwrap().insert(id) {
            return Outcome::Duplicate;
        }
        match hint {
            Hint::WorkQueued => controllers.request_poll(&session_id),
            Hint::SessionEnded => {
                let controllers = controllers.clone();
                tokio::spawn(async move { controllers.check_session_ended(&session_id).await });
            }
        }
        Outcome::Accepted
    }
}

/// The ids of the latest deliveries.
#[derive(Default)]
struct RecentIds {
    ids: HashSet<Arc<str>>,
    oldest_first: VecDeque<Arc<str>>,
}

impl RecentIds {
    /// Returns whether the id is new.
    fn insert(&mut self, id: &str) -> bool {
        let id = Arc::<str>::from(id);
        if !self.ids.insert(id.clone()) {
            return false;
        }
        self.oldest_first.push_back(id);
        if self.oldest_first.len() > MAX_RECENT_IDS {
            self.oldest_first.pop_front().map(|oldest| self.ids.remove(&oldest));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_ids_are_remembered() {
        let mut recent = RecentIds::default();
        assert!((0..=MAX_RECENT_IDS).all(|id| recent.insert(&id.to_string())));
        assert_eq!([recent.insert("1"), recent.insert("0")], [false, true]);
        assert_eq!(recent.ids.len(), MAX_RECENT_IDS);
    }
}
