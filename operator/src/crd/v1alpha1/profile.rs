//! Named variants of an environment's Pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, ResourceRequirements, Toleration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{rules::LABEL_VALUE_PATTERN, warm_pool::WarmPool};

/// The profile name of a session that has no profile, and whose Pod is built from the environment's own spec.
pub const DEFAULT_PROFILE: &str = "";

#[derive(Clone, Debug, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Profile {
    /// The profile's name. A session selects the profile by putting this value in its metadata.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE_PATTERN))]
    pub name: String,

    /// Agents whose sessions get this profile when their metadata names no profile. If several profiles list an agent, the first one applies.
    #[schemars(length(max = 256), inner(length(max = 256)))]
    pub agent_ids: Option<Vec<String>>,

    /// Replaces the environment's `image`.
    #[schemars(length(max = 1024), regex(pattern = r"^\S+$"))]
    pub image: Option<String>,

    /// Replaces `podTemplate.resources`.
    pub resources: Option<ResourceRequirements>,

    /// Node labels that are merged over `podTemplate.nodeSelector`.
    pub node_selector: Option<BTreeMap<String, String>>,

    /// Affinity rules that are merged over `podTemplate.affinity`.
    pub affinity: Option<Affinity>,

    /// Tolerations that are added to `podTemplate.tolerations`.
    pub tolerations: Option<Vec<Toleration>>,

    /// The warm pool for this profile. The environment's own `warmPool` serves only sessions that have no profile.
    pub warm_pool: Option<WarmPool>,
}
