//! Manages each session from its first work item to the deletion of its workspace.
//!
//! | Module | Job |
//! |---|---|
//! | [`state_machine`] | Decides the next action from a snapshot and the time. It is pure |
//! | `reconciler` | Runs one task for each active session, which executes those actions |
//!
//! This controller does not use kube-runtime's `Controller`, which only reconciles stored objects. A session's task
//! starts before its `SandboxSession` exists, and must finish the run if that object is deleted.

mod reconciler;
pub mod state_machine;

pub use reconciler::{
    EnvironmentSource, PolledWorkItem, ResolvedEnvironment, SessionController, SessionMessage, get_turn_state,
    has_session_ended,
};
pub use state_machine::{SessionPolicy, StrandedWorkItem, TurnState, WorkOffer, retention};
