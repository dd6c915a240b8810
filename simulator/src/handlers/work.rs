//! `/v1/environments/{id}/work`.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::error::{ApiError, Result, parse_json_body};
use crate::middleware::request::ApiRequest;
use crate::state::lease::StopMode;
use crate::state::records::Actor;
use crate::state::server_state::SharedState;
use crate::state::work_item::{WorkRef, WorkState};

const MAX_BLOCK_MS: usize = 999;
const DEFAULT_RECLAIM_MS: u64 = 5000;
const DEFAULT_PAGE_SIZE: usize = 20;
const MAX_PAGE_SIZE: usize = 1000;

fn get_work_ref(request: &ApiRequest) -> WorkRef {
    WorkRef { environment_id: request.path_param("environment").to_owned(), id: request.path_param("work").to_owned() }
}

pub async fn poll_work(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let block_ms = request.parse_bounded_query_param("block_ms", MAX_BLOCK_MS)?.unwrap_or(0);
    let deadline = Instant::now() + Duration::from_millis(block_ms as u64);
    let reclaim_ms = request.parse_query_param("reclaim_older_than_ms")?.unwrap_or(DEFAULT_RECLAIM_MS);
    let reclaim_older_than = Duration::from_millis(reclaim_ms);
    loop {
        let (work_queued, time_until_reclaim) = {
            let mut state = shared.lock();
            // Authenticating on every iteration keeps a key that is revoked during a long poll from receiving work.
            state.authenticate_caller(&request.caller)?;
            let environment = state.environments.get_mut(request.path_param("environment"))?;
            if let Some(max_ms) = environment.switches.max_reclaim_ms
                && reclaim_ms > max_ms
            {
                return Err(ApiError::bad_request(format!("reclaim_older_than_ms must be at most {max_ms}")));
            }
            if let Some(item) = environment.deliver_next_item(reclaim_older_than, request.header("anthropic-worker-id"))
            {
                let (mut response, work) = (item.to_json(), item.work_ref.clone());
                response["secret"] = state.issue_work_secret(&work, &request.caller)?.into();
                return Ok(Json(response));
            }
            (environment.work_queued.clone().notified_owned(), environment.time_until_reclaim(reclaim_older_than))
        };
        let remaining_time = deadline.saturating_duration_since(Instant::now());
        if remaining_time.is_zero() {
            return Ok(Json(Value::Null));
        }
        let timeout = time_until_reclaim.unwrap_or(Duration::MAX).min(remaining_time);
        tokio::time::timeout(timeout, work_queued).await.ok();
    }
}

pub async fn ack_work(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let work = get_work_ref(&request);
    let mut state = shared.lock();
    state.ack_work(&work)?;
    Ok(Json(state.get_work_item(&work)?.to_json()))
}

pub async fn record_heartbeat(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let expected_last_heartbeat = request.query_param("expected_last_heartbeat");
    let desired_ttl_seconds = request.parse_query_param("desired_ttl_seconds")?;
    shared.lock().record_heartbeat(&get_work_ref(&request), expected_last_heartbeat, desired_ttl_seconds).map(Json)
}

pub async fn stop_work(shared: SharedState, request: ApiRequest) -> Result<Response> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        #[serde(default)]
        force: bool,
    }
    let Body { force } = parse_json_body(&request.body)?;
    let mode = if force { StopMode::Force } else { StopMode::Graceful };
    let work = get_work_ref(&request);
    let mut state = shared.lock();
    state.stop_work(&work, mode, Actor::Client(request.caller.kind()))?;
    let (item, switches) = state.get_work_item_and_switches(&work)?;
    if switches.stop_returns_204 {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    Ok(Json(item.to_json()).into_response())
}

pub async fn get_queue_stats(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    Ok(Json(shared.lock().environments.get_mut(request.path_param("environment"))?.compute_queue_stats()))
}

pub async fn list_work(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let limit = request.parse_bounded_query_param("limit", MAX_PAGE_SIZE)?.unwrap_or(DEFAULT_PAGE_SIZE);
    let state = shared.lock();
    let environment = state.environments.get(request.path_param("environment"))?;
    let switches = &environment.switches;
    let item_count = environment.work_ids.len();
    // A cursor is the index in `work_ids` of the first item of its page.
    let cursor: Option<usize> = request.parse_query_param("page")?;
    let indices: Box<dyn Iterator<Item = usize>> = if switches.list_newest_first {
        Box::new((0..cursor.map_or(item_count, |index| index.saturating_add(1).min(item_count))).rev())
    } else {
        Box::new(cursor.unwrap_or(0)..item_count)
    };
    let mut items = indices
        .filter_map(|index| Some((index, environment.work_items.get(&environment.work_ids[index]).ok()?)))
        .filter(|(_, item)| switches.list_keeps_stopped || item.state != WorkState::Stopped);
    let data: Vec<_> = items.by_ref().take(limit).map(|(_, item)| item.to_json()).collect();
    let next_page = items.next().map(|(index, _)| index.to_string());
    Ok(Json(json!({"data": data, "next_page": next_page})))
}

pub async fn get_work(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    Ok(Json(shared.lock().get_work_item(&get_work_ref(&request))?.to_json()))
}

pub async fn update_work(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        metadata: BTreeMap<String, Option<String>>,
    }
    let Body { metadata } = parse_json_body(&request.body)?;
    let mut state = shared.lock();
    let item = state.get_work_item(&get_work_ref(&request))?;
    for (key, value) in metadata {
        match value {
            Some(value) => item.metadata.insert(key, value.into()),
            None => item.metadata.remove(&key),
        };
    }
    Ok(Json(item.to_json()))
}
