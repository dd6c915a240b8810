//! The resources that a session refers to: environments, agents and memory stores.

use axum::Json;
use serde_json::{Map, Value, json};

use crate::clock::Time;
use crate::error::{ApiError, Result, parse_json_body};
use crate::id::generate_id;
use crate::middleware::request::ApiRequest;
use crate::state::environment::Environment;
use crate::state::memory::MemoryStore;
use crate::state::server_state::SharedState;
use crate::state::session_lifecycle::iter_subagents_mut;

pub async fn create_environment(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let (id, environment) = build_resource(&request, "environment", "env")?;
    if environment["config"]["type"] != "self_hosted" {
        return Err(ApiError::bad_request("config.type must be self_hosted"));
    }
    shared.lock().environments.insert(&id, Environment::new(environment.clone()))?;
    Ok(Json(environment))
}

pub async fn get_environment(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    Ok(Json(shared.lock().environments.get(request.path_param("environment"))?.json.clone()))
}

pub async fn create_agent(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let (id, mut agent) = build_resource(&request, "agent", "agent")?;
    let defaults = json!({
        "version": 1, "system": null, "tools": [], "skills": [], "mcp_servers": [],
        "multiagent": null, "execution_identity": {"type": "service_account"},
    });
    apply_defaults(&mut agent, &defaults)?;
    agent["model"] = match agent["model"].take() {
        Value::Null => return Err(ApiError::bad_request("model is required")),
        Value::String(model_id) => json!({"id": model_id}),
        model_config => model_config,
    };
    for skill in iter_array_mut(&mut agent["skills"]) {
        apply_defaults(skill, &json!({"version": "latest"}))?;
    }
    for toolset in iter_array_mut(&mut agent["tools"]).filter(|tool| tool["type"] != "custom") {
        apply_toolset_defaults(toolset)?;
    }
    let mut state = shared.lock();
    for subagent in iter_subagents_mut(&mut agent["multiagent"]) {
        *subagent = json!({"type": "agent", "id": state.resolve_agent(subagent)?["id"], "version": 1});
    }
    state.agents.insert(&id, agent.clone())?;
    Ok(Json(agent))
}

pub async fn archive_agent(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let mut state = shared.lock();
    let agent = state.agents.get_mut(request.path_param("agent"))?;
    agent["archived_at"] = Time::now().to_rfc3339().into();
    Ok(Json(agent.clone()))
}

pub async fn create_memory_store(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let (id, store) = build_resource(&request, "memory_store", "memstore")?;
    shared.lock().memory_stores.insert(&id, MemoryStore::new(store.clone()))?;
    Ok(Json(store))
}

pub async fn archive_memory_store(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let mut state = shared.lock();
    let store = state.memory_stores.get_mut(request.path_param("store"))?;
    store.json["archived_at"] = Time::now().to_rfc3339().into();
    Ok(Json(store.json.clone()))
}

/// Returns a new id, and the request's body with that id and the fields that all named resources have.
fn build_resource(request: &ApiRequest, resource_type: &str, id_prefix: &str) -> Result<(String, Value)> {
    let mut resource = Value::Object(parse_json_body::<Map<_, _>>(&request.body)?);
    if !resource["name"].is_string() {
        return Err(ApiError::bad_request("name is required"));
    }
    let id = generate_id(id_prefix);
    resource["id"] = id.as_str().into();
    let now = Time::now().to_rfc3339();
    let defaults = json!({
        "type": resource_type, "description": "", "metadata": {},
        "created_at": now, "updated_at": now, "archived_at": null,
    });
    apply_defaults(&mut resource, &defaults)?;
    Ok((id, resource))
}

/// Completes a toolset's `default_config`, and then each tool's entry in `configs` from that.
fn apply_toolset_defaults(toolset: &mut Value) -> Result<()> {
    apply_defaults(toolset, &json!({"configs": []}))?;
    let always_allow = json!({"enabled": true, "permission_policy": {"type": "always_allow"}});
    apply_defaults(&mut toolset["default_config"], &always_allow)?;
    let default_config = toolset["default_config"].clone();
    for config in iter_array_mut(&mut toolset["configs"]) {
        apply_defaults(config, &default_config)?;
        config["type"] = config["name"].clone();
    }
    Ok(())
}

/// Copies each field of `defaults` that is missing or null in `object`.
fn apply_defaults(object: &mut Value, defaults: &Value) -> Result<()> {
    if !(object.is_object() || object.is_null()) {
        return Err(ApiError::bad_request(format!("{object} is not an object")));
    }
    for (name, default) in defaults.as_object().into_iter().flatten() {
        if object[name].is_null() {
            object[name] = default.clone();
        }
    }
    Ok(())
}

/// Yields nothing if `value` is not an array.
fn iter_array_mut(value: &mut Value) -> impl Iterator<Item = &mut Value> {
    value.as_array_mut().into_iter().flatten()
}
