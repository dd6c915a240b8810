//! The file in which a runner tells its supervisor how the run ended.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a run ended. As JSON it must fit in a container's termination message, which holds 4,096 bytes.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// Why the run ended.
    pub outcome: Outcome,
    /// The API confirmed that the work item is stopped.
    pub stopped: bool,
    /// No tool call that this runner or an earlier one may have started is still open.
    pub clean: bool,
    /// At least one tool ran, so the workspace may hold the agent's files.
    pub ran_tools: bool,
    /// A human-readable explanation of `outcome`.
    #[serde(default)]
    pub message: String,
    /// Failures that did not end the run. Any outcome can have them.
    #[serde(default)]
    pub problems: Vec<Problem>,
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Outcome {
    /// The session stayed idle, or waited for another party, until the timeout.
    Idle,
    /// The session is terminated, archived or deleted.
    SessionOver,
    /// Another party requested that the work item stop.
    StopRequested,
    /// A signal or the library's caller cancelled the runner.
    Cancelled,
    /// Another worker holds the lease, or the lease expired.
    LeaseLost,
    /// The API rejected the session's token.
    TokenRefused,
    /// The NetworkPolicy does not restrict one of the Pod's IP families, so no tool ran.
    NetworkOpen,
    /// The network canary did not answer, so the NetworkPolicy could not be verified and no tool ran.
    NetworkUnverified,
    /// Any other failure. An outcome that this version does not know is also read as `Failed`.
    #[serde(other)]
    Failed,
}

impl Outcome {
    /// Whether the run ended because the Pod could not verify its NetworkPolicy.
    pub fn is_canary_failure(self) -> bool {
        matches!(self, Self::NetworkOpen | Self::NetworkUnverified)
    }
}

/// A failure that did not end the run.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Problem {
    /// What failed.
    pub reason: ProblemReason,
    /// Details for the environment's owner. They may quote a hook's output, so the agent must not see them.
    pub message: String,
}

/// The kind of a [`Problem`]. It is serialized as a plain string.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum ProblemReason {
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
    /// A reason that this version does not know, from a runner of another version.
    #[serde(untagged)]
    Other(String),
}

impl fmt::Display for ProblemReason {
    /// Writes the serialized form.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_report_with_unknown_fields_and_values_is_accepted() {
        let report: Report = serde_json::from_value(json!({
            "outcome": "Migrated", "stopped": true, "clean": true, "ranTools": false, "newField": 1,
            "problems": [{"reason": "DiskFull", "message": ""}, {"reason": "SkillsMissing", "message": ""}],
        }))
        .unwrap();
        assert_eq!(report.outcome, Outcome::Failed);
        assert_eq!(report.problems[0].reason, ProblemReason::Other("DiskFull".into()));
        assert_eq!(report.problems[1].reason, ProblemReason::SkillsMissing);
    }

    #[test]
    fn a_problem_reason_is_written_as_a_plain_string() {
        for (reason, expected) in
            [(ProblemReason::MemoryNotSaved, "MemoryNotSaved"), (ProblemReason::Other("DiskFull".into()), "DiskFull")]
        {
            assert_eq!(json!(reason), expected);
            assert_eq!(reason.to_string(), expected);
        }
    }
}
