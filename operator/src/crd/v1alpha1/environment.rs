//! `SelfHostedEnvironment`: one work queue, and how its sessions are run.

use std::time::Duration;

use agents_api::DEFAULT_BASE_URL;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use runner_protocol::{GoDuration, MemoryConfig, MinDuration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    environment_status::EnvironmentStatus,
    hooks::Hooks,
    network::Network,
    pod_template::PodTemplate,
    profile::Profile,
    rules::{LABEL_VALUE_PATTERN, OBJECT_NAME_PATTERN},
    tools::{CustomToolsSpec, ToolsSpec},
    warm_pool::WarmPool,
    workspace::Workspace,
};

const DEFAULT_MAX_IDLE: Duration = Duration::from_mins(10);
/// Long enough for an autoscaler to add a node, and for that node to pull a large image.
const DEFAULT_START_DEADLINE: Duration = Duration::from_mins(15);
pub const MIN_START_DEADLINE: MinDuration = MinDuration { field: "startDeadline", seconds: 5 };
pub const MIN_MAX_RUN_DURATION: MinDuration = MinDuration { field: "maxRunDuration", seconds: 5 };

/// A self-hosted environment of Anthropic's Managed Agents, served by this cluster.
#[derive(Clone, CustomResource, Debug, Deserialize, KubeSchema, Serialize)]
#[kube(
    group = "sandbox-operator.dev",
    version = "v1alpha1",
    kind = "SelfHostedEnvironment",
    doc = "A Managed Agents work queue whose sessions each get a Pod.",
    namespaced,
    shortname = "she",
    category = "sandbox",
    status = "EnvironmentStatus",
    scale(spec_replicas_path = ".spec.maxSessions", status_replicas_path = ".status.sessions.active"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Queued", type_ = "integer", json_path = ".status.queue.depth"),
    printcolumn(name = "Active", type_ = "integer", json_path = ".status.sessions.active"),
    printcolumn(name = "Max", type_ = "integer", json_path = ".spec.maxSessions"),
    printcolumn(name = "Sleeping", type_ = "integer", json_path = ".status.sessions.sleeping"),
    printcolumn(name = "Warm", type_ = "integer", json_path = ".status.warmPods"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Status", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].message"#)
)]
#[x_kube(validation = Rule::new("!has(self.podTemplate) || !has(self.podTemplate.volumes) || self.podTemplate.volumes.all(v, (!has(v.secret) || !has(v.secret.secretName) || v.secret.secretName != self.environmentKeySecretRef.name) && (!has(v.projected) || !has(v.projected.sources) || v.projected.sources.all(s, !has(s.secret) || s.secret.name != self.environmentKeySecretRef.name)))").message("podTemplate.volumes must not mount the environment key's Secret: the key never enters a Pod"))]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentSpec {
    /// The environment's ID in the API, such as `env_0123`. It is immutable, because workspaces are stored under it.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE_PATTERN))]
    #[x_kube(validation = Rule::new("self == oldSelf").message("environmentId cannot change; create another resource"))]
    pub environment_id: String,

    /// The Secret in this namespace that holds the environment key. A change to the Secret takes effect immediately.
    pub environment_key_secret_ref: SecretKeyRef,

    /// The base URL of the API. It must be in the operator's `allowedBaseUrls` list. Default: `https://api.anthropic.com`.
    #[schemars(length(max = 2048), regex(pattern = r"^https?://[^\s/?#@]+(/[^\s?#]*)?$"))]
    pub base_url: Option<String>,

    /// The container image that tools run in. It must contain `/bin/bash`. Default: the operator's `sandboxImage`.
    #[schemars(length(max = 1024), regex(pattern = r"^\S+$"))]
    pub image: Option<String>,

    /// The maximum number of sessions that have a Pod at the same time. Further work items wait in the queue.
    #[serde(default = "default_max_sessions")]
    #[schemars(range(max = 100_000))]
    pub max_sessions: u32,

    /// Stops claiming work items. Sessions that are already running finish. Default: `false`.
    pub suspend: Option<bool>,

    /// How long a Pod keeps running after its session's turn has ended. `0s` keeps it until the session ends. Default: `10m`.
    pub max_idle: Option<GoDuration>,

    /// How long a Pod waits for a tool confirmation, or for the result of a tool that the application runs. Default: that of the runner's `--max-wait` flag.
    pub max_wait: Option<GoDuration>,

    /// How long a run may wait for a working Pod. After that, the operator answers the session's tool calls with an error. Default: `15m`.
    #[schemars(transform = MIN_START_DEADLINE.to_transform())]
    pub start_deadline: Option<GoDuration>,

    /// The maximum duration of a run, counted from when its work item was claimed. A longer run is ended as by `kubectl sandbox stop`, and its workspace is kept. Default: no limit.
    #[schemars(transform = MIN_MAX_RUN_DURATION.to_transform())]
    pub max_run_duration: Option<GoDuration>,

    /// Pods that are started in advance, so that a new session does not wait for a Pod to start.
    pub warm_pool: Option<WarmPool>,

    /// Where a session's files are stored, and for how long.
    #[serde(default)]
    pub workspace: Workspace,

    /// Additions to each session's Pod.
    pub pod_template: Option<PodTemplate>,

    /// Named variants of the Pod. A session's metadata or its agent selects one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub profiles: Vec<Profile>,

    /// The key in a session's metadata whose value names its profile. Default: `sandbox_profile`.
    #[schemars(length(min = 1, max = 64))]
    pub profile_key: Option<String>,

    /// The network destinations that the Pods may connect to.
    #[serde(default)]
    pub network: Network,

    /// How memory stores are synced.
    pub memory: Option<MemoryConfig>,

    /// Options of the built-in tools.
    pub tools: Option<ToolsSpec>,

    /// Your own tools, as programs or MCP servers. The agent must declare a custom tool with the same name.
    pub custom_tools: Option<CustomToolsSpec>,

    /// Commands that populate a new workspace and export results. They run in a separate container that the agent cannot access.
    pub hooks: Option<Hooks>,
}

fn default_max_sessions() -> u32 {
    20
}

impl SelfHostedEnvironment {
    /// The `Ready` condition, unless the status describes an earlier generation of the spec.
    pub fn get_current_ready_condition(&self) -> Option<&Condition> {
        let status = self.status.as_ref()?;
        status.get_ready_condition().filter(|_| Some(status.observed_generation) == self.metadata.generation)
    }
}

impl EnvironmentSpec {
    /// `baseUrl`, with its default applied and without a trailing slash.
    pub fn base_url(&self) -> &str {
        self.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL).trim_end_matches('/')
    }

    pub fn is_suspended(&self) -> bool {
        self.suspend == Some(true)
    }

    /// `maxIdle`, with its default applied.
    pub fn max_idle(&self) -> Duration {
        self.max_idle.map_or(DEFAULT_MAX_IDLE, GoDuration::get)
    }

    /// `startDeadline`, with its default applied.
    pub fn start_deadline(&self) -> Duration {
        self.start_deadline.map_or(DEFAULT_START_DEADLINE, GoDuration::get)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct SecretKeyRef {
    /// The name of the Secret.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME_PATTERN))]
    pub name: String,

    /// The entry of the Secret that holds the environment key. Leading and trailing whitespace in its value is ignored. Default: `environment-key`.
    #[schemars(length(max = 253), regex(pattern = r"^[-._a-zA-Z0-9]+$"))]
    pub key: Option<String>,
}

impl SecretKeyRef {
    /// `key`, with its default applied.
    pub fn key(&self) -> &str {
        self.key.as_deref().unwrap_or("environment-key")
    }
}
