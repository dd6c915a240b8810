//! The status of a `SelfHostedEnvironment`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::crd::reason::Reason;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct EnvironmentStatus {
    /// The `metadata.generation` that this status describes.
    pub observed_generation: i64,
    /// `Ready` summarizes the environment's health. `Claiming` says whether the operator claims more work items, and if not, why.
    pub conditions: Vec<Condition>,
    /// The readiness of each profile, and of the Pod without a profile. It is absent if the spec has no profiles.
    pub profiles: Option<Vec<ProfileStatus>>,
    /// The state of the environment's work queue in the API.
    pub queue: QueueStatus,
    /// Counts of this environment's `SandboxSession` objects.
    pub sessions: SessionCounts,
    /// The number of warm Pods that are ready for a session.
    pub warm_pods: u32,
    /// The total size of the PVCs of sessions that have no Pod.
    pub retained_storage: String,
}

impl EnvironmentStatus {
    pub fn list_profiles(&self) -> &[ProfileStatus] {
        self.profiles.as_deref().unwrap_or_default()
    }
    pub fn get_ready_condition(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == "Ready")
    }

    pub fn is_ready(&self) -> bool {
        self.get_ready_condition().is_some_and(|condition| condition.status == "True")
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct ProfileStatus {
    /// The profile's name. It is empty for the Pod without a profile.
    pub name: String,
    /// Whether the profile's work items are claimed. While it is false they stay in the queue, and other profiles are served.
    pub ready: bool,
    /// Why the profile is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The same cause as a sentence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl ProfileStatus {
    /// Names the profile in a message.
    pub fn describe(&self) -> String {
        if self.name.is_empty() { "the Pod without a profile".into() } else { format!("profile {}", self.name) }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct QueueStatus {
    /// The number of work items that no worker has claimed.
    pub depth: u32,
    /// The number of work items that another worker acknowledged and never started. The API does not deliver them again.
    pub abandoned: u32,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default)]
pub struct SessionCounts {
    /// Sessions that count against `spec.maxSessions`.
    pub active: u32,
    /// Sessions that have a claimed work item, and either no Pod or a Pod that is starting.
    pub waiting: u32,
    /// Sessions that a Pod is serving.
    pub running: u32,
    /// Sessions whose tool calls the operator answers with errors, because it cannot provide a Pod.
    pub failing: u32,
    /// Sessions that are between runs.
    pub sleeping: u32,
    /// Sessions that are archived or deleted, and whose retention period has not expired.
    pub ended: u32,
}
