//! The probes and the metrics endpoint.

use std::time::Duration;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};

use super::state::ServerState;
use crate::metrics::ReplicaRole;

/// Every replica reads the leader Lease every few seconds, so an older read means that Kubernetes is unreachable.
const MAX_LEASE_READ_AGE: Duration = Duration::from_secs(30);

pub fn build_router(state: ServerState) -> Router {
    // One thread runs every task, and a task that panics is restarted. So any response shows that it is alive.
    Router::new()
        .route("/healthz", get("ok"))
        .route("/readyz", get(check_readiness))
        .route("/metrics", get(export_metrics))
        .with_state(state)
}

async fn check_readiness(State(state): State<ServerState>) -> impl IntoResponse {
    let problem = match state.get().map(|controllers| controllers.context()) {
        None => "the caches are not filled yet",
        Some(context) if context.shutdown.is_cancelled() => "shutting down",
        Some(context) => match context.election.get_observed_leader() {
            Some(leader) if leader.observed_at.elapsed() <= MAX_LEASE_READ_AGE => return (StatusCode::OK, "ok"),
            _ => "the leader's Lease cannot be reached",
        },
    };
    (StatusCode::SERVICE_UNAVAILABLE, problem)
}

async fn export_metrics(State(state): State<ServerState>) -> Result<impl IntoResponse, StatusCode> {
    let controllers = state.get().ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    let context = controllers.context();
    let role = if context.election.is_leader() { ReplicaRole::Leader } else { ReplicaRole::Standby };
    let text = context.metrics.encode_text(role, controllers.registry().collect_gauges());
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
