//! Access checks: the version and beta headers, the credential's kind and scope, and the rate limit.

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};

use super::request::ApiRequest;
use crate::error::{ApiError, Result};
use crate::route::Route;
use crate::state::credentials::{API_KEY, Caller, CredentialKind};
use crate::state::server_state::ServerState;
use crate::state::session::StoreAccess;
use crate::switches::Switches;

const API_VERSIONS: [&str; 2] = ["2026-10-21", "2023-06-01"];
const AGENTS_BETA: &str = "managed-agents-2026-04-01";
const MEMORY_BETA: &str = "agent-memory-2026-07-22";
const OBSOLETE_SKILLS_BETA: &str = "skills-2025-10-02";

pub fn identify_caller(state: &ServerState, headers: &HeaderMap) -> Caller {
    let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let credential = match (get_header("authorization"), get_header("x-api-key")) {
        (Some(authorization), None) => authorization.strip_prefix("Bearer "),
        (None, Some(API_KEY)) => return Caller::ApiKey,
        _ => None,
    };
    credential.map_or(Caller::Unknown, |credential| state.credentials.identify_caller(credential))
}

/// Returns the error response for a request that must not reach its handler.
pub fn find_rejection(state: &mut ServerState, route: Route, request: &ApiRequest) -> Option<Response> {
    match check_access(state, route, request) {
        Ok(()) => apply_rate_limit(state, request),
        Err(error) => Some(error.into_response()),
    }
}

fn check_access(state: &mut ServerState, route: Route, request: &ApiRequest) -> Result<()> {
    state.authenticate_caller(&request.caller)?;
    check_headers(route, request)?;
    check_credential_kind(state, route, request)?;
    check_credential_scope(state, route, request)
}

/// Counts a request against its environment's rate limit, and returns a 429 if it exceeds the limit.
fn apply_rate_limit(state: &mut ServerState, request: &ApiRequest) -> Option<Response> {
    // Tests observe the queue with the API key, and must not consume their worker's rate limit.
    if request.caller.kind() == CredentialKind::ApiKey {
        return None;
    }
    let environment = state.environments.get_mut(request.optional_path_param("environment")?).ok()?;
    let retry_after = environment.try_admit_request().err()?;
    let error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many work requests");
    Some(([("retry-after", retry_after.as_secs_f64().ceil().to_string())], error).into_response())
}

fn check_headers(route: Route, request: &ApiRequest) -> Result<()> {
    let version = request.header("anthropic-version").unwrap_or_default();
    if !API_VERSIONS.contains(&version) {
        return Err(ApiError::bad_request(format!("anthropic-version must be one of {API_VERSIONS:?}")));
    }
    let has_beta_flag = |beta| {
        let header_values = request.headers.get_all("anthropic-beta").into_iter();
        header_values.flat_map(|value| value.to_str().unwrap_or_default().split(',')).any(|flag| flag.trim() == beta)
    };
    let (required_beta, forbidden_beta) = if request.optional_path_param("skill").is_some() {
        (None, Some(OBSOLETE_SKILLS_BETA))
    } else if request.optional_path_param("store").is_some() || route == Route::StoreCreate {
        (Some(MEMORY_BETA), Some(AGENTS_BETA))
    } else {
        (Some(AGENTS_BETA), None)
    };
    if required_beta.is_some_and(|beta| !has_beta_flag(beta)) {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "Not found"));
    }
    match forbidden_beta.filter(|beta| has_beta_flag(beta)) {
        Some(beta) => Err(ApiError::bad_request(format!("{beta} does not apply here"))),
        None => Ok(()),
    }
}

/// Implements the table of credentials and routes in `docs/simulator.md`.
fn check_credential_kind(state: &ServerState, route: Route, request: &ApiRequest) -> Result<()> {
    use Route::*;
    let default_switches = Switches::default();
    let switches = match request.caller.environment_id().or(request.optional_path_param("environment")) {
        Some(environment_id) => &state.environments.get(environment_id)?.switches,
        None => &default_switches,
    };
    let (allows_api_key, allows_environment_key, allows_token) = match route {
        Poll => (switches.api_key_claims_work, true, false),
        Ack | Heartbeat => (switches.api_key_claims_work, true, true),
        Stop | Session | Stream | History | Send => (true, true, true),
        Stats => (true, true, switches.token_reads_queue),
        WorkList => (false, true, switches.token_reads_queue),
        SkillVersion | SkillContent => (true, true, switches.token_downloads_skills),
        MemoryList | MemoryRetrieve | MemoryCreate | MemoryUpdate | MemoryDelete => (true, false, true),
        WorkRetrieve | WorkUpdate | EnvironmentCreate | EnvironmentRetrieve | AgentCreate | AgentArchive
        | SessionCreate | SessionArchive | SessionDelete | StoreCreate | StoreArchive => (true, false, false),
    };
    match request.caller.kind() {
        CredentialKind::ApiKey if allows_api_key => Ok(()),
        CredentialKind::EnvironmentKey if allows_environment_key => Ok(()),
        CredentialKind::SessionsToken if allows_token => Ok(()),
        _ => Err(ApiError::forbidden("this kind of credential cannot use this endpoint")),
    }
}

/// Restricts an environment key to its environment, and a sessions token to its session, work item and memory stores.
fn check_credential_scope(state: &mut ServerState, route: Route, request: &ApiRequest) -> Result<()> {
    const WRONG_ENVIRONMENT_MESSAGE: &str = "the credential is for another environment";
    let Some(caller_environment_id) = request.caller.environment_id() else {
        return Ok(());
    };
    if request.optional_path_param("environment").is_some_and(|id| id != caller_environment_id) {
        return Err(ApiError::forbidden(WRONG_ENVIRONMENT_MESSAGE));
    }
    if let Some(token_session_id) = request.caller.session_id() {
        check_token_scope(state, route, request, token_session_id)?;
    }
    if let Some(session_id) = request.optional_path_param("session")
        && state.get_session(session_id)?.environment_id != caller_environment_id
    {
        return Err(ApiError::forbidden(WRONG_ENVIRONMENT_MESSAGE));
    }
    Ok(())
}

fn check_token_scope(state: &ServerState, route: Route, request: &ApiRequest, token_session_id: &str) -> Result<()> {
    let requested_session_id = request.optional_path_param("session").or(request.optional_path_param("work"));
    if requested_session_id.is_some_and(|id| id != token_session_id) {
        return Err(ApiError::forbidden("the token is for another session"));
    }
    let Some(store_id) = request.optional_path_param("store") else {
        return Ok(());
    };
    let is_read = matches!(route, Route::MemoryList | Route::MemoryRetrieve);
    match state.sessions.get(token_session_id).ok().and_then(|session| session.get_store_access(store_id)) {
        None => Err(ApiError::forbidden("the store is not attached to the session")),
        Some(StoreAccess::ReadOnly) if !is_read => Err(ApiError::forbidden("the store is read-only")),
        Some(_) => Ok(()),
    }
}
