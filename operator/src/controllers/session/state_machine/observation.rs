//! The inputs of the state machine.

use std::time::Duration;

use super::snapshot::Snapshot;
use crate::{clock::Now, crd::StatusReason};

/// Everything that a decision may depend on, apart from the state machine's own state.
pub struct Observation<'a> {
    pub now: Now,
    pub snapshot: &'a Snapshot,
    /// `None` while the `SelfHostedEnvironment` is deleted.
    pub policy: Option<&'a SessionPolicy>,
    pub is_leader: bool,
    /// The caller holds the run's session token.
    pub has_token: bool,
    /// A session in `WaitingForSlot` may proceed without exceeding `spec.maxSessions`.
    pub has_slot: bool,
    /// Queued work needs this session's slot, so its runner should exit as soon as the session is idle.
    pub release_requested: bool,
}

/// The settings and the state of the session's environment that decisions depend on.
#[derive(Clone, Debug, PartialEq)]
pub struct SessionPolicy {
    /// Only an environment with ephemeral workspaces can share its queue with workers outside this operator.
    pub has_persistent_workspace: bool,
    pub has_environment_key: bool,
    /// The hash of the current Pod template. `None` while no Pod may be created.
    pub template_hash: Option<String>,
    pub max_sessions: u32,
    pub start_deadline: Duration,
    pub max_run_duration: Option<Duration>,
    pub retention: Duration,
    pub idle_retention: Option<Duration>,
}

/// A polled work item that has not been acked.
#[derive(Clone, Debug)]
pub struct WorkOffer {
    pub work_id: String,
    pub base_url: String,
    pub has_work_secret: bool,
    /// An unused name for the run's Pod and Secret, and for the PVC if the session has none.
    pub object_name: String,
    /// The profile that the session selects, or the reason why its selection is invalid.
    pub profile: Result<String, StatusReason>,
    /// A warm Pod that is reserved for this work item. Its Secret and its PVC have the same name.
    pub warm_pod: Option<String>,
}

impl WorkOffer {
    /// Whether `other` can be another delivery of this work item.
    pub(super) fn is_same_item(&self, other: &Self) -> bool {
        (&self.work_id, &self.base_url, self.has_work_secret)
            == (&other.work_id, &other.base_url, other.has_work_secret)
    }
}

/// A work item that no worker serves and that the API does not offer again.
#[derive(Clone, Debug)]
pub struct StrandedWorkItem {
    /// `Stopped` if the item's lease may have expired during a turn.
    pub state: agents_api::WorkState,
    pub work_id: String,
    pub base_url: String,
}
