//! `/v1/sessions`, except for the event stream.

use std::ops::Range;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::clock::Time;
use crate::error::{ApiError, Result, parse_json_body};
use crate::middleware::request::ApiRequest;
use crate::state::history::{History, PageQuery, SortOrder};
use crate::state::server_state::SharedState;
use crate::state::session_lifecycle::{SessionOverrides, SessionRemoval};
use crate::state::user_events::parse_user_events;

const MAX_PAGE_SIZE: usize = 1000;

pub async fn create_session(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let new_session = parse_json_body(&request.body)?;
    shared.lock().create_session(new_session, SessionOverrides::default()).map(Json)
}

pub async fn get_session(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    Ok(Json(shared.lock().get_session(request.path_param("session"))?.to_json()))
}

pub async fn archive_session(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    shared.lock().remove_session(request.path_param("session"), SessionRemoval::Archive)?;
    get_session(shared, request).await
}

pub async fn delete_session(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let session_id = request.path_param("session");
    shared.lock().remove_session(session_id, SessionRemoval::Delete)?;
    Ok(Json(json!({"type": "session_deleted", "id": session_id})))
}

pub async fn send_events(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        events: Vec<Value>,
    }
    let session_id = request.path_param("session");
    let max_bytes = shared.lock().get_session_switches(session_id)?.max_send_bytes;
    if request.body.len() > max_bytes {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the request is over {max_bytes} bytes")));
    }
    let Body { events } = parse_json_body(&request.body)?;
    let events = parse_user_events(events)?;
    let processed_events = shared.lock().process_user_events(session_id, events, request.caller.kind())?;
    Ok(Json(Value::from_iter([("data", processed_events)])))
}

pub async fn list_events(shared: SharedState, request: ApiRequest) -> Result<Response> {
    let order = match request.query_param("order") {
        None | Some("asc") => SortOrder::Ascending,
        Some("desc") => SortOrder::Descending,
        Some(_) => return Err(ApiError::bad_request("order must be asc or desc")),
    };
    let types: Vec<_> = request.query_values("types[]").collect();
    let page = {
        let mut state = shared.lock();
        let history = &state.get_session(request.path_param("session"))?.history;
        let index_range = select_index_range(history, &request, order)?;
        let limit = request.parse_bounded_query_param("limit", MAX_PAGE_SIZE)?.unwrap_or(MAX_PAGE_SIZE);
        history.get_page(&PageQuery { index_range, types: &types, order, limit })
    };
    // The events are already serialized, so the body is assembled from their bytes.
    let next_page = json!(page.next_index.map(|index| index.to_string()));
    let suffix = format!("],\"next_page\":{next_page}}}");
    let body = [b"{\"data\":[", &page.events.join(&b',')[..], suffix.as_bytes()].concat();
    Ok(([("content-type", "application/json")], body).into_response())
}

/// Returns the indices of the events that the `created_at` filters and the `page` cursor allow.
fn select_index_range(history: &History, request: &ApiRequest, order: SortOrder) -> Result<Range<usize>> {
    let mut range = 0..history.len();
    for operator in ["gt", "gte", "lt", "lte"] {
        let Some(bound) = request.parse_query_param::<Timestamp>(&format!("created_at[{operator}]"))? else {
            continue;
        };
        let bound = Time::from(bound);
        let boundary_index = match operator {
            "gt" | "lte" => history.partition_point(|created_at| created_at <= bound),
            _ => history.partition_point(|created_at| created_at < bound),
        };
        match operator {
            "gt" | "gte" => range.start = range.start.max(boundary_index),
            _ => range.end = range.end.min(boundary_index),
        }
    }
    if let Some(cursor_index) = request.parse_query_param::<usize>("page")? {
        match order {
            SortOrder::Ascending => range.start = range.start.max(cursor_index),
            SortOrder::Descending => range.end = range.end.min(cursor_index.saturating_add(1)),
        }
    }
    Ok(range)
}
