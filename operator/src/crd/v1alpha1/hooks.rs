//! The user's commands that populate a workspace and export results, and the container that runs them.

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar, ResourceRequirements, VolumeMount};
use kube::KubeSchema;
use runner_protocol::{GoDuration, Hook, MinDuration, add_command_rules};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules;

pub const MIN_HOOK_TIMEOUT: MinDuration = MinDuration { field: "timeout", seconds: 1 };

#[derive(Clone, Debug, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("has(self.setup) || has(self.afterRun)").message("at least one of setup and afterRun must be set"))]
#[serde(rename_all = "camelCase")]
pub struct Hooks {
    /// Runs before the first tool call in a workspace. If it fails, no tool runs.
    pub setup: Option<HookSpec>,

    /// Runs at the end of each run, before the work item is stopped.
    pub after_run: Option<HookSpec>,

    /// The image of the `hooks` container. It must contain `/bin/sh`. Default: the operator's `sandboxImage`.
    #[schemars(length(max = 1024), regex(pattern = r"^\S+$"))]
    pub image: Option<String>,

    /// Environment variables of the `hooks` container. The agent cannot read them.
    pub env: Option<Vec<EnvVar>>,

    /// Sources of environment variables for the `hooks` container, as in a container spec.
    pub env_from: Option<Vec<EnvFromSource>>,

    /// Mounts of `podTemplate.volumes` in the `hooks` container.
    #[x_kube(validation = rules::forbid_operator_volumes())]
    #[x_kube(validation = rules::forbid_reserved_mount_paths())]
    pub volume_mounts: Option<Vec<VolumeMount>>,

    /// Resources of the `hooks` container. Omitted requests default to 10m CPU, 32Mi memory and 32Mi ephemeral storage, and omitted limits to 1 CPU, 512Mi and 1Gi.
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
pub struct HookSpec {
    /// The program and its arguments. They are not interpreted by a shell. The program receives the session as JSON on stdin, and the session's ID in `SESSION_ID`.
    #[schemars(transform = add_command_rules)]
    pub command: Vec<String>,

    /// The hook is killed and counts as failed when it has run for this long. Default: `5m`.
    #[schemars(transform = MIN_HOOK_TIMEOUT.to_transform())]
    pub timeout: Option<GoDuration>,
}

impl HookSpec {
    /// `timeout`, with its default applied.
    pub fn timeout(&self) -> GoDuration {
        self.timeout.unwrap_or(Hook::DEFAULT_TIMEOUT)
    }
}

impl From<&HookSpec> for Hook {
    fn from(spec: &HookSpec) -> Self {
        Self { command: spec.command.clone(), timeout: spec.timeout() }
    }
}
