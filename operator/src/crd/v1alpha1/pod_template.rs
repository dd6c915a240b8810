//! The parts of a session's Pod that users can set.
//!
//! The template is an allowlist of fields and not a whole `PodSpec`, so that a user cannot express a setting that would
//! break the isolation between the runner and the sandbox.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    Affinity, Container, EnvFromSource, EnvVar, LocalObjectReference, PodDNSConfig, ResourceRequirements, Toleration,
    TopologySpreadConstraint, Volume, VolumeMount,
};
use kube::{KubeSchema, core::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::rules::{self, OBJECT_NAME_PATTERN};

#[derive(Clone, Debug, Default, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("!has(self.runAsRoot) || !self.runAsRoot || has(self.runtimeClassName) || (has(self.hostUsers) && !self.hostUsers)").message("runAsRoot needs hostUsers: false or a runtimeClassName such as gVisor's"))]
#[serde(rename_all = "camelCase")]
pub struct PodTemplate {
    /// Labels for the Pod and its PVC.
    #[schemars(extend("maxProperties" = 64))]
    #[x_kube(validation = Rule::new("self.all(k, !k.startsWith('sandbox-operator.dev/'))").message("labels under sandbox-operator.dev/ are reserved for the operator"))]
    pub labels: Option<BTreeMap<String, String>>,

    /// Annotations for the Pod.
    #[schemars(extend("maxProperties" = 64))]
    #[x_kube(validation = Rule::new("self.all(k, !k.startsWith('sandbox-operator.dev/'))").message("annotations under sandbox-operator.dev/ are reserved for the operator"))]
    pub annotations: Option<BTreeMap<String, String>>,

    /// Resources of the `sandbox` container. Omitted requests default to 100m CPU, 256Mi memory and 256Mi ephemeral storage, and omitted limits to 2 CPUs, 2Gi and 4Gi.
    pub resources: Option<ResourceRequirements>,

    /// Resources of the `runner` container. Omitted requests default to 10m CPU, 32Mi memory and 32Mi ephemeral storage, and omitted limits to 1 CPU, 256Mi and 1Gi.
    pub runner_resources: Option<ResourceRequirements>,

    /// The Pod's node selector, as in a Pod spec.
    pub node_selector: Option<BTreeMap<String, String>>,

    /// The Pod's affinity rules, as in a Pod spec.
    pub affinity: Option<Affinity>,

    /// The Pod's tolerations, as in a Pod spec.
    pub tolerations: Option<Vec<Toleration>>,

    /// The Pod's topology spread constraints, as in a Pod spec.
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,

    /// The name of the Pod's PriorityClass.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME_PATTERN))]
    pub priority_class_name: Option<String>,

    /// The name of the Pod's RuntimeClass, such as one for gVisor or Kata Containers.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME_PATTERN))]
    pub runtime_class_name: Option<String>,

    /// The Pod's service account, for example to assume a cloud role. Its Kubernetes API token is never mounted.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME_PATTERN))]
    pub service_account_name: Option<String>,

    /// Secrets for pulling the Pod's images, as in a Pod spec.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,

    /// The Pod's DNS policy, as in a Pod spec. Default: `ClusterFirst`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_policy: Option<DnsPolicy>,

    /// The Pod's resolver settings, as in a Pod spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_config: Option<PodDNSConfig>,

    /// Set to `false` to run the Pod in its own user namespace.
    pub host_users: Option<bool>,

    /// Runs tools as root, with a writable root file system. It requires `hostUsers: false` or a `runtimeClassName`.
    pub run_as_root: Option<bool>,

    /// Sets no user or group in the Pod, for a platform that assigns them, such as OpenShift. `runAsRoot` takes precedence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_as_platform_user: Option<bool>,

    /// `true` is always rejected, because a shared process namespace would let the agent read the runner's token.
    #[x_kube(validation = Rule::new("!self").message("a shared process namespace would let the agent read the runner's token"))]
    pub share_process_namespace: Option<bool>,

    /// Environment variables of the `sandbox` container. Every tool inherits them, and they take precedence over the image's profile scripts and the operator's defaults.
    pub env: Option<Vec<EnvVar>>,

    /// Sources of environment variables for the `sandbox` container, as in a container spec.
    pub env_from: Option<Vec<EnvFromSource>>,

    /// Additional volumes. Names that start with `sandbox-` are reserved for the operator.
    #[x_kube(validation = Rule::new("self.all(v, !v.name.startsWith('sandbox-'))").message("volume names that start with sandbox- are reserved for the operator"))]
    #[x_kube(validation = Rule::new("self.all(v, !has(v.hostPath))").message("a hostPath volume could expose other Pods' Secrets"))]
    #[x_kube(validation = Rule::new("self.all(v, !has(v.projected) || !has(v.projected.sources) || v.projected.sources.all(s, !has(s.serviceAccountToken) || (has(s.serviceAccountToken.audience) && s.serviceAccountToken.audience != '' && !s.serviceAccountToken.audience.startsWith('https://kubernetes.default'))))").message("a serviceAccountToken without an audience of its own is a Kubernetes token"))]
    #[serde(default, deserialize_with = "deserialize_volumes", skip_serializing_if = "Option::is_none")]
    pub volumes: Option<Vec<Volume>>,

    /// Volume mounts of the `sandbox` container. The file tools can access them as bash can, unless `tools.readOnlyRoots` lists one.
    #[x_kube(validation = rules::forbid_operator_volumes())]
    #[x_kube(validation = rules::forbid_reserved_mount_paths())]
    pub volume_mounts: Option<Vec<VolumeMount>>,

    /// Containers that start before the `sandbox` container and stop with it. They share its network namespace, and can mount `volumes`.
    #[x_kube(validation = Rule::new("self.all(c, !(c.name in ['runner', 'sandbox', 'hooks']))").message("the container names runner, sandbox and hooks are reserved for the operator"))]
    #[x_kube(validation = Rule::new("self.all(c, has(c.image))").message("a sidecar needs an image"))]
    #[x_kube(validation = Rule::new("self.all(c, !has(c.volumeMounts) || c.volumeMounts.all(m, !m.name.startsWith('sandbox-')))").message("volumes that start with sandbox- are reserved for the operator and cannot be mounted by a sidecar"))]
    #[x_kube(validation = Rule::new("self.all(c, !has(c.securityContext) || !has(c.securityContext.privileged) || !c.securityContext.privileged)").message("a privileged sidecar could read the runner's token and other Pods' Secrets"))]
    #[x_kube(validation = Rule::new("self.all(c, !has(c.ports) || c.ports.all(p, !has(p.hostPort) || p.hostPort == 0))").message("a hostPort would open the sandbox's network to the node"))]
    pub sidecars: Option<Vec<Container>>,
}

impl PodTemplate {
    pub fn runs_as_root(&self) -> bool {
        self.run_as_root == Some(true)
    }

    pub fn runs_as_platform_user(&self) -> bool {
        self.run_as_platform_user == Some(true) && !self.runs_as_root()
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, Serialize)]
pub enum DnsPolicy {
    ClusterFirst,
    Default,
    None,
}

impl DnsPolicy {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClusterFirst => "ClusterFirst",
            Self::Default => "Default",
            Self::None => "None",
        }
    }
}

/// Keeps only the labels and annotations in the metadata of an ephemeral volume's PVC, as the CRD's schema does.
/// Kubernetes allows no other field there, and some timestamps cannot be parsed again once they are serialized.
fn deserialize_volumes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Volume>>, D::Error> {
    let mut volumes = Option::<Vec<Volume>>::deserialize(deserializer)?;
    for volume in volumes.iter_mut().flatten() {
        if let Some(template) = volume.ephemeral.as_mut().and_then(|source| source.volume_claim_template.as_mut())
            && let Some(ObjectMeta { labels, annotations, .. }) = template.metadata.take()
        {
            template.metadata = Some(ObjectMeta { labels, annotations, ..ObjectMeta::default() });
        }
    }
    Ok(volumes)
}
