//! `/v1/memory_stores/{id}/memories`.

use axum::Json;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::error::{ApiError, Result, parse_json_body};
use crate::middleware::request::ApiRequest;
use crate::state::memory::{Memory, MemoryStore, MemoryUpdate};
use crate::state::server_state::{ServerState, SharedState};

const DEFAULT_PAGE_SIZE: usize = 20;
const MAX_PAGE_SIZE: usize = 100;
const MAX_FULL_VIEW_PAGE_SIZE: usize = 20;

#[derive(Serialize)]
pub struct MemoryPage {
    data: Vec<ListItem>,
    next_page: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ListItem {
    /// With `depth=1`, a subdirectory in place of the memories in it.
    MemoryPrefix { path: String },
    #[serde(untagged)]
    Memory(Memory),
}

/// The `view` query parameter: whether a response includes the content of each memory.
#[derive(Clone, Copy, PartialEq)]
enum View {
    Basic,
    Full,
}

fn parse_view(request: &ApiRequest, default: View) -> Result<View> {
    match request.query_param("view") {
        None => Ok(default),
        Some("basic") => Ok(View::Basic),
        Some("full") => Ok(View::Full),
        Some(_) => Err(ApiError::bad_request("view must be basic or full")),
    }
}

fn apply_view(memory: &Memory, view: View) -> Memory {
    let mut memory = memory.clone();
    if view == View::Basic {
        memory.content = None;
    }
    memory
}

fn get_writable_store<'a>(state: &'a mut ServerState, request: &ApiRequest) -> Result<&'a mut MemoryStore> {
    match state.memory_stores.get_mut(request.path_param("store"))? {
        store if store.json["archived_at"].is_null() => Ok(store),
        _ => Err(ApiError::bad_request("the store is archived")),
    }
}

/// A cursor is the hex-encoded path at which its page starts, so it stays valid when the store changes between pages.
fn decode_cursor(cursor: &str) -> Result<String> {
    let path = hex::decode(cursor).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    path.ok_or_else(|| ApiError::bad_request("malformed page cursor"))
}

pub async fn list_memories(shared: SharedState, request: ApiRequest) -> Result<Json<MemoryPage>> {
    let view = parse_view(&request, View::Basic)?;
    let limit = request.parse_bounded_query_param("limit", MAX_PAGE_SIZE)?.unwrap_or(DEFAULT_PAGE_SIZE);
    let limit = if view == View::Full { limit.min(MAX_FULL_VIEW_PAGE_SIZE) } else { limit };
    let is_shallow = request.parse_query_param::<u8>("depth")? == Some(1);
    let prefix = request.query_param("path_prefix").unwrap_or("/");
    if !prefix.ends_with('/') {
        return Err(ApiError::bad_request("path_prefix must end in a slash"));
    }
    let start_path = match request.query_param("page") {
        None => prefix.to_owned(),
        Some(cursor) => decode_cursor(cursor)?,
    };

    let state = shared.lock();
    let memories = state.memory_stores.get(request.path_param("store"))?.iter_from(&start_path);
    let mut page = MemoryPage { data: Vec::new(), next_page: None };
    for memory in memories.take_while(|memory| memory.path.starts_with(prefix)) {
        let slash_offset = memory.path[prefix.len()..].find('/').filter(|_| is_shallow);
        let subdirectory = slash_offset.map(|offset| &memory.path[..=prefix.len() + offset]);
        if matches!(page.data.last(), Some(ListItem::MemoryPrefix { path }) if subdirectory == Some(path)) {
            continue;
        }
        if page.data.len() == limit {
            page.next_page = Some(hex::encode(&memory.path));
            break;
        }
        page.data.push(match subdirectory {
            Some(path) => ListItem::MemoryPrefix { path: path.into() },
            None => ListItem::Memory(apply_view(memory, view)),
        });
    }
    Ok(Json(page))
}

pub async fn get_memory(shared: SharedState, request: ApiRequest) -> Result<Json<Memory>> {
    let state = shared.lock();
    let memory = state.memory_stores.get(request.path_param("store"))?.get_memory(request.path_param("memory"))?;
    Ok(Json(apply_view(memory, parse_view(&request, View::Full)?)))
}

pub async fn create_memory(shared: SharedState, request: ApiRequest) -> Result<Json<Memory>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        path: String,
        content: String,
    }
    let Body { path, content } = parse_json_body(&request.body)?;
    let view = parse_view(&request, View::Basic)?;
    let mut state = shared.lock();
    let store = get_writable_store(&mut state, &request)?;
    let memory = store.create_memory(path, &content, request.caller.session_id())?;
    Ok(Json(apply_view(memory, view)))
}

pub async fn update_memory(shared: SharedState, request: ApiRequest) -> Result<Json<Memory>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Body {
        path: Option<String>,
        content: Option<String>,
        precondition: Option<Precondition>,
    }
    #[derive(Deserialize)]
    #[serde(tag = "type", rename_all = "snake_case")]
    enum Precondition {
        ContentSha256 { content_sha256: String },
    }
    let Body { path, content, precondition } = parse_json_body(&request.body)?;
    let expected_sha256 = precondition.map(|Precondition::ContentSha256 { content_sha256 }| content_sha256);
    let update = MemoryUpdate { path, content: content.as_deref(), expected_sha256: expected_sha256.as_deref() };
    let view = parse_view(&request, View::Basic)?;
    let mut state = shared.lock();
    let store = get_writable_store(&mut state, &request)?;
    let memory = store.update_memory(request.path_param("memory"), update, request.caller.session_id())?;
    Ok(Json(apply_view(memory, view)))
}

pub async fn delete_memory(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let memory_id = request.path_param("memory");
    let expected_sha256 = request.query_param("expected_content_sha256");
    let mut state = shared.lock();
    get_writable_store(&mut state, &request)?.delete_memory(memory_id, expected_sha256, request.caller.session_id())?;
    Ok(Json(json!({"type": "memory_deleted", "id": memory_id})))
}
