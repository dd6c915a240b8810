//! Wraps each handler in the request log, fault injection and the access checks.

use std::collections::HashMap;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use bytes::Bytes;

use super::access;
use super::request::{ApiRequest, MAX_BODY_BYTES};
use crate::error::{ApiError, Result};
use crate::id::generate_id;
use crate::optional_fields::omit_from_response;
use crate::route::Route;
use crate::state::credentials::CredentialKind;
use crate::state::faults::{Effect, InjectedFaults, RequestAttributes};
use crate::state::request_log::LoggedRequest;
use crate::state::server_state::{ServerState, SharedState};

/// Builds a router whose handlers all run behind the middleware.
#[derive(Default)]
pub struct RouterBuilder(Router<SharedState>);

impl RouterBuilder {
    pub fn add_route<F, R>(self, route: Route, handler: fn(SharedState, ApiRequest) -> F) -> Self
    where
        F: Future<Output = Result<R>> + Send + 'static,
        R: IntoResponse + 'static,
    {
        let (method, path) = route.method_and_path();
        let method = MethodFilter::try_from(method).expect("every route has a standard HTTP method");
        let endpoint = move |State(shared), Path(path_params), Query(query_params), request| async move {
            match read_request(&shared, path_params, query_params, request).await {
                Ok(request) => process_request(shared, route, request, handler).await,
                Err(error) => error.into_response(),
            }
        };
        Self(self.0.route(&path, on(method, endpoint)))
    }

    pub fn build(self) -> Router<SharedState> {
        self.0.fallback(async || ApiError::new(StatusCode::NOT_FOUND, "Not found"))
    }
}

async fn read_request(
    shared: &SharedState,
    path_params: HashMap<String, String>,
    query_params: Vec<(String, String)>,
    request: Request,
) -> Result<ApiRequest> {
    let (parts, body) = request.into_parts();
    let body = axum::body::to_bytes(body, MAX_BODY_BYTES)
        .await
        .map_err(|error| ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, error))?;
    Ok(ApiRequest {
        caller: access::identify_caller(&shared.lock(), &parts.headers),
        headers: parts.headers,
        body,
        stream_fault: None,
        omits_optional_fields: false,
        path: parts.uri.path().to_owned(),
        path_params,
        query_params,
    })
}

/// Logs `request`, injects the faults that match it, checks access, and runs `handler`.
async fn process_request<F, R>(
    shared: SharedState,
    route: Route,
    mut request: ApiRequest,
    handler: fn(SharedState, ApiRequest) -> F,
) -> Response
where
    F: Future<Output = Result<R>> + Send + 'static,
    R: IntoResponse + 'static,
{
    let (log_sequence, InjectedFaults { latency, effect }) = select_faults_and_log(&mut shared.lock(), route, &request);
    let respond = async move {
        let loses_response = matches!(effect, Some(Effect::LoseResponse));
        let injected_response = effect.as_ref().and_then(|effect| effect.build_response().ok().flatten());
        let mut response = match injected_response {
            Some(response) => response,
            None if matches!(effect, Some(Effect::Drop | Effect::Outage)) => {
                shared.lock().request_log.record_finish(log_sequence, None);
                return abort_connection();
            }
            None => {
                request.stream_fault = effect;
                request.omits_optional_fields = should_omit_optional_fields(&shared.lock(), route, &request);
                let rejection = access::find_rejection(&mut shared.lock(), route, &request);
                match rejection {
                    Some(response) => response,
                    None if request.omits_optional_fields => {
                        let response = handler(shared.clone(), request).await.into_response();
                        omit_from_response(response).await
                    }
                    None => handler(shared.clone(), request).await.into_response(),
                }
            }
        };
        shared.lock().request_log.record_finish(log_sequence, Some(response.status().as_u16()));
        if loses_response {
            return abort_connection();
        }
        let request_id = generate_id("req").try_into().expect("an ASCII id is a valid header value");
        response.headers_mut().entry("request-id").or_insert(request_id);
        response
    };
    let Some(latency) = latency else {
        return respond.await;
    };
    // A separate task makes a delayed request take effect even if its client has disconnected by then.
    let delayed_response = tokio::spawn(async move {
        tokio::time::sleep(latency).await;
        respond.await
    });
    delayed_response.await.unwrap_or_else(|_| abort_connection())
}

/// Returns the sequence number of the request's log entry, and the faults to inject.
fn select_faults_and_log(state: &mut ServerState, route: Route, request: &ApiRequest) -> (usize, InjectedFaults) {
    let attributes = get_request_attributes(state, route, request);
    let faults = state.faults.select_for_request(&attributes);
    let log_sequence = state.request_log.record_start(LoggedRequest {
        attributes,
        path: request.path.clone(),
        query: request.query_params.clone(),
        body_bytes: request.body.len(),
        workspace_id: request.header("anthropic-workspace-id").map(String::from),
        fault: faults.name(),
    });
    (log_sequence, faults)
}

/// The API key is exempt, as it is from faults, so that a test reads complete objects.
fn should_omit_optional_fields(state: &ServerState, route: Route, request: &ApiRequest) -> bool {
    let environment_id = get_request_attributes(state, route, request).environment_id;
    let environment = environment_id.and_then(|id| state.environments.get(&id).ok());
    request.caller.kind() != CredentialKind::ApiKey
        && environment.is_some_and(|environment| environment.switches.omit_optional_fields)
}

/// Takes the session and the environment from the request's path, or else from its credential.
fn get_request_attributes(state: &ServerState, route: Route, request: &ApiRequest) -> RequestAttributes {
    let session_id =
        request.optional_path_param("session").or(request.optional_path_param("work")).or(request.caller.session_id());
    let environment_id = request
        .optional_path_param("environment")
        .or(request.caller.environment_id())
        .or_else(|| Some(state.sessions.get(session_id?).ok()?.environment_id.as_str()));
    RequestAttributes::new(route, request.caller.kind(), environment_id, session_id)
}

/// Returns a response whose body fails immediately, which makes hyper close the connection before it sends the headers.
fn abort_connection() -> Response {
    let failing_body = futures::stream::iter([Err::<Bytes, _>(std::io::Error::other("injected fault"))]);
    Body::from_stream(failing_body).into_response()
}
