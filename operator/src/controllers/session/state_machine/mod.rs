//! Decides the next action for one session. Nothing here does I/O, reads a clock or takes a lock.
//!
//! [`StateMachine::decide`] maps an [`Observation`] to an [`Action`]. The caller executes the action and passes its
//! [`ActionResult`] to [`StateMachine::apply_result`]. The machine's in-memory state may be lost at any step, because
//! the `SandboxSession` and the work item's lease are enough for the next leader to continue.
//!
//! | Module | Decides |
//! |---|---|
//! | `machine` | the priority of the rules below, and when the operator heartbeats |
//! | `recovery` | how a lost or invalid status is rebuilt, and how a PVC is linked to its session |
//! | `run_start` | how a polled work item becomes a run |
//! | `provision` | when the run's PVC, Secret and Pod are created |
//! | `supervision` | when the run's Pod counts as running, and when it is replaced or the run fails |
//! | `pod_termination` | when a retiring Pod's runner has certainly exited, and what its exit means |
//! | `shutdown` | whether a run is really over, and how a failed run answers tool calls |
//! | [`retention`] | when the PVC and the `SandboxSession` of a session without a run are deleted |
//! | `results` | how each action's result changes the in-memory state |

mod action;
mod lease_watch;
mod machine;
mod observation;
mod pod_termination;
mod provision;
mod recovery;
mod results;
pub mod retention;
mod run_start;
mod shutdown;
mod snapshot;
mod status;
mod supervision;
#[cfg(test)]
mod tests;
mod token_cache;

pub use action::{
    Action, ActionFailure, ActionResult, ApiCall, Credential, PodDeleteMode, StatusUpdate, Transition, TurnState,
};
pub use machine::{OfferDisposition, StateMachine};
pub use observation::{Observation, SessionPolicy, StrandedWorkItem, WorkOffer};
pub use results::ActionTiming;
pub use snapshot::{PvcState, SessionObject, Snapshot, list_secrets_to_refresh};
pub use token_cache::TokenCache;
