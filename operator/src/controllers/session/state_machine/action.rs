//! The actions that the state machine requests, and their results.

use std::time::Duration;

use agents_api::Heartbeat;
use jiff::Timestamp;

use crate::{builders::RunInstructions, crd::SessionStatus};

/// The longest `Retry-After` that is honoured. The operator acts on nothing else for the session during that time.
pub(super) const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// The session has no run and nothing is due, so its task can exit.
    Finish,
    /// Wait for a message, or until `deadline` if there is one.
    Watch {
        deadline: Option<Timestamp>,
    },
    /// Wait for a message or for a fraction of a second, whichever comes first.
    Tick,
    /// Read the `SandboxSession` and the objects that it names from the API server, bypassing the cache.
    RefreshCache,
    /// Create the `SandboxSession`, or replace it on condition of the observed `resourceVersion`.
    UpdateStatus(Box<StatusUpdate>),
    DeleteSession,
    /// Create the run's Secret, or replace the observed one. A polled item's work secret replaces the stored one.
    WriteSecret(RunInstructions),
    /// Delete the Secret with this name, which `status.secret` no longer names.
    DeleteSecret(String),
    CreatePvc,
    /// Mark the PVC in `status.volumeClaim` as this session's, and remove its `ownerReference`.
    AdoptPvc,
    /// Delete the PVC in `status.discardedClaim`.
    DeleteDiscardedPvc,
    /// Check that admission would accept the Pod, without creating it.
    DryRunPod,
    CreatePod,
    /// Label the Pod as this session's. Any patch also makes the kubelet refresh the Pod's Secret volume.
    PatchPod,
    /// Read from the Pod's Events whether the kubelet has evicted it.
    GetEviction {
        pod_uid: String,
    },
    DeleteRetiringPod(PodDeleteMode),
    CallApi(Credential, ApiCall),
}

impl Action {
    /// Builds the write that replaces the `current` status with `next`.
    pub(super) fn update_status(current: &SessionStatus, next: SessionStatus, transition: Transition) -> Self {
        let released_secret = current.secret.clone().filter(|name| next.secret.as_ref() != Some(name));
        Self::UpdateStatus(Box::new(StatusUpdate { status: next, transition, released_secret }))
    }

    /// Whether the action sends no request.
    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Finish | Self::Watch { .. } | Self::Tick)
    }

    /// The action's name in logs and traces.
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Finish => "Finish",
            Self::Watch { .. } => "Watch",
            Self::Tick => "Tick",
            Self::RefreshCache => "RefreshCache",
            Self::UpdateStatus(_) => "UpdateStatus",
            Self::DeleteSession => "DeleteSession",
            Self::WriteSecret(_) => "WriteSecret",
            Self::DeleteSecret(_) => "DeleteSecret",
            Self::CreatePvc => "CreatePvc",
            Self::AdoptPvc => "AdoptPvc",
            Self::DeleteDiscardedPvc => "DeleteDiscardedPvc",
            Self::DryRunPod => "DryRunPod",
            Self::CreatePod => "CreatePod",
            Self::PatchPod => "PatchPod",
            Self::GetEviction { .. } => "GetEviction",
            Self::DeleteRetiringPod(_) => "DeleteRetiringPod",
            Self::CallApi(_, ApiCall::Ack) => "Ack",
            Self::CallApi(_, ApiCall::Heartbeat { .. }) => "Heartbeat",
            Self::CallApi(_, ApiCall::Stop) => "Stop",
            Self::CallApi(_, ApiCall::GetTurnState) => "GetTurnState",
            Self::CallApi(_, ApiCall::FailOpenCalls(_)) => "FailOpenCalls",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StatusUpdate {
    pub status: SessionStatus,
    pub transition: Transition,
    /// The Secret that the previous status named and this one does not. It is deleted after the write.
    pub released_secret: Option<String>,
}

/// The decision that a [`StatusUpdate`] stores.
#[derive(Clone, Debug, PartialEq)]
pub enum Transition {
    /// A status that was missing or invalid is replaced, or a run is recorded for a stranded work item.
    Recover,
    /// The offered work item becomes a new run.
    StartRun,
    /// `Pending` becomes `Starting`, which permits the creation of one Pod.
    PermitPodCreation,
    /// The run enters another phase that needs a Pod, and no Pod is retired.
    ContinueRun,
    /// The run returns to `Pending`, and its Pod moves to `status.retiring`.
    ReplacePod,
    /// `status.retiring` is set or modified, and the phase stays.
    UpdateRetiringPod,
    /// `status.retiring` is cleared. `uid` is the retired Pod's, if the cache still holds that Pod.
    FinishRetirement { uid: Option<String> },
    /// The session enters a phase that needs no Pod.
    ShutDown,
    /// Neither the phase nor `status.retiring` changes.
    UpdateDetails,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodDeleteMode {
    /// With the Pod's own grace period, so that its runner can finish.
    Graceful,
    /// With a short grace period, because the runner has exited and only sidecars are left.
    SidecarsOnly,
    /// Without waiting for the kubelet's confirmation.
    Forced,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Credential {
    /// The token in the run's work secret. It is preferred, because a delayed stop request that carries it cannot
    /// stop the session's next run.
    SessionToken,
    EnvironmentKey,
}

/// A request to the Managed Agents API.
#[derive(Clone, Debug, PartialEq)]
pub enum ApiCall {
    Ack,
    Heartbeat {
        expected_value: String,
    },
    Stop,
    GetTurnState,
    /// Post this error as the result of each tool call that the last `GetTurnState` found open.
    FailOpenCalls(String),
}

#[derive(Debug)]
pub enum ActionResult {
    Succeeded,
    Failed(ActionFailure),
    /// An error is part of this result, because a rejected heartbeat reports the state of the work item.
    Heartbeat(agents_api::Result<Heartbeat>),
    TurnState(TurnState),
    /// `GetEviction` found an eviction with this message.
    Evicted(String),
}

/// A failed action, classified by what the state machine can do about it.
#[derive(Clone, Debug, PartialEq)]
pub enum ActionFailure {
    /// The action had no effect, because the observation that it was decided from is out of date.
    StaleObservation,
    /// A ResourceQuota rejected the object, with this message.
    QuotaExceeded(String),
    /// Validation, authorization or an admission policy rejected the object, with this message.
    Denied(String),
    /// The Managed Agents API rejected the credential, or the credential is unavailable.
    Unauthorized,
    /// The request may or may not have taken effect.
    Indeterminate { retry_after: Duration },
}

impl From<&agents_api::Error> for ActionFailure {
    fn from(error: &agents_api::Error) -> Self {
        if error.is_unauthorized() {
            Self::Unauthorized
        } else {
            Self::Indeterminate { retry_after: error.retry_after().unwrap_or_default() }
        }
    }
}

/// The state of the session's current turn, according to the Managed Agents API.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TurnState {
    /// The session is certainly terminated, archived or deleted.
    SessionEnded,
    /// The last turn has ended, or no turn has begun.
    Idle { since: Option<Timestamp> },
    /// The turn waits for a user's confirmation, or for a custom tool that the runner does not serve.
    AwaitingOthers,
    /// The model is generating, and no tool call is open.
    Generating,
    /// The turn has open tool calls that a runner would serve.
    AwaitingToolResults,
}

impl TurnState {
    pub fn is_idle(self) -> bool {
        matches!(self, Self::Idle { .. })
    }
}
