//! Where a session's files are stored, and for how long.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::KubeSchema;
use runner_protocol::GoDuration;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::OBJECT_NAME_PATTERN;

#[derive(Clone, Debug, Default, Deserialize, KubeSchema, Serialize)]
#[x_kube(validation = Rule::new("!has(self.type) || self.type == 'Persistent' || !has(self.storageClassName)").message("an Ephemeral workspace has no storageClassName"))]
#[serde(rename_all = "camelCase")]
pub struct Workspace {
    /// `Persistent` stores `/workspace` and the home directory on a PVC that belongs to the session. With `Ephemeral`, they are deleted with each Pod. Default: `Persistent`.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub kind: Option<WorkspaceKind>,

    /// The size of a new workspace. Default: `10Gi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("type(self) == string && isQuantity(self) && quantity(self).isGreaterThan(quantity('1Mi'))").message("size must be more than 1Mi, with a unit, such as 10Gi"))]
    pub size: Option<Quantity>,

    /// The StorageClass of new PVCs. Default: the cluster's default StorageClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME_PATTERN))]
    pub storage_class_name: Option<String>,

    /// Starts a new workspace with the files that the image has in `/workspace`, in its user's home directory and in its package caches. Default: `true`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copy_from_image: Option<bool>,

    /// How long a workspace is kept after its session is archived or deleted. Default: `7d`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<GoDuration>,

    /// Deletes the workspace of a session that has had no Pod for this long. If the session resumes, the agent is told that its files are gone. Default: never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_retention: Option<GoDuration>,
}

impl Workspace {
    /// `type`, with its default applied.
    pub fn kind(&self) -> WorkspaceKind {
        self.kind.unwrap_or_default()
    }

    pub fn is_persistent(&self) -> bool {
        self.kind() == WorkspaceKind::Persistent
    }

    /// `size`, with its default applied.
    pub fn size(&self) -> Quantity {
        self.size.clone().unwrap_or_else(|| Quantity("10Gi".into()))
    }

    /// `copyFromImage`, with its default applied.
    pub fn copies_from_image(&self) -> bool {
        self.copy_from_image != Some(false)
    }

    /// `retention`, with its default applied.
    pub fn retention(&self) -> Duration {
        self.retention.map_or(Duration::from_hours(7 * 24), GoDuration::get)
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum WorkspaceKind {
    #[default]
    Persistent,
    Ephemeral,
}
