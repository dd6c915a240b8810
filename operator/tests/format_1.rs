//! Opens the Kubernetes objects that the first release stored.

use std::{fs, path::Path};

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use runner_protocol::{Assignment, paths::ASSIGNMENT_FILE_NAME};
use sandbox_operator::{
    builders::{RunInstructions, Template, WorkSecretParams, build_work_secret, get_session_name},
    config::Config,
    crd::{Phase, Reason, SandboxSession, SelfHostedEnvironment, annotation},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// Deserializes a fixture, and asserts that serializing it again loses and changes nothing.
fn open_fixture<T: DeserializeOwned + Serialize>(file_name: &str) -> T {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/format-1").join(file_name);
    let stored: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let object = T::deserialize(&stored).unwrap();
    assert_eq!(normalize_value(json!(object)), normalize_value(stored), "{file_name}");
    object
}

/// Removes two differences that have no meaning: a field that is `null` or absent, and the notation of a duration.
fn normalize_value(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, normalize_value(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(normalize_value).collect(),
        Value::String(text) => match text.parse::<kube::core::Duration>() {
            Ok(duration) => duration.to_string().into(),
            Err(_) => text.into(),
        },
        other => other,
    }
}

#[test]
fn the_environment_opens_whole_and_is_valid_with_each_profile() {
    let environment: SelfHostedEnvironment = open_fixture("environment.json");
    assert_eq!(environment.get_current_ready_condition().unwrap().reason, Reason::Serving.as_str());
    let spec = &environment.spec;
    for spec in [spec, &spec.with_profile(&spec.profiles[0])] {
        Template::new(spec, &Config::default(), None).unwrap();
    }
}

#[test]
fn each_session_opens_whole_under_the_name_that_the_operator_looks_up() {
    for (file_name, expected_phase) in [
        ("session-sleeping.json", Phase::Sleeping),
        ("session-running.json", Phase::Running),
        ("session-failed.json", Phase::Sleeping),
    ] {
        let session: SandboxSession = open_fixture(file_name);
        assert_eq!(session.name_any(), get_session_name(&session.spec.environment_id, &session.spec.session_id));
        assert_eq!(session.status.unwrap().phase, expected_phase);
    }
}

#[test]
fn the_stored_reasons_are_recognized() {
    let status = open_fixture::<SandboxSession>("session-failed.json").status.unwrap();
    assert_eq!(status.last_exit.unwrap().reason, Reason::Other("EvictionByEvictionAPI".into()));
    assert_eq!(status.problems[0].reason, Reason::AfterRunHookFailed);
}

#[test]
fn the_work_secret_is_rebuilt_unchanged() {
    let session: SandboxSession = open_fixture("session-running.json");
    let mut stored: Secret = open_fixture("secret-running.json");
    let assignment: Assignment =
        serde_json::from_slice(&stored.data.as_ref().unwrap()[ASSIGNMENT_FILE_NAME].0).unwrap();
    let rebuilt = build_work_secret(WorkSecretParams {
        session: &session,
        run: session.status.as_ref().unwrap().run.as_ref().unwrap(),
        name: &stored.name_any(),
        instructions: RunInstructions::from(&assignment),
        work_secret: assignment.secret,
        custom_headers: assignment.custom_headers,
        resource_version: stored.metadata.resource_version.as_deref(),
        warm_pod_uid: stored.annotations().get(annotation::POD_UID).map(String::as_str),
    });

    // The API server sets these fields.
    let metadata = &mut stored.metadata;
    (metadata.namespace, metadata.uid, metadata.creation_timestamp, metadata.managed_fields) = Default::default();
    assert_eq!(rebuilt, stored);
}
