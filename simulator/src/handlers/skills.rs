//! `/v1/skills/{id}/versions`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use crate::error::{ApiError, Result};
use crate::middleware::request::ApiRequest;
use crate::state::server_state::{ServerState, SharedState, SkillVersion};

pub async fn get_skill_version(shared: SharedState, request: ApiRequest) -> Result<Json<Value>> {
    let state = shared.lock();
    let version = match state.skills.get(request.path_param("skill"))?.last() {
        Some(latest) if request.path_param("version") == "latest" => latest,
        _ => find_version_by_id(&state, &request)?,
    };
    Ok(Json(version.json.clone()))
}

/// Accepts only a version id. This endpoint does not resolve `latest`.
pub async fn download_skill(shared: SharedState, request: ApiRequest) -> Result<Response> {
    let archive = find_version_by_id(&shared.lock(), &request)?.archive.clone();
    Ok(([("content-type", "application/zip")], archive).into_response())
}

fn find_version_by_id<'a>(state: &'a ServerState, request: &ApiRequest) -> Result<&'a SkillVersion> {
    let version_id = request.path_param("version");
    let versions = state.skills.get(request.path_param("skill"))?;
    let version = versions.iter().find(|version| version.json["id"] == version_id);
    version.ok_or_else(|| ApiError::not_found("Skill version", version_id))
}
