//! Runs the user's hooks: commands that prepare a workspace, and that export results from it.
//!
//! A hook may hold credentials that the agent must not read, so the hook server runs it in a separate container.
//! That server connects to the [`HookClient`], which tells it when to run each hook.

mod client;
mod setup_marker;

pub use client::HookClient;
pub use setup_marker::SetupMarker;
pub use tool_protocol::hooks::HookFailure;
