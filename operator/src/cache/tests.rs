//! Tests of the caches against a mock API server that has one namespace and one object.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    body::Body,
    extract::{Query, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use futures::stream;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::{broadcast, mpsc},
    task::JoinSet,
};

use super::*;
use crate::{
    builders::get_session_name,
    crd::{annotation, label},
};

const NAME: &str = "object";

struct MockServer {
    object: Mutex<Option<Value>>,
    watch_events: broadcast::Sender<String>,
    page_sizes: Mutex<Vec<u32>>,
    /// Runs while the next read of the object is in flight.
    on_next_get: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

struct Fixture<V> {
    server: Arc<MockServer>,
    cache: Arc<Cache<V>>,
    key: CacheKey,
    _tasks: JoinSet<()>,
}

impl MockServer {
    fn get_object(&self) -> Value {
        self.object.lock().unwrap().clone().unwrap_or_default()
    }

    /// Applies `edit`, and returns the object with its new resource version.
    fn edit_object(&self, edit: impl FnOnce(&mut Value)) -> Value {
        let mut object = self.object.lock().unwrap();
        let object = object.as_mut().unwrap();
        edit(object);
        let version: u64 = object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap();
        object["metadata"]["resourceVersion"] = json!((version + 1).to_string());
        object.clone()
    }

    fn send_event(&self, event_type: &str, object: &Value) {
        self.watch_events.send(format!("{}\n", json!({"type": event_type, "object": object}))).unwrap();
    }
}

async fn list_or_watch(
    State(server): State<Arc<MockServer>>,
    Query(query): Query<HashMap<String, String>>,
) -> Response {
    if query.contains_key("watch") {
        let receive = async |mut events: broadcast::Receiver<String>| Some((events.recv().await, events));
        return Body::from_stream(stream::unfold(server.watch_events.subscribe(), receive)).into_response();
    }
    server.page_sizes.lock().unwrap().push(query["limit"].parse().unwrap());
    let items = Vec::from_iter(server.object.lock().unwrap().clone());
    Json(json!({"metadata": {"resourceVersion": "1"}, "items": items})).into_response()
}

async fn get_object(State(server): State<Arc<MockServer>>) -> Response {
    if let Some(callback) = server.on_next_get.lock().unwrap().take() {
        callback();
    }
    match server.get_object() {
        Value::Null => StatusCode::NOT_FOUND.into_response(),
        object => Json(object).into_response(),
    }
}

async fn patch_labels(State(server): State<Arc<MockServer>>, body: String) -> Json<Value> {
    let patch: Value = serde_json::from_str(&body).unwrap();
    Json(server.edit_object(|object| {
        for (key, value) in patch["metadata"]["labels"].as_object().unwrap() {
            object["metadata"]["labels"][key] = value.clone();
        }
    }))
}

async fn wait_until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), poll).await.expect("the condition must become true");
}

impl<V: View> Fixture<V> {
    async fn start(mut object: Value) -> Self {
        for (field, value) in [("name", NAME), ("namespace", "team"), ("uid", "uid"), ("resourceVersion", "1")] {
            object["metadata"][field] = json!(value);
        }
        let server = Arc::new(MockServer {
            object: Mutex::new(Some(object)),
            watch_events: broadcast::Sender::new(16),
            page_sizes: Mutex::default(),
            on_next_get: Mutex::default(),
        });
        let path = <V::Object as kube::Resource>::url_path(&(), Some("team"));
        let router = Router::new()
            .route(&path, get(list_or_watch))
            .route(&format!("{path}/{NAME}"), get(get_object).patch(patch_labels))
            .with_state(server.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let client = kube::Config::new(url.parse().unwrap()).try_into().unwrap();
        let mut tasks = JoinSet::new();
        tasks.spawn(async { axum::serve(listener, router).await.unwrap() });
        let cache = Cache::start(&client, &["team".into()], &mpsc::unbounded_channel().0, &mut tasks).await;
        wait_until(|| server.watch_events.receiver_count() > 0).await;
        Self { server, cache, key: CacheKey { namespace: "team".into(), id: "env_1".into() }, _tasks: tasks }
    }

    fn get_view(&self) -> Option<Arc<V>> {
        self.cache.get(&self.key, NAME)
    }

    /// Edits the object, and sends the event that a watch with the label selector gets.
    fn edit_metadata(&self, edit: impl FnOnce(&mut Value)) {
        let mut previous = self.server.get_object();
        let current = self.server.edit_object(|object| edit(&mut object["metadata"]));
        if current["metadata"]["labels"][label::ENVIRONMENT_ID].is_string() {
            return self.server.send_event("MODIFIED", &current);
        }
        previous["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].clone();
        self.server.send_event("DELETED", &previous);
    }

    /// Also asserts that the object stays cached until then.
    async fn wait_for_labels(&self) {
        wait_until(|| {
            assert!(self.get_view().is_some());
            self.server.get_object()["metadata"]["labels"] == build_labels()
        })
        .await;
    }
}

fn build_labels() -> Value {
    json!({
        label::MANAGED_BY: label::MANAGED_BY_OPERATOR,
        label::ENVIRONMENT_ID: "env_1",
        label::SESSION: get_session_name("env_1", "sesn_1"),
        label::ROLE: "session",
    })
}

fn build_pod() -> Value {
    let name = get_session_name("env_1", "sesn_1");
    let owner =
        json!({"apiVersion": "sandbox-operator.dev/v1alpha1", "kind": "SandboxSession", "name": name, "uid": "1"});
    json!({"metadata": {"labels": build_labels(), "ownerReferences": [owner]}})
}

fn build_pvc() -> Value {
    let annotations = json!({annotation::ENVIRONMENT_ID: "env_1", annotation::SESSION_ID: "sesn_1"});
    json!({"metadata": {"labels": build_labels(), "annotations": annotations}})
}

async fn assert_labels_are_restored<V: View>(object: Value, get_session: fn(&V) -> Option<String>) {
    let fixture = Fixture::<V>::start(object).await;
    for key in [label::ENVIRONMENT_ID, label::SESSION, label::ROLE] {
        for replacement in [None, Some("other")] {
            fixture.edit_metadata(|metadata| match replacement {
                Some(value) => metadata["labels"][key] = json!(value),
                None => drop(metadata["labels"].as_object_mut().unwrap().remove(key)),
            });
            fixture.wait_for_labels().await;
            assert_eq!(get_session(&fixture.get_view().unwrap()), Some(get_session_name("env_1", "sesn_1")));
        }
    }
    assert_eq!(fixture.cache.list_keys(), std::slice::from_ref(&fixture.key));
}

#[tokio::test]
async fn a_removed_or_changed_label_is_restored_and_the_object_stays_cached() {
    assert_labels_are_restored(build_pod(), |pod: &PodView| pod.session.clone()).await;
    assert_labels_are_restored(build_pvc(), |pvc: &PvcView| pvc.session.clone()).await;
}

#[tokio::test]
async fn a_pvc_that_loses_its_labels_and_annotations_keeps_its_session() {
    let fixture = Fixture::<PvcView>::start(build_pvc()).await;
    fixture.edit_metadata(|metadata| (metadata["labels"], metadata["annotations"]) = (json!({}), json!({})));
    wait_until(|| fixture.server.get_object()["metadata"]["labels"][label::SESSION].is_string()).await;
    assert_eq!(fixture.get_view().unwrap().session, Some(get_session_name("env_1", "sesn_1")));
}

#[tokio::test]
async fn a_pvc_with_only_the_environment_label_is_not_taken_for_a_warm_one() {
    let fixture = Fixture::<PvcView>::start(json!({"metadata": {"labels": {label::ENVIRONMENT_ID: "env_1"}}})).await;
    assert!(fixture.get_view().is_none());
}

#[tokio::test]
async fn an_uncached_read_restores_a_label_that_was_removed_while_no_watch_was_open() {
    let mut pod = build_pod();
    pod["metadata"]["labels"] = json!({});
    let fixture = Fixture::<PodView>::start(pod).await;
    fixture.cache.refresh(&fixture.key, NAME).await.unwrap();
    fixture.wait_for_labels().await;
}

#[tokio::test]
async fn a_real_deletion_takes_effect() {
    let fixture = Fixture::<PodView>::start(build_pod()).await;
    let last_state = fixture.server.object.lock().unwrap().take().unwrap();
    fixture.server.send_event("DELETED", &last_state);
    wait_until(|| fixture.get_view().is_none()).await;
}

#[tokio::test]
async fn a_deletion_takes_effect_although_an_outdated_response_overlaps_with_its_verification() {
    let fixture = Fixture::<PodView>::start(build_pod()).await;
    let last_state = fixture.server.object.lock().unwrap().take().unwrap();
    let (cache, outdated) = (fixture.cache.clone(), serde_json::from_value(last_state.clone()).unwrap());
    let receive_response = move || cache.insert(outdated, None, store::Presence::Present);
    *fixture.server.on_next_get.lock().unwrap() = Some(Box::new(receive_response));

    fixture.server.send_event("DELETED", &last_state);

    wait_until(|| fixture.get_view().is_none()).await;
}

#[tokio::test]
async fn an_unreadable_edit_and_the_deletion_that_follows_take_effect() {
    let spec = json!({"environmentId": "env_1", "environmentKeySecretRef": {"name": "key"}});
    let fixture = Fixture::<SelfHostedEnvironment>::start(json!({"spec": spec})).await;
    let volumes = json!([{"name": "data", "secret": {"defaultMode": u32::MAX}}]);
    let edited = fixture.server.edit_object(|object| object["spec"]["podTemplate"] = json!({"volumes": volumes}));
    fixture.server.send_event("MODIFIED", &edited);
    wait_until(|| fixture.get_view().unwrap().get_parse_error().is_some()).await;

    fixture.server.send_event("DELETED", &fixture.server.edit_object(|_| {}));
    wait_until(|| fixture.get_view().is_none()).await;
}

#[tokio::test]
async fn pods_are_listed_in_small_pages_and_pvcs_in_large_ones() {
    assert_eq!(*Fixture::<PodView>::start(build_pod()).await.server.page_sizes.lock().unwrap(), [42]);
    assert_eq!(*Fixture::<PvcView>::start(build_pvc()).await.server.page_sizes.lock().unwrap(), [256]);
}

#[test]
fn a_sandbox_session_is_cached_without_the_metadata_that_users_can_grow() {
    let padding = " ".repeat(100_000);
    let annotations = json!({"note": padding, annotation::STOP: format!("{padding}3")});
    let metadata = json!({"name": NAME, "annotations": annotations, "labels": {"a": "b"}, "finalizers": ["a"]});
    let session = json!({"metadata": metadata, "spec": {"environmentId": "env_1", "sessionId": "sesn_1"}});
    let view = SandboxSession::from_object(serde_json::from_value(session).unwrap());
    assert_eq!(json!(view.metadata), json!({"name": NAME, "annotations": {annotation::STOP: "3"}}));
}
