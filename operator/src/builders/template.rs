//! The template that all Pods and PVCs of one environment and profile are built from.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeClaimVolumeSource, Pod,
    VolumeResourceRequirements,
};
use kube::ResourceExt;
use runner_protocol::ValidationError;

use super::{
    dependencies::{Dependency, list_dependencies},
    metadata::{MetadataPatch, Owner, build_metadata, build_pvc_metadata},
    names::compute_short_hash,
    pod::{MESH_OPT_OUT_LABELS, SEED_CONTAINER, SESSION_VOLUME, WORK_SECRET_VOLUME, build_unnamed_pod},
};
use crate::{
    config::Config,
    crd::{EnvironmentSpec, SandboxSession, WorkspaceKind, annotation, label},
};

const SAFE_TO_EVICT_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// A Pod that serves a session holds the agent's processes, so an autoscaler should not evict it to remove a node.
const NO_EVICTION_ANNOTATIONS: [(&str, &str); 2] =
    [("karpenter.sh/do-not-disrupt", "true"), (SAFE_TO_EVICT_ANNOTATION, "false")];

/// A validated spec, resolved into a Pod and a PVC that lack only names and an owner.
#[derive(Debug)]
pub struct Template {
    /// Identifies the template's contents. Each Pod has it in [`annotation::TEMPLATE_HASH`].
    pub hash: String,
    pub workspace_kind: WorkspaceKind,
    environment_id: String,
    pod: Pod,
    pvc_spec: PersistentVolumeClaimSpec,
}

/// The names of a Pod and of the objects that it mounts.
#[derive(Clone, Copy)]
pub struct PodNames<'a> {
    pub pod: &'a str,
    /// The work Secret.
    pub secret: &'a str,
    /// The workspace's PVC. Without one, the workspace is an `emptyDir` volume.
    pub pvc: Option<&'a str>,
}

#[derive(Clone, Copy, PartialEq)]
enum PodRole {
    Warm,
    Serving,
}

impl Template {
    /// Resolves `spec`, to which the operator's defaults and the profile must already be applied. `canary` is the
    /// address of the control port with which the runner verifies that its NetworkPolicy is enforced.
    ///
    /// The error names a field whose value the CRD's schema accepts but with which no Pod could work.
    pub fn new(spec: &EnvironmentSpec, config: &Config, canary: Option<SocketAddr>) -> Result<Self, ValidationError> {
        let mut pod = build_unnamed_pod(spec, config, canary).map_err(|error| error.nested_in("spec"))?;
        let pvc_spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            storage_class_name: spec.workspace.storage_class_name.clone(),
            resources: Some(VolumeResourceRequirements {
                requests: Some(BTreeMap::from([("storage".into(), spec.workspace.size())])),
                limits: None,
            }),
            ..Default::default()
        };
        let workspace_kind = spec.workspace.kind();
        let contents = serde_json::to_vec(&(&pod, &pvc_spec, workspace_kind)).expect("API objects serialize to JSON");
        let hash = compute_short_hash(contents);
        pod.annotations_mut().insert(annotation::TEMPLATE_HASH.into(), hash.clone());
        Ok(Self { hash, workspace_kind, environment_id: spec.environment_id.clone(), pod, pvc_spec })
    }

    pub fn is_persistent(&self) -> bool {
        self.workspace_kind == WorkspaceKind::Persistent
    }

    /// Lists the Secrets and ConfigMaps that the user must provide for the Pod.
    pub fn list_dependencies(&self) -> BTreeSet<Dependency> {
        self.pod.spec.iter().flat_map(list_dependencies).collect()
    }

    /// Builds a session's Pod, or a warm Pod if `owner` is the environment.
    pub fn build_pod(&self, owner: Owner, names: PodNames) -> Pod {
        let role = match owner {
            Owner::Session(_) => PodRole::Serving,
            Owner::Environment(_) => PodRole::Warm,
        };
        let mut pod = self.build_pod_for_role(role, owner, names);
        // A resume does not wait for the seed container if the PVC already has its files.
        if let (Owner::Session(session), Some(_)) = (owner, names.pvc)
            && session.status.as_ref().is_some_and(|status| status.seeded_template == self.hash)
            && let Some(init_containers) = pod.spec.as_mut().and_then(|spec| spec.init_containers.as_mut())
        {
            init_containers.retain(|container| container.name != SEED_CONTAINER);
        }
        pod
    }

    /// Builds the Pod for an admission dry run. Apart from its owner, it is the Pod that serves a session.
    pub fn build_trial_pod(&self, owner: Owner, name: &str) -> Pod {
        let mut pod = self.build_pod_for_role(PodRole::Serving, owner, self.get_shared_names(name));
        pod.labels_mut().insert(label::ROLE.into(), label::ROLE_SESSION.into());
        pod.labels_mut().entry(label::SESSION.into()).or_insert_with(|| name.into());
        pod.annotations_mut().insert(annotation::TOUCHED.into(), Timestamp::UNIX_EPOCH.to_string());
        pod
    }

    fn build_pod_for_role(&self, role: PodRole, owner: Owner, names: PodNames) -> Pod {
        let is_warm = role == PodRole::Warm;
        let metadata = build_metadata(owner, &self.environment_id, names.pod);
        let mut pod = self.pod.clone();
        pod.metadata.name = metadata.name;
        pod.metadata.owner_references = metadata.owner_references;
        pod.labels_mut().extend(metadata.labels.into_iter().flatten());
        if is_warm {
            pod.annotations_mut().insert(SAFE_TO_EVICT_ANNOTATION.into(), "true".into());
        } else {
            pod.annotations_mut().extend(self.get_eviction_annotations());
        }
        pod.annotations_mut().retain(|key, _| !self.omits_annotation(key));
        for volume in pod.spec.iter_mut().flat_map(|spec| spec.volumes.iter_mut().flatten()) {
            if volume.name == WORK_SECRET_VOLUME {
                let source = volume.secret.get_or_insert_default();
                source.secret_name = Some(names.secret.into());
                // A warm Pod's Secret holds the Pod's UID, so it is created after the Pod.
                source.optional = Some(is_warm);
            } else if volume.name == SESSION_VOLUME
                && let Some(pvc_name) = names.pvc
            {
                volume.empty_dir = None;
                volume.persistent_volume_claim =
                    Some(PersistentVolumeClaimVolumeSource { claim_name: pvc_name.into(), read_only: None });
            }
        }
        pod
    }

    /// Builds a Pod that shares `name` with its Secret and, if the workspace is persistent, with its PVC.
    pub fn build_pod_named(&self, owner: Owner, name: &str) -> Pod {
        self.build_pod(owner, self.get_shared_names(name))
    }

    fn get_shared_names<'a>(&self, name: &'a str) -> PodNames<'a> {
        PodNames { pod: name, secret: name, pvc: self.is_persistent().then_some(name) }
    }

    /// Builds a workspace's PVC, with the labels of `spec.podTemplate.labels`.
    pub fn build_pvc(&self, owner: Owner, name: &str) -> PersistentVolumeClaim {
        let mut metadata = build_pvc_metadata(owner, &self.environment_id, name);
        let labels = metadata.labels.get_or_insert_default();
        for (key, value) in self.pod.labels() {
            if !MESH_OPT_OUT_LABELS.iter().any(|(mesh_key, _)| mesh_key == key) {
                labels.entry(key.clone()).or_insert_with(|| value.clone());
            }
        }
        PersistentVolumeClaim { metadata, spec: Some(self.pvc_spec.clone()), status: None }
    }

    /// [`NO_EVICTION_ANNOTATIONS`], with the values of `spec.podTemplate.annotations` where it sets them.
    fn get_eviction_annotations(&self) -> impl Iterator<Item = (String, String)> {
        NO_EVICTION_ANNOTATIONS
            .into_iter()
            .filter(|(key, _)| !self.omits_annotation(key))
            .map(|(key, default)| (key.into(), self.pod.annotations().get(key).map_or(default, String::as_str).into()))
    }

    /// An admission policy may forbid an eviction annotation with any value, so an empty value removes it.
    fn omits_annotation(&self, key: &str) -> bool {
        NO_EVICTION_ANNOTATIONS.iter().any(|(eviction_key, _)| *eviction_key == key)
            && self.pod.annotations().get(key).is_some_and(String::is_empty)
    }
}

/// Builds the patch that transfers a Pod to `session` and makes the kubelet refresh the Pod's Secret volume.
///
/// The patch contains `pod_uid`, so it fails on another Pod that has the same name.
pub fn build_pod_adoption_patch(
    session: &SandboxSession,
    pod_name: &str,
    pod_uid: &str,
    template: Option<&Template>,
    now: Timestamp,
) -> MetadataPatch {
    let mut annotations: BTreeMap<_, _> = template.into_iter().flat_map(Template::get_eviction_annotations).collect();
    annotations.insert(annotation::TOUCHED.into(), now.to_string());
    let mut metadata = build_metadata(Owner::Session(session), &session.spec.environment_id, pod_name);
    metadata.annotations = Some(annotations);
    metadata.uid = Some(pod_uid.into());
    MetadataPatch { metadata }
}

#[cfg(test)]
mod tests;
