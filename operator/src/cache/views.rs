//! The cached form of every kind except Pods.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, ResourceQuota, ScopedResourceSelectorRequirement, Secret},
    networking::v1::{NetworkPolicy, NetworkPolicySpec},
};
use kube::{ResourceExt, api::ObjectMeta};
use runner_protocol::{Assignment, paths};
use secrecy::SecretString;

use super::view::{
    CacheKey, Change, IdentityLabels, MAX_ANNOTATION_BYTES, Role, View, build_session_labels, derive_labels_from_owner,
    find_owner, get_creation_time, get_session_name,
};
use crate::{
    builders::{self, RunInstructions},
    crd::{SandboxSession, SelfHostedEnvironment, annotation, label},
    quantity::{Amount, parse_quantity},
};

impl View for SelfHostedEnvironment {
    type Object = Self;
    const LABEL_SELECTOR: Option<&str> = None;

    fn from_object(environment: Self) -> Self {
        environment
    }

    fn get_environment_id(environment: &Self) -> Option<&str> {
        Some(&environment.spec.environment_id)
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Environment(key)
    }
}

impl View for SandboxSession {
    type Object = Self;
    const LABEL_SELECTOR: Option<&str> = None;
    const MAX_OBJECT_BYTES: u32 = MAX_ANNOTATION_BYTES;

    /// Drops the metadata that users can grow, so that it cannot exhaust the operator's memory.
    fn from_object(mut session: Self) -> Self {
        let stopped_run = session.get_stopped_run();
        let ObjectMeta { name, namespace, uid, resource_version, creation_timestamp, deletion_timestamp, .. } =
            session.metadata;
        session.metadata = ObjectMeta {
            annotations: stopped_run.map(|run| [(annotation::STOP.into(), run.to_string())].into()),
            name,
            namespace,
            uid,
            resource_version,
            creation_timestamp,
            deletion_timestamp,
            ..Default::default()
        };
        session
    }

    fn derive_labels(session: &Self) -> IdentityLabels {
        [(label::ENVIRONMENT_ID, session.spec.environment_id.clone())].into()
    }

    /// Ignores a `SandboxSession` with another name than the operator would give it.
    fn get_environment_id(session: &Self) -> Option<&str> {
        let spec = &session.spec;
        let is_managed = session.name_any() == builders::get_session_name(&spec.environment_id, &spec.session_id);
        is_managed.then_some(&spec.environment_id)
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Object { key, session_name: Some(self.name_any()) }
    }
}

/// The Secret through which a Pod receives its work item.
#[derive(Clone, Debug)]
pub struct SecretView {
    pub name: String,
    pub resource_version: Option<String>,
    pub created_at: Timestamp,
    /// The name of the `SandboxSession`. `None` for the Secret of an unassigned warm Pod.
    pub session: Option<String>,
    /// The UID of the warm Pod that the operator created this Secret for.
    pub pod_uid: Option<String>,
    /// The API that issued the work secret. The work secret is sent nowhere else.
    pub base_url: Option<String>,
    /// `None` until a work item is assigned.
    pub assignment: Option<AssignmentView>,
}

#[derive(Clone, Debug)]
pub struct AssignmentView {
    pub work_id: String,
    pub work_secret: SecretString,
    pub custom_headers: Option<SecretString>,
    pub instructions: RunInstructions,
}

impl View for SecretView {
    type Object = Secret;

    fn get_environment_id(secret: &Secret) -> Option<&str> {
        let is_managed = secret.type_.as_deref() == Some(builders::WORK_SECRET_TYPE);
        secret.labels().get(label::ENVIRONMENT_ID).filter(|_| is_managed).map(String::as_str)
    }

    fn from_object(secret: Secret) -> Self {
        let file = secret.data.as_ref().and_then(|data| data.get(paths::ASSIGNMENT_FILE_NAME));
        let assignment = file.and_then(|file| serde_json::from_slice::<Assignment>(&file.0).ok());
        Self {
            name: secret.name_any(),
            resource_version: secret.resource_version(),
            created_at: get_creation_time(&secret),
            session: get_session_name(&secret),
            pod_uid: secret.annotations().get(annotation::POD_UID).cloned(),
            base_url: secret.annotations().get(annotation::BASE_URL).cloned(),
            assignment: assignment.map(|assignment| AssignmentView {
                instructions: RunInstructions::from(&assignment),
                work_id: assignment.work_id,
                work_secret: assignment.secret,
                custom_headers: assignment.custom_headers,
            }),
        }
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Object { key, session_name: self.session.clone() }
    }
}

/// The PersistentVolumeClaim of a workspace.
#[derive(Clone, Debug, Default)]
pub struct PvcView {
    pub name: String,
    pub created_at: Timestamp,
    /// The name of the `SandboxSession`. `None` for the PVC of an unassigned warm Pod.
    pub session: Option<String>,
    /// The session's ID in the API. The first release did not store it.
    pub session_id: Option<String>,
    /// The UID of the `SandboxSession` that last adopted the PVC.
    pub session_uid: Option<String>,
    /// Deleting a `SandboxSession` or a `SelfHostedEnvironment` would delete the PVC.
    pub has_owner: bool,
    /// The profile that the PVC was created for.
    pub profile: String,
    pub is_terminating: bool,
    pub requested_bytes: u64,
}

impl View for PvcView {
    type Object = PersistentVolumeClaim;
    const MAX_OBJECT_BYTES: u32 = MAX_ANNOTATION_BYTES;

    /// Ignores a PVC that is neither warm nor a session's, because the warm pool would delete it as a leftover.
    fn get_environment_id(pvc: &PersistentVolumeClaim) -> Option<&str> {
        let is_managed = pvc.labels().contains_key(label::SESSION) || Role::from_labels(pvc) == Role::Warm;
        pvc.labels().get(label::ENVIRONMENT_ID).filter(|_| is_managed).map(String::as_str)
    }

    fn derive_labels(pvc: &PersistentVolumeClaim) -> IdentityLabels {
        let annotations = pvc.annotations();
        let Some((environment_id, session_id)) =
            annotations.get(annotation::ENVIRONMENT_ID).zip(annotations.get(annotation::SESSION_ID))
        else {
            return derive_labels_from_owner(pvc);
        };
        let mut labels = build_session_labels(builders::get_session_name(environment_id, session_id));
        labels.insert(label::ENVIRONMENT_ID, environment_id.clone());
        labels
    }

    fn get_indexed_session(&self) -> Option<&str> {
        self.session.as_deref()
    }

    fn from_object(pvc: PersistentVolumeClaim) -> Self {
        let request = pvc.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"));
        let (annotations, owner) = (pvc.annotations(), find_owner(&pvc));
        Self {
            name: pvc.name_any(),
            created_at: get_creation_time(&pvc),
            session: get_session_name(&pvc),
            session_id: (annotations.get(annotation::SESSION_ID).cloned())
                .filter(|_| annotations.contains_key(annotation::ENVIRONMENT_ID)),
            session_uid: owner.map(|owner| &owner.uid).or(annotations.get(annotation::SESSION_UID)).cloned(),
            has_owner: owner.is_some(),
            profile: pvc.labels().get(label::PROFILE).cloned().unwrap_or_default(),
            is_terminating: pvc.metadata.deletion_timestamp.is_some(),
            requested_bytes: request.and_then(|request| parse_quantity(request).ok()).map_or(0, Amount::ceil_units),
        }
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Object { key, session_name: self.session.clone() }
    }
}

#[derive(Clone, Debug)]
pub struct NetworkPolicyView {
    pub spec: Option<NetworkPolicySpec>,
}

impl View for NetworkPolicyView {
    type Object = NetworkPolicy;

    fn from_object(policy: NetworkPolicy) -> Self {
        Self { spec: policy.spec }
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Object { key, session_name: None }
    }
}

/// A ResourceQuota. It is cached under [`CacheKey::for_namespace`].
#[derive(Clone, Debug, Default)]
pub struct QuotaView {
    pub name: String,
    /// `spec.scopes` and `spec.scopeSelector` in one form.
    pub scopes: Vec<ScopedResourceSelectorRequirement>,
    /// By resource name, such as `requests.cpu`.
    pub limits: BTreeMap<String, QuotaLimit>,
}

#[derive(Clone, Debug)]
pub struct QuotaLimit {
    pub hard: Amount,
    pub used: Amount,
    /// `hard` in the notation of the ResourceQuota, for messages.
    pub hard_text: String,
}

impl View for QuotaView {
    type Object = ResourceQuota;
    const LABEL_SELECTOR: Option<&str> = None;

    fn get_environment_id(_: &ResourceQuota) -> Option<&str> {
        Some("")
    }

    fn from_object(quota: ResourceQuota) -> Self {
        let name = quota.name_any();
        let spec = quota.spec.unwrap_or_default();
        let used = quota.status.and_then(|status| status.used).unwrap_or_default();
        let plain_scopes = spec.scopes.into_iter().flatten().map(|scope_name| ScopedResourceSelectorRequirement {
            scope_name,
            operator: "Exists".into(),
            values: None,
        });
        let selected_scopes = spec.scope_selector.and_then(|selector| selector.match_expressions);
        // A limit that is too large to represent is left to admission, which enforces every limit anyway.
        let limits = spec.hard.into_iter().flatten().filter_map(|(resource, hard)| {
            let used = used.get(&resource).map_or(Ok(Amount::ZERO), parse_quantity).ok()?;
            Some((resource, QuotaLimit { hard: parse_quantity(&hard).ok()?, used, hard_text: hard.0 }))
        });
        Self {
            name,
            scopes: plain_scopes.chain(selected_scopes.into_iter().flatten()).collect(),
            limits: limits.collect(),
        }
    }

    fn build_change(&self, key: CacheKey) -> Change {
        Change::Quota { namespace: key.namespace }
    }
}
