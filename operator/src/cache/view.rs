//! The trait that reduces a Kubernetes object to its cached form, and how cached objects are grouped.

use std::{collections::BTreeMap, fmt::Debug};

use jiff::Timestamp;
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{Resource, ResourceExt};
use serde::{Serialize, de::DeserializeOwned};

use crate::crd::{SandboxSession, SelfHostedEnvironment, label};

/// The values of the labels by which the operator recognizes an object, by their keys.
pub type IdentityLabels = BTreeMap<&'static str, String>;

/// etcd's default limit for one object.
const MAX_STORED_BYTES: u32 = 1536 << 10;
/// The API server's limit for the annotations of one object.
pub(super) const MAX_ANNOTATION_BYTES: u32 = 256 << 10;

/// Identifies an environment the way its objects' labels do, so it outlives the `SelfHostedEnvironment`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct CacheKey {
    pub namespace: String,
    /// `spec.environmentId`.
    pub id: String,
}

impl CacheKey {
    /// The key of a namespace's objects that belong to no environment, such as ResourceQuotas.
    pub fn for_namespace(namespace: &str) -> Self {
        Self { namespace: namespace.into(), id: String::new() }
    }
}

/// A notification that a cached object was created, updated or deleted.
#[derive(Debug, PartialEq)]
pub enum Change {
    Environment(CacheKey),
    Quota {
        namespace: String,
    },
    /// One of an environment's objects, with the name of the `SandboxSession` that it belongs to, if any.
    Object {
        key: CacheKey,
        session_name: Option<String>,
    },
}

/// The cached form of one kind of object.
pub trait View: Clone + Send + Sync + 'static {
    type Object: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
        + Serialize
        + Send
        + Sync;

    /// Restricts the watch to the operator's own objects. `None` watches every object of the kind.
    const LABEL_SELECTOR: Option<&str> = Some(label::ENVIRONMENT_ID);

    /// The size that one object can reach. It determines how many objects one page of a list has.
    const MAX_OBJECT_BYTES: u32 = MAX_STORED_BYTES;

    fn from_object(object: Self::Object) -> Self;

    /// Returns the labels that follow from the rest of `object`. The cache restores any that are missing or changed.
    fn derive_labels(object: &Self::Object) -> IdentityLabels {
        derive_labels_from_owner(object)
    }

    /// The session under which `Store::iter_by_session` finds this object. Only kinds that need that lookup have one.
    fn get_indexed_session(&self) -> Option<&str> {
        None
    }

    /// The id of the environment that `object` belongs to. The cache ignores an object that has none.
    fn get_environment_id(object: &Self::Object) -> Option<&str> {
        object.labels().get(label::ENVIRONMENT_ID).map(String::as_str)
    }

    /// The notification to send when this object changes.
    fn build_change(&self, key: CacheKey) -> Change;

    /// Called when the object is deleted, for a view whose last state is still read afterwards.
    fn mark_deleted(&mut self) {}
}

/// The value of an object's role label.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Session,
    Warm,
}

impl Role {
    pub(super) fn from_labels(object: &impl ResourceExt) -> Self {
        let is_warm = object.labels().get(label::ROLE).is_some_and(|role| role == label::ROLE_WARM);
        if is_warm { Self::Warm } else { Self::Session }
    }
}

/// The name of the `SandboxSession` in the object's session label.
pub(super) fn get_session_name(object: &impl ResourceExt) -> Option<String> {
    object.labels().get(label::SESSION).cloned()
}

pub(super) fn derive_labels_from_owner(object: &impl ResourceExt) -> IdentityLabels {
    let role = object.labels().get(label::ROLE);
    match find_owner(object) {
        _ if role.is_some_and(|role| role == label::ROLE_HELPER) => IdentityLabels::new(),
        Some(owner) if owner.kind == SandboxSession::kind(&()) => build_session_labels(owner.name.clone()),
        Some(_) => [(label::ROLE, label::ROLE_WARM.into())].into(),
        None => IdentityLabels::new(),
    }
}

pub(super) fn build_session_labels(session_name: String) -> IdentityLabels {
    [(label::SESSION, session_name), (label::ROLE, label::ROLE_SESSION.into())].into()
}

/// Returns the reference to the `SandboxSession` or `SelfHostedEnvironment` that owns `object`.
pub(super) fn find_owner(object: &impl ResourceExt) -> Option<&OwnerReference> {
    object.owner_references().iter().find(|owner| owner.api_version == SelfHostedEnvironment::api_version(&()))
}

pub fn get_creation_time(object: &impl Resource) -> Timestamp {
    object.meta().creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}
