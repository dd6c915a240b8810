//! Executes the state machine's actions against Kubernetes and the Managed Agents API.
//!
//! Start with `SessionTask::reconcile` in `task`, which observes, decides, executes and applies the result.

mod api_calls;
mod controller;
mod environment_source;
mod error;
mod kubernetes_requests;
mod message;
mod reporting;
mod session_queries;
mod task;

pub use controller::SessionController;
pub use environment_source::{EnvironmentSource, ResolvedEnvironment};
pub use message::{PolledWorkItem, SessionMessage};
pub use session_queries::{get_turn_state, has_session_ended};
