//! The labels and the owner reference of the objects that the operator creates.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::Serialize;

use crate::crd::{SandboxSession, SelfHostedEnvironment, annotation, label};

/// The resource that owns an object, as the API server returned it. Deleting the owner deletes the object,
/// unless that is a session's PVC.
#[derive(Clone, Copy)]
pub enum Owner<'a> {
    Session(&'a SandboxSession),
    /// Owns the objects of the warm pool until a session adopts them.
    Environment(&'a SelfHostedEnvironment),
}

/// The body of a merge patch that changes only metadata.
#[derive(Debug, Serialize)]
pub struct MetadataPatch {
    pub metadata: ObjectMeta,
}

/// The labels that every object of an environment has.
pub fn build_environment_labels(environment_id: &str) -> BTreeMap<String, String> {
    to_string_map([(label::MANAGED_BY, label::MANAGED_BY_OPERATOR), (label::ENVIRONMENT_ID, environment_id)])
}

/// Builds the patch that marks a PVC as `session`'s and removes its owner. It fails on a PVC with another UID.
pub fn build_pvc_adoption_patch(session: &SandboxSession, pvc_name: &str, pvc_uid: &str) -> MetadataPatch {
    let metadata = build_pvc_metadata(Owner::Session(session), &session.spec.environment_id, pvc_name);
    MetadataPatch { metadata: ObjectMeta { uid: Some(pvc_uid.into()), owner_references: Some(Vec::new()), ..metadata } }
}

/// A session's PVC names its session in annotations and has no owner, so that no cascading deletion reaches its files.
pub(super) fn build_pvc_metadata(owner: Owner, environment_id: &str, name: &str) -> ObjectMeta {
    let metadata = build_metadata(owner, environment_id, name);
    let Owner::Session(session) = owner else { return metadata };
    let annotations = to_string_map([
        (annotation::ENVIRONMENT_ID, environment_id),
        (annotation::SESSION_ID, &session.spec.session_id),
        (annotation::SESSION_UID, &session.uid().unwrap_or_default()),
    ]);
    ObjectMeta { annotations: Some(annotations), owner_references: None, ..metadata }
}

pub(super) fn build_metadata(owner: Owner, environment_id: &str, name: &str) -> ObjectMeta {
    let mut labels = build_environment_labels(environment_id);
    // The owner is marked as the controller, because `kubectl drain` refuses to evict a Pod that has none.
    let (role, owner_reference) = match owner {
        Owner::Session(session) => {
            labels.insert(label::SESSION.into(), session.name_any());
            (label::ROLE_SESSION, session.controller_owner_ref(&()))
        }
        Owner::Environment(environment) => (label::ROLE_WARM, environment.controller_owner_ref(&())),
    };
    labels.insert(label::ROLE.into(), role.into());
    ObjectMeta {
        name: Some(name.into()),
        labels: Some(labels),
        // An owner without a UID gives an empty reference. The API server rejects that, so no orphan is created.
        owner_references: Some(vec![owner_reference.unwrap_or_default()]),
        ..Default::default()
    }
}

pub(super) fn to_string_map<const N: usize>(entries: [(&str, &str); N]) -> BTreeMap<String, String> {
    entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
}
