use serde_json::{Value, json};

use super::*;
use crate::crd::{SelfHostedEnvironment, SessionStatus};

const DO_NOT_DISRUPT_ANNOTATION: &str = "karpenter.sh/do-not-disrupt";

fn build_template(mut spec: Value) -> (Template, SelfHostedEnvironment) {
    spec["environmentId"] = json!("env_1");
    spec["environmentKeySecretRef"] = json!({"name": "key"});
    let environment = SelfHostedEnvironment::new("coding", serde_json::from_value(spec).unwrap());
    (Template::new(&environment.spec, &Config::default(), None).unwrap(), environment)
}

fn build_session(name: &str) -> SandboxSession {
    let spec = json!({"environmentId": "env_1", "sessionId": "sesn_1"});
    SandboxSession::new(name, serde_json::from_value(spec).unwrap())
}

#[test]
fn the_trial_pod_differs_from_a_serving_pod_only_in_its_owner() {
    let (template, environment) = build_template(json!({"podTemplate": {"labels": {"team": "a"}}}));
    let session = build_session("trial");
    let mut expected = template.build_pod_named(Owner::Session(&session), "trial");
    let patch = build_pod_adoption_patch(&session, "trial", "uid", Some(&template), Timestamp::UNIX_EPOCH);
    expected.annotations_mut().extend(patch.metadata.annotations.unwrap());

    let pod = template.build_trial_pod(Owner::Environment(&environment), "trial");

    expected.metadata.owner_references.clone_from(&pod.metadata.owner_references);
    assert_eq!(pod, expected);
    assert_eq!(pod.annotations()[DO_NOT_DISRUPT_ANNOTATION], "true");
}

#[test]
fn an_eviction_annotation_with_an_empty_value_is_omitted_everywhere() {
    for (omitted, kept) in
        [(DO_NOT_DISRUPT_ANNOTATION, SAFE_TO_EVICT_ANNOTATION), (SAFE_TO_EVICT_ANNOTATION, DO_NOT_DISRUPT_ANNOTATION)]
    {
        let (template, environment) = build_template(json!({"podTemplate": {"annotations": {omitted: ""}}}));
        let session = build_session("session");
        let warm_pod = template.build_pod_named(Owner::Environment(&environment), "pod");
        assert!(!warm_pod.annotations().contains_key(omitted));
        for metadata in [
            template.build_pod_named(Owner::Session(&session), "pod").metadata,
            template.build_trial_pod(Owner::Environment(&environment), "pod").metadata,
            build_pod_adoption_patch(&session, "pod", "uid", Some(&template), Timestamp::UNIX_EPOCH).metadata,
        ] {
            let annotations = metadata.annotations.unwrap();
            assert!(!annotations.contains_key(omitted) && annotations.contains_key(kept), "{annotations:?}");
        }
    }
}

#[test]
fn every_secret_and_config_map_of_the_user_is_a_dependency() {
    let (template, _) = build_template(json!({
        "hooks": {"setup": {"command": ["true"]}, "envFrom": [{"secretRef": {"name": "a"}}]},
        "podTemplate": {
            "env": [{"name": "B", "valueFrom": {"secretKeyRef": {"name": "b", "key": "token", "optional": true}}}],
            "envFrom": [{"configMapRef": {"name": "f"}}],
            "imagePullSecrets": [{"name": "e"}],
            "sidecars": [
                {"name": "proxy", "env": [{"name": "G", "valueFrom": {"configMapKeyRef": {"name": "g", "key": "url"}}}]},
            ],
            "volumes": [
                {"name": "plain", "secret": {"secretName": "c", "items": [{"key": "pem", "path": "pem"}]}},
                {"name": "all", "projected": {"sources": [{"secret": {"name": "d"}}, {"configMap": {"name": "h"}}]}},
                {"name": "settings", "configMap": {"name": "i", "optional": true}},
            ],
        },
    }));
    let format_dependency = |Dependency { kind, name, key, is_optional, consumer }| {
        format!("{consumer}: {kind} {name}/{} {is_optional}", key.unwrap_or_default())
    };
    let expected = [
        "container hooks: Secret a/ false",
        "container sandbox: Secret b/token true",
        "volume plain: Secret c/pem false",
        "volume all: Secret d/ false",
        "imagePullSecrets: Secret e/ true",
        "container sandbox: ConfigMap f/ false",
        "container proxy: ConfigMap g/url false",
        "volume all: ConfigMap h/ false",
        "volume settings: ConfigMap i/ true",
    ];
    assert_eq!(Vec::from_iter(template.list_dependencies().into_iter().map(format_dependency)), expected);
}

#[test]
fn only_a_pvc_that_this_template_has_seeded_gets_a_pod_without_the_seed_container() {
    let (template, _) = build_template(json!({"image": "python:3.13"}));
    let mut session = build_session("session");
    for (seeded_template, pvc, expected_count) in [
        (template.hash.as_str(), Some("pvc"), 0),
        (template.hash.as_str(), None, 1),
        ("other", Some("pvc"), 1),
        ("", Some("pvc"), 1),
    ] {
        let status = SessionStatus::new_sleeping(Timestamp::UNIX_EPOCH);
        session.status = Some(SessionStatus { seeded_template: seeded_template.into(), ..status });
        let pod = template.build_pod(Owner::Session(&session), PodNames { pod: "pod", secret: "pod", pvc });
        assert_eq!(pod.spec.unwrap().init_containers.unwrap().len(), expected_count, "{seeded_template:?} {pvc:?}");
    }
}
