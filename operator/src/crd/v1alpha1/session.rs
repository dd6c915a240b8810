//! `SandboxSession`: the durable state of one agent session, across all of its runs.
//!
//! Its status is not a subresource. Storing a claimed work item therefore takes one write, and the first release can
//! still write the status during an upgrade or after a rollback. The chart's admission policy keeps users from writing it.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, KubeSchema, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rules::LABEL_VALUE_PATTERN;
use crate::crd::{labels::annotation, reason::Reason};

#[derive(Clone, CustomResource, Debug, Deserialize, KubeSchema, Serialize)]
#[kube(
    group = "sandbox-operator.dev",
    version = "v1alpha1",
    kind = "SandboxSession",
    doc = "One agent session, written by the operator. Deleting it keeps the session's workspace, from which it is rebuilt.",
    namespaced,
    shortname = "sbs",
    category = "sandbox",
    status = "SessionStatus",
    selectable = ".spec.sessionId",
    printcolumn(name = "Session", type_ = "string", json_path = ".spec.sessionId"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Pod", type_ = "string", json_path = ".status.pod"),
    printcolumn(name = "Runs", type_ = "integer", json_path = ".status.runs"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Environment", type_ = "string", json_path = ".spec.environmentId", priority = 1),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = 1)
)]
#[x_kube(validation = Rule::new("self == oldSelf").message("a SandboxSession's spec cannot change"))]
#[serde(rename_all = "camelCase")]
pub struct SessionSpec {
    /// The ID of the environment whose work queue the session came from.
    #[schemars(length(max = 63), regex(pattern = LABEL_VALUE_PATTERN))]
    pub environment_id: String,

    /// The session's ID in the API.
    pub session_id: String,
}

impl SandboxSession {
    /// Returns the run number in the stop annotation.
    pub fn get_stopped_run(&self) -> Option<u32> {
        self.annotations().get(annotation::STOP)?.trim().parse().ok()
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionStatus {
    /// The session's current phase.
    pub phase: Phase,

    /// The time at which the session entered this phase.
    pub since: Time,

    /// Why the session is waiting or has failed, as one CamelCase word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,

    /// A human-readable explanation of `reason`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,

    /// The number of runs so far. Each claimed work item starts one run.
    pub runs: u32,

    /// The run that is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,

    /// The profile of the last run that selected a valid one. It is empty for the default profile.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub profile: String,

    /// The name of the run's Pod. A replacement Pod has the same name, so the two cannot exist at the same time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,

    /// The name of the Secret that holds the run's work secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,

    /// A previous Pod that must be gone before another Pod starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retiring: Option<Retiring>,

    /// The name of the PVC that holds the workspace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume_claim: Option<String>,

    /// The PVC most recently marked for deletion. Its name moves here from `status.volumeClaim` before the delete request, so no later run mounts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub discarded_claim: Option<String>,

    /// `Used` if the workspace may hold the agent's files, or `Unused` if no tool has run in it.
    #[serde(default)]
    pub workspace: WorkspaceState,

    /// The hash of the Pod template whose `sandbox-seed` container has prepared the workspace. Later Pods of that template omit the container.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub seeded_template: String,

    /// The agent's earlier files were deleted, and the agent may not have been told yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub files_expired: bool,

    /// Why the kubelet evicted an earlier Pod, while the agent may not have been told yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction: Option<String>,

    /// The last runner did not exit cleanly, so the next runner answers open tool calls as interrupted and does not execute them.
    #[serde(default)]
    pub open_calls_may_have_started: bool,

    /// The most recent unplanned exit of one of the session's Pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<Exit>,

    /// Failures in the last Pod that did not end its run, such as a failed hook or memory upload.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Exit>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, PartialEq, Serialize)]
pub enum Phase {
    /// A work item is claimed, and the session has no Pod yet.
    Pending,
    /// The Pod may exist, but does not serve the session yet.
    Starting,
    /// The Pod serves the session.
    Running,
    /// The run appears to have ended, and the operator is confirming that.
    Stopping,
    /// The operator cannot provide a Pod, so it answers tool calls with the cause.
    Failing,
    /// The session is between runs.
    Sleeping,
    /// The session is archived or deleted.
    Ended,
}

impl Phase {
    /// Whether a session in this phase has a Pod or is waiting for one.
    pub fn needs_pod(self) -> bool {
        matches!(self, Self::Pending | Self::Starting | Self::Running)
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// The work item's ID.
    pub work_id: String,

    /// The base URL of the API that issued the work secret.
    pub base_url: String,

    /// The profile that the session selected, if any.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub profile: String,

    /// The time at which the work item was claimed. `maxRunDuration` is counted from it.
    pub claimed_at: Time,

    /// The time since which the run has had no working Pod. `startDeadline` is counted from it.
    pub waiting_since: Time,

    /// The number of consecutive Pods that failed without running a tool.
    #[serde(default)]
    pub failures: u32,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Retiring {
    /// The Pod's name.
    pub pod: String,

    /// The Pod's UID, if the operator has observed the Pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,

    /// The Pod's runner is known to have exited, or never to have started.
    #[serde(default)]
    pub ended: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum WorkspaceState {
    /// No tool has run in the workspace.
    #[default]
    Unused,
    /// The workspace may hold the agent's files.
    Used,
}

#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    /// The cause as one CamelCase word, such as `Evicted` or `OOMKilled`.
    pub reason: Reason,

    /// The runner's own explanation, or else the last lines of the failed container's log.
    pub message: String,

    /// The time at which the operator observed it.
    pub at: Time,
}

impl Run {
    /// A run that is claimed at `now`.
    pub fn new(work_id: String, base_url: String, profile: String, now: Timestamp) -> Self {
        Self { work_id, base_url, profile, claimed_at: Time(now), waiting_since: Time(now), failures: 0 }
    }
}

impl SessionStatus {
    /// The status of a session that has never had a run.
    pub fn new_sleeping(now: Timestamp) -> Self {
        Self {
            phase: Phase::Sleeping,
            since: Time(now),
            reason: None,
            message: None,
            runs: 0,
            run: None,
            profile: String::new(),
            pod: None,
            secret: None,
            retiring: None,
            volume_claim: None,
            discarded_claim: None,
            workspace: WorkspaceState::Unused,
            seeded_template: String::new(),
            files_expired: false,
            eviction: None,
            open_calls_may_have_started: false,
            last_exit: None,
            problems: Vec::new(),
        }
    }

    pub fn has_reason(&self, reason: &Reason) -> bool {
        self.reason.as_ref() == Some(reason)
    }
}
