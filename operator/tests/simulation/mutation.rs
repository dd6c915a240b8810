//! Deliberate bugs in the operator. Each must cause a violation, which shows that the invariant checks work.

use sandbox_operator::{
    controllers::session::state_machine::{Action, Snapshot},
    crd::WorkspaceState,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mutation {
    /// Always stores `status.openCallsMayHaveStarted` as false.
    ClearOpenCallsFlag,
    /// Assumes that a Pod without an object has no running runner.
    SkipRetirementOfMissingPod,
    /// Does not post the error results of a failing run.
    SkipErrorResults,
    /// Deletes no session's Secret.
    SkipSecretDeletion,
    /// Always stores `status.workspace` as `Unused`.
    MarkWorkspaceUnused,
    /// Leaves a `SandboxSession` without a status out of the cache.
    IgnoreSessionWithoutStatus,
    /// Treats each delivery of a work item as a new item.
    RestartClaimOnRedelivery,
    /// Does not recover a work item that a delayed ack has dequeued.
    IgnoreStrandedItem,
}

impl Mutation {
    /// Applies a mutation that changes a decision. The others take effect where a request is executed.
    pub fn mutate_action(self, action: &mut Action, snapshot: &Snapshot) {
        let Action::UpdateStatus(update) = action else { return };
        match self {
            Self::ClearOpenCallsFlag => update.status.open_calls_may_have_started = false,
            Self::SkipRetirementOfMissingPod if snapshot.pod.as_ref().is_none_or(|pod| pod.is_deleted()) => {
                update.status.retiring = None;
            }
            Self::MarkWorkspaceUnused => update.status.workspace = WorkspaceState::Unused,
            _ => {}
        }
    }
}
