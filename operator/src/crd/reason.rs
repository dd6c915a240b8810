//! Every machine-readable reason that the operator writes to a condition, a session's status or an Event.

use std::{borrow::Cow, fmt};

use runner_protocol::ProblemReason;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize};

/// The API server rejects an Event whose note is longer than 1 KiB.
const MAX_MESSAGE_BYTES: usize = 1000;

/// Defines [`Reason`] so that each variant's name is also its serialized form.
macro_rules! define_reasons {
    ($($(#[$documentation:meta])* $name:ident,)*) => {
        /// Why an environment or a session is in its current state. It is serialized as a plain string.
        ///
        /// Users' scripts and alerts match on these strings, so a variant cannot be renamed.
        #[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
        #[serde(from = "String", into = "String")]
        pub enum Reason {
            $($(#[$documentation])* $name,)*
            /// A reason that another component chose: the kubelet's `OOMKilled` or `Evicted`, or one from another
            /// version of the runner or the operator. Create it with [`Reason::from`], which returns the named variant
            /// if there is one.
            Other(String),
        }

        impl Reason {
            /// Every variant except [`Self::Other`].
            pub const NAMED: &[Self] = &[$(Self::$name,)*];

            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Other(text) => text,
                }
            }
        }
    };
}

define_reasons! {
    // An environment's `Ready` condition.

    /// The environment can serve sessions.
    Serving,
    /// The operator has not finished validating the key, the NetworkPolicy and the Pod template.
    Checking,
    /// The spec, with the operator's defaults applied, has a value that the runner would reject.
    InvalidSpec,
    /// An older `SelfHostedEnvironment` has the same `environmentId`.
    DuplicateEnvironment,
    /// `spec.baseUrl` is not in the operator's `allowedBaseUrls`.
    BaseUrlNotAllowed,
    /// The Secret or the entry that `spec.environmentKeySecretRef` names does not exist.
    SecretMissing,
    /// The environment key is not text that can be sent in an HTTP header.
    KeyInvalid,
    /// The API rejected the environment key with HTTP 401 or 403.
    KeyRefused,
    /// The Pod template or a hook refers to a Secret that holds an environment key.
    KeyInPod,
    /// The Pod template or a hook requires a Secret that does not exist.
    PodSecretMissing,
    /// The API has no environment with this `environmentId`.
    EnvironmentNotFound,
    /// Requests to the API fail for any other cause.
    ApiUnreachable,
    /// The operator could not write the environment's NetworkPolicy.
    NetworkPolicyFailed,
    /// The operator or a Pod cannot reach the network canary's control port, so no NetworkPolicy can be verified.
    CanaryUnreachable,
    /// The workspace's StorageClass does not exist, or the cluster has no default StorageClass.
    NoStorageClass,
    /// The API server rejected the workspace's PVC.
    VolumeRefused,
    /// A Kubernetes request failed for a cause that has no reason of its own.
    KubernetesError,

    // An environment's `Claiming` condition.

    /// The operator polls the work queue.
    Polling,
    /// `spec.suspend` is set.
    Suspended,
    /// The API responded with HTTP 429, so the environment's polls are paused.
    RateLimited,
    /// The number of active sessions has reached `spec.maxSessions`.
    AtMaxSessions,
    /// A ResourceQuota does not admit another Pod or PVC.
    QuotaExceeded,

    // A Pod that does not start or that fails. An environment reports these for its warm Pods, a session for its own.

    /// The API server rejected the Pod.
    PodRefused,
    /// The scheduler found no node for the Pod.
    Unschedulable,
    /// The kubelet cannot pull a container's image.
    ImagePullFailed,
    /// The container runtime cannot create a container or start its command.
    ContainerCannotStart,
    /// The Pod did not start in time, and its status gives no cause.
    PodNotStarting,
    /// The runner reached the network canary, or can use an IP family for which there is no canary.
    NetworkPolicyNotEnforced,
    /// The runner reported that the run failed.
    RunnerFailed,
    /// The runner reported that it lost the work item's lease.
    LeaseLost,
    /// The Pod was removed before its kubelet reported the runner's exit status.
    PodLost,

    // A session that waits for a Pod.

    /// The session needs one of the environment's `spec.maxSessions` slots.
    WaitingForSlot,
    /// A ResourceQuota does not admit the session's Pod.
    WaitingForQuota,
    /// A ResourceQuota does not admit the session's PVC. The session holds no slot while it waits.
    WaitingForStorage,
    /// The previous Pod must be gone before the next one starts.
    ReplacingPod,
    /// The environment is deleted or has no valid Pod template.
    EnvironmentNotReady,
    /// The session's profile was removed from the spec, so it runs without a profile. Only an Event has this reason.
    ProfileRemoved,

    // A session whose run has failed or was ended early.

    /// The run had no working Pod for `spec.startDeadline`.
    StartDeadlineExceeded,
    /// The run has lasted for `spec.maxRunDuration`.
    MaxRunDurationExceeded,
    /// Too many consecutive Pods failed without running a tool.
    PodKeepsFailing,
    /// The session's metadata names a profile that the environment does not have.
    UnknownProfile,
    /// The work item had no usable work secret, or the run's Secret was deleted.
    NoWorkSecret,
    /// The API rejected the session's token.
    TokenRefused,
    /// The operator has no credential with which to stop the work item.
    NoCredential,
    /// Another party stopped the work item during a turn.
    WorkStopped,
    /// An administrator stopped the run with `kubectl sandbox stop`.
    Stopped,
    /// The `SandboxSession` was deleted during a run.
    SandboxSessionDeleted,
    /// The work item is acked although the session has no run, so the operator has no work secret for it.
    WorkItemStranded,

    // A session's `status.problems`: failures that the runner reported and that did not end the run.

    /// The `setup` hook failed, so no tool ran.
    SetupHookFailed,
    /// The `afterRun` hook failed.
    AfterRunHookFailed,
    /// The tools could not be set up, so every call was answered with an error.
    ToolsUnavailable,
    /// At least one of the agent's skills could not be installed.
    SkillsMissing,
    /// At least one memory store could not be mounted. The other stores and the tools were served.
    MemoryUnavailable,
    /// At least one changed memory file could not be uploaded.
    MemoryNotSaved,
    /// At least one MCP server, or one of its tools, could not be used. The other tools were served.
    McpServerUnavailable,
    /// The session has a resource of a type that the runner does not provide.
    ResourceUnsupported,
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.as_str())
    }
}

impl From<&str> for Reason {
    fn from(text: &str) -> Self {
        Self::NAMED.iter().find(|reason| reason.as_str() == text).cloned().unwrap_or_else(|| Self::Other(text.into()))
    }
}

impl From<String> for Reason {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&ProblemReason> for Reason {
    fn from(reason: &ProblemReason) -> Self {
        reason.to_string().into()
    }
}

impl From<Reason> for String {
    fn from(reason: Reason) -> Self {
        reason.as_str().into()
    }
}

/// The schema lists no values, because the set is open.
impl JsonSchema for Reason {
    fn schema_name() -> Cow<'static, str> {
        "Reason".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

/// A reason with its human-readable message, as conditions, statuses and Events carry them.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct StatusReason {
    pub reason: Reason,
    pub message: String,
}

impl StatusReason {
    /// Truncates `message` so that it fits in an Event.
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        let mut message = message.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { reason, message }
    }
}

impl fmt::Display for StatusReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.reason, self.message)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_named_reason_round_trips_as_its_variant_name() {
        for reason in Reason::NAMED {
            assert_eq!(json!(reason), format!("{reason:?}"));
            assert_eq!(serde_json::from_value::<Reason>(json!(reason)).unwrap(), *reason);
        }
    }

    #[test]
    fn an_unknown_reason_round_trips_as_its_text() {
        let reason: Reason = serde_json::from_value(json!("OOMKilled")).unwrap();
        assert_eq!(reason, Reason::Other("OOMKilled".into()));
        assert_eq!(json!(reason), "OOMKilled");
    }

    #[test]
    fn each_problem_reason_of_the_runner_has_a_named_reason() {
        for (problem, expected) in [
            (ProblemReason::SetupHookFailed, Reason::SetupHookFailed),
            (ProblemReason::AfterRunHookFailed, Reason::AfterRunHookFailed),
            (ProblemReason::ToolsUnavailable, Reason::ToolsUnavailable),
            (ProblemReason::SkillsMissing, Reason::SkillsMissing),
            (ProblemReason::MemoryUnavailable, Reason::MemoryUnavailable),
            (ProblemReason::MemoryNotSaved, Reason::MemoryNotSaved),
            (ProblemReason::McpServerUnavailable, Reason::McpServerUnavailable),
            (ProblemReason::ResourceUnsupported, Reason::ResourceUnsupported),
        ] {
            assert_eq!(Reason::from(&problem), expected);
        }
    }

    #[test]
    fn a_long_message_is_truncated_at_a_character_boundary() {
        assert_eq!(StatusReason::new(Reason::PodRefused, "会".repeat(400)).message, "会".repeat(333));
    }
}
