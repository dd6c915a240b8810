//! The test-only endpoints under `/_sim`: keys, switches, faults, records and the request log.
//!
//! These requests bypass the middleware: they need no credential, are not subject to faults and are not logged.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::clock::{Seconds, Time};
use crate::error::{ApiError, Result, parse_json_body};
use crate::id::generate_id;
use crate::middleware::request::MAX_BODY_BYTES;
use crate::state::memory::MemoryUpdate;
use crate::state::records::Turn;
use crate::state::request_log::LogFilter;
use crate::state::server_state::{SharedState, SkillVersion};
use crate::state::session::Session;
use crate::state::session_lifecycle::{NewSession, SessionOverrides};
use crate::state::webhooks::WebhookEndpoint;
use crate::state::work_item::{WorkItem, WorkRef};

type JsonResult = Result<Json<Value>>;

pub fn build_router() -> Router<SharedState> {
    Router::new()
        .route("/health", get(async || build_empty_response()))
        .route("/log", get(get_request_log))
        .route("/faults", post(install_fault))
        .route("/faults/{id}", get(get_fault_hit_count).delete(remove_fault))
        .route("/keys/revoke", post(revoke_environment_key))
        .route("/environments/{id}/keys", post(issue_environment_key))
        .route("/environments/{id}/switches", post(set_switches))
        .route("/environments/{id}/webhook", get(list_webhook_attempts).post(register_webhook))
        .route("/environments/{id}/work", get(list_work_records).post(create_work_item))
        .route("/sessions", post(create_session))
        .route("/sessions/{id}", get(get_session_record))
        .route("/sessions/{id}/turns/{turn}", get(get_turn_record))
        .route("/sessions/{id}/requeue", post(requeue_session))
        .route("/sessions/{id}/revoke_tokens", post(revoke_tokens))
        .route("/sessions/{id}/terminate", post(terminate_session))
        .route("/skills", post(add_skill_version))
        .route("/memory_stores/{id}", get(read_memories).post(write_memories))
        .route("/memory_stores/{id}/journal", get(read_journal))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

fn build_empty_response() -> JsonResult {
    Ok(Json(json!({})))
}

async fn get_request_log(State(shared): State<SharedState>, Query(filter): Query<LogFilter>) -> JsonResult {
    let log = &shared.lock().request_log;
    Ok(Json(json!({"data": log.find_entries(&filter), "dropped": log.evicted_count})))
}

async fn install_fault(State(shared): State<SharedState>, body: Bytes) -> JsonResult {
    let fault_id = shared.lock().install_fault(parse_json_body(&body)?)?;
    Ok(Json(json!({"id": fault_id})))
}

async fn get_fault_hit_count(State(shared): State<SharedState>, Path(fault_id): Path<u64>) -> JsonResult {
    Ok(Json(json!({"hits": shared.lock().faults.get_hit_count(fault_id)?})))
}

async fn remove_fault(State(shared): State<SharedState>, Path(fault_id): Path<u64>) -> JsonResult {
    Ok(Json(json!({"hits": shared.lock().faults.remove(fault_id)?})))
}

async fn issue_environment_key(State(shared): State<SharedState>, Path(environment_id): Path<String>) -> JsonResult {
    let mut state = shared.lock();
    state.environments.get(&environment_id)?;
    Ok(Json(json!({"key": state.credentials.issue_environment_key(&environment_id)})))
}

async fn revoke_environment_key(State(shared): State<SharedState>, body: Bytes) -> JsonResult {
    #[derive(Deserialize)]
    struct Body {
        key: String,
    }
    let Body { key } = parse_json_body(&body)?;
    shared.lock().credentials.revoke_environment_key(key)?;
    build_empty_response()
}

async fn set_switches(
    State(shared): State<SharedState>,
    Path(environment_id): Path<String>,
    body: Bytes,
) -> JsonResult {
    let mut state = shared.lock();
    let switches = &mut state.environments.get_mut(&environment_id)?.switches;
    switches.apply_changes(parse_json_body(&body)?)?;
    Ok(Json(json!(switches)))
}

async fn register_webhook(
    State(shared): State<SharedState>,
    Path(environment_id): Path<String>,
    body: Bytes,
) -> JsonResult {
    let endpoint = WebhookEndpoint::new(parse_json_body(&body)?)?;
    shared.lock().environments.get_mut(&environment_id)?.webhook = Some(Arc::new(endpoint));
    build_empty_response()
}

async fn list_webhook_attempts(State(shared): State<SharedState>, Path(environment_id): Path<String>) -> JsonResult {
    let state = shared.lock();
    let endpoint = state.environments.get(&environment_id)?.webhook.as_deref();
    Ok(Json(json!(endpoint.map(WebhookEndpoint::list_attempts).unwrap_or_default())))
}

fn build_work_record(item: &WorkItem) -> Value {
    json!({"id": item.work_ref.id, "type": item.data["type"], "state": item.state, "runs": item.runs})
}

async fn list_work_records(State(shared): State<SharedState>, Path(environment_id): Path<String>) -> JsonResult {
    let state = shared.lock();
    let environment = state.environments.get(&environment_id)?;
    let records = environment.work_ids.iter().map(|id| environment.work_items.get(id).map(build_work_record));
    records.collect::<Result<_>>().map(Json)
}

/// Queues a work item that belongs to no session. `body` is its `data`.
async fn create_work_item(
    State(shared): State<SharedState>,
    Path(environment_id): Path<String>,
    body: Bytes,
) -> JsonResult {
    let work = WorkRef { environment_id, id: generate_id("work") };
    let mut data: Map<_, _> = parse_json_body(&body)?;
    data.entry("id").or_insert_with(|| work.id.as_str().into());
    shared.lock().environments.get_mut(&work.environment_id)?.add_work_item(&work, data.into())?;
    Ok(Json(json!({"id": work.id})))
}

async fn create_session(State(shared): State<SharedState>, body: Bytes) -> JsonResult {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        session: NewSession,
        #[serde(default)]
        overrides: SessionOverrides,
    }
    let Body { session, overrides } = parse_json_body(&body)?;
    shared.lock().create_session(session, overrides).map(Json)
}

async fn get_session_record(State(shared): State<SharedState>, Path(session_id): Path<String>) -> JsonResult {
    let state = shared.lock();
    let session = state.sessions.get(&session_id)?;
    let environment = state.environments.get(&session.environment_id)?;
    Ok(Json(json!({
        "id": session_id,
        "status": session.status,
        "open_streams": session.history.subscribers().count(),
        "work": build_work_record(environment.work_items.get(&session_id)?),
        "turns": session.turns,
        "calls": session.calls,
    })))
}

#[derive(Deserialize)]
struct TurnQuery {
    #[serde(default, rename = "wait")]
    timeout: Seconds,
}

/// Returns a turn with the inputs and results of its calls, once it has ended or the timeout has elapsed.
async fn get_turn_record(
    State(shared): State<SharedState>,
    Path((session_id, turn_id)): Path<(String, String)>,
    Query(TurnQuery { timeout }): Query<TurnQuery>,
) -> JsonResult {
    let started_at = Time::now();
    loop {
        let remaining_time = timeout.0.saturating_sub(started_at.elapsed());
        let any_turn_ended = {
            let state = shared.lock();
            let session = state.sessions.get(&session_id)?;
            let turn = session.turns.iter().rfind(|turn| turn.id == turn_id);
            let turn = turn.ok_or_else(|| ApiError::not_found("Turn", &turn_id))?;
            if remaining_time.is_zero() || turn.ended_at.is_some() {
                return Ok(Json(build_turn_record(session, turn)));
            }
            session.turn_ended.clone().notified_owned()
        };
        tokio::time::timeout(remaining_time, any_turn_ended).await.ok();
    }
}

fn build_turn_record(session: &Session, turn: &Turn) -> Value {
    let call_records = session.calls[turn.call_indices.clone()].iter().map(|call| {
        let mut call_record = json!(call);
        call_record["input"] = json!(call.input);
        call_record["content"] = json!(call.result_content);
        call_record
    });
    let mut turn_record = json!(turn);
    turn_record["calls"] = call_records.collect();
    turn_record
}

/// Queues the session's stopped work item again without an event, even if the session has ended.
async fn requeue_session(State(shared): State<SharedState>, Path(session_id): Path<String>) -> JsonResult {
    let mut state = shared.lock();
    let work = state.sessions.get(&session_id)?.work_ref();
    state.requeue_work(&work)?;
    build_empty_response()
}

/// Revokes the tokens that were issued so far for the current run. The state of the work item does not change.
async fn revoke_tokens(State(shared): State<SharedState>, Path(session_id): Path<String>) -> JsonResult {
    let mut state = shared.lock();
    let work = state.sessions.get(&session_id)?.work_ref();
    state.get_work_item(&work)?.current_run_mut().tokens_revoked_at = Some(Time::now());
    build_empty_response()
}

async fn terminate_session(State(shared): State<SharedState>, Path(session_id): Path<String>) -> JsonResult {
    shared.lock().get_scripted_agent(&session_id)?.terminate_session();
    build_empty_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SkillVersionQuery {
    name: String,
    /// The existing skill to add the version to. `None` creates a skill.
    skill_id: Option<String>,
}

/// `archive` is stored without validation, so that tests can serve a malformed one.
async fn add_skill_version(
    State(shared): State<SharedState>,
    Query(query): Query<SkillVersionQuery>,
    archive: Bytes,
) -> JsonResult {
    let skill_id = query.skill_id.clone().unwrap_or_else(|| generate_id("skill"));
    let version = json!({
        "type": "skill_version", "id": generate_id("skver"), "skill_id": skill_id,
        "name": query.name, "description": "", "created_at": Time::now().to_rfc3339(),
    });
    let mut state = shared.lock();
    let versions = match query.skill_id {
        Some(_) => state.skills.get_mut(&skill_id)?,
        None => state.skills.insert(&skill_id, Vec::new())?,
    };
    versions.push(SkillVersion { json: version.clone(), archive });
    Ok(Json(version))
}

async fn read_memories(State(shared): State<SharedState>, Path(store_id): Path<String>) -> JsonResult {
    let state = shared.lock();
    let memories = &state.memory_stores.get(&store_id)?.memories_by_path;
    Ok(Json(memories.iter().map(|(path, memory)| (path.clone(), json!(memory.content))).collect()))
}

/// Sets the content of each path in `body`, with no precondition. A null content deletes the memory.
async fn write_memories(State(shared): State<SharedState>, Path(store_id): Path<String>, body: Bytes) -> JsonResult {
    let contents_by_path: BTreeMap<String, Option<String>> = parse_json_body(&body)?;
    let mut state = shared.lock();
    let store = state.memory_stores.get_mut(&store_id)?;
    for (path, content) in contents_by_path {
        let existing_id = store.memories_by_path.get(&path).map(|memory| memory.id.clone());
        match (existing_id, content.as_deref()) {
            (Some(memory_id), None) => store.delete_memory(&memory_id, None, None)?,
            (Some(memory_id), content) => {
                store.update_memory(&memory_id, MemoryUpdate { content, ..MemoryUpdate::default() }, None)?;
            }
            (None, Some(content)) => {
                store.create_memory(path, content, None)?;
            }
            (None, None) => return Err(ApiError::not_found("Memory", &path)),
        }
    }
    build_empty_response()
}

async fn read_journal(State(shared): State<SharedState>, Path(store_id): Path<String>) -> JsonResult {
    Ok(Json(json!(shared.lock().memory_stores.get(&store_id)?.journal)))
}
