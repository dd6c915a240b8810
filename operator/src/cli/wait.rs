//! Waiting for a Kubernetes object to change, and for a signal.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::{
    Api,
    runtime::{
        wait::{self, await_condition},
        watcher,
    },
};
use tokio::signal::unix::{SignalKind, signal};

use super::connection::NamespacedObject;

/// Watches an object until `is_done` accepts it, it is deleted, or `timeout` expires.
///
/// Returns the object's state at that time, so after a timeout the caller can report what it was waiting for. `None`
/// means that the object does not exist.
pub async fn wait_for_object<K: NamespacedObject>(
    api: &Api<K>,
    name: &str,
    timeout: Duration,
    is_done: impl Fn(&K) -> bool,
) -> Result<Option<K>> {
    let watch = await_condition(api.clone(), name, |object: Option<&K>| object.is_none_or(&is_done));
    let kind = K::kind(&());
    match tokio::time::timeout(timeout, watch).await {
        Ok(result) => result.map_err(unwrap_watch_error).with_context(|| format!("cannot watch {kind} {name}")),
        Err(_) => api.get_opt(name).await.with_context(|| format!("cannot get {kind} {name}")),
    }
}

/// Removes the wrappers around a client error, because their messages contain a dump of the whole response.
fn unwrap_watch_error(error: wait::Error) -> anyhow::Error {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        wait::Error::ProbeFailed(InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error)) => {
            error.into()
        }
        wait::Error::ProbeFailed(WatchError(status)) => kube::Error::Api(status).into(),
        error => error.into(),
    }
}

/// Runs `task`, and turns SIGTERM or SIGINT into an error so that the caller can clean up.
pub async fn run_until_signal<T>(task: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        result = task => result,
        _ = terminate.recv() => bail!("terminated by SIGTERM"),
        _ = interrupt.recv() => bail!("interrupted by SIGINT"),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use axum::{
        Json, Router,
        body::Body,
        extract::Query,
        http::StatusCode,
        response::{IntoResponse, Response},
        routing::get,
    };
    use futures::{StreamExt, stream};
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};
    use tokio::net::TcpListener;

    use super::*;
    use crate::cli::output::format_error;

    const LONG_TIMEOUT: Duration = Duration::from_secs(60);

    fn build_pod(phase: &str) -> Value {
        json!({"metadata": {"name": "helper", "resourceVersion": "1"}, "status": {"phase": phase}})
    }

    /// Starts an API server that has one pending Pod, and that answers a watch request with `respond_to_watch`.
    async fn start_api_server(respond_to_watch: fn() -> Response) -> Api<Pod> {
        let list_or_watch = move |Query(query): Query<HashMap<String, String>>| async move {
            if query.contains_key("watch") {
                return respond_to_watch();
            }
            Json(json!({"metadata": {"resourceVersion": "1"}, "items": [build_pod("Pending")]})).into_response()
        };
        let router = Router::new()
            .route("/api/v1/namespaces/default/pods", get(list_or_watch))
            .route("/api/v1/namespaces/default/pods/helper", get(Json(build_pod("Pending"))));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Api::default_namespaced(kube::Config::new(url.parse().unwrap()).try_into().unwrap())
    }

    /// A watch response that has one event and then stays open.
    fn build_watch_response(event_type: &str, phase: &str) -> Response {
        let line = format!("{}\n", json!({"type": event_type, "object": build_pod(phase)}));
        Body::from_stream(stream::iter([Ok::<_, !>(line)]).chain(stream::pending())).into_response()
    }

    /// Returns the Pod's phase at the end of the wait.
    async fn wait_until_running(api: Api<Pod>, timeout: Duration) -> Result<Option<String>> {
        let get_phase = |pod: &Pod| pod.status.clone().unwrap().phase.unwrap();
        let pod = wait_for_object(&api, "helper", timeout, |pod| get_phase(pod) == "Running").await?;
        Ok(pod.as_ref().map(get_phase))
    }

    #[tokio::test]
    async fn the_wait_ends_when_the_object_is_accepted_or_deleted() {
        let api = start_api_server(|| build_watch_response("MODIFIED", "Running")).await;
        assert_eq!(wait_until_running(api, LONG_TIMEOUT).await.unwrap().as_deref(), Some("Running"));

        let api = start_api_server(|| build_watch_response("DELETED", "Pending")).await;
        assert_eq!(wait_until_running(api, LONG_TIMEOUT).await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_timeout_returns_the_current_state() {
        let api = start_api_server(|| build_watch_response("MODIFIED", "Pending")).await;
        assert_eq!(wait_until_running(api, Duration::from_millis(50)).await.unwrap().as_deref(), Some("Pending"));
    }

    #[tokio::test]
    async fn a_forbidden_watch_fails_with_the_message_of_the_api_server() {
        let api = start_api_server(|| {
            let status = json!({"status": "Failure", "reason": "Forbidden", "code": 403, "message": "no watch verb"});
            (StatusCode::FORBIDDEN, Json(status)).into_response()
        })
        .await;
        let error = wait_until_running(api, LONG_TIMEOUT).await.unwrap_err();
        assert_eq!(format_error(&error), "cannot watch Pod helper: no watch verb");
    }
}
