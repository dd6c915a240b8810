//! A worker for Anthropic's self-hosted Managed Agents environments.
//!
//! The model runs at Anthropic, and its tool calls execute on your machine. When a session starts a turn, the API puts
//! a *work item* in the environment's queue. A worker polls the queue, acks the work item, holds its *lease* with
//! heartbeats, executes the session's tool calls, and stops the work item when the session is idle.
//!
//! # Three levels
//!
//! | Level | Type | Responsibility |
//! |---|---|---|
//! | Environment | [`EnvironmentWorker`] | holds each lease, serves each session, and stops each work item |
//! | Queue | [`WorkPoller`] | polls and acks, and returns each work item as a [`Claim`] |
//! | Session | [`SessionRunner`] | executes one session's tool calls, without a work item or a lease |
//!
//! A [`Toolset`] holds the tools of one session. Its built-in tools come from a [`ToolContext`], which owns the
//! session's workdir, skills and memory stores. They execute in a child process that receives no credential, so the
//! `sandbox-runner` program must be on `PATH` or be named in [`ToolOptions::tool_server`].
//!
//! The crate needs Linux and a tokio runtime. The typed API client is re-exported as [`agents_api`].
//!
//! # Example
//!
//! This program serves an environment with the built-in tools and one tool written in Rust:
//!
//! ```no_run
//! use std::env;
//!
//! use sandbox_runner::agents_api::{Client, DEFAULT_BASE_URL, ToolOutput};
//! use sandbox_runner::{CancellationToken, EnvironmentWorker, PollerOptions, Toolset, WorkPoller, WorkerOptions};
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let client = Client::new(DEFAULT_BASE_URL, &env::var("ANTHROPIC_ENVIRONMENT_KEY")?.into())?;
//!     let worker = EnvironmentWorker::new(client.clone(), WorkerOptions::default())?.with_tools(|context| {
//!         Toolset::standard(context).with_tool("ping", |_input, _cancel| async { ToolOutput::text("pong") })
//!     });
//!     let poller = WorkPoller::new(client, env::var("ANTHROPIC_ENVIRONMENT_ID")?, PollerOptions::default());
//!     worker.run(poller, &CancellationToken::new()).await?;
//!     Ok(())
//! }
//! ```
//!
//! # Errors and cancellation
//!
//! Setting up tools fails with a [`SetupError`], and a request fails with an [`agents_api::Error`]. A run itself does
//! not fail: it returns an [`ExitReason`], whose [`Outcome`] says why it ended.
//!
//! To shut down, cancel the [`CancellationToken`] and await the future. Dropping the future skips the last tool
//! results, the memory upload and the stop of the work item.

#![deny(missing_docs)]

mod cli;
mod fs;
mod hooks;
mod memory;
mod poller;
mod retry;
mod session;
mod skills;
mod tool_client;
mod toolset;
mod worker;

pub use agents_api;
#[doc(hidden)]
pub use cli::run_cli;
pub use memory::{
    InvalidMemoryFile, MountError, MountLifetime, Shutdown, UnavailableStore, UnsavedFile, UnsavedReason,
};
pub use poller::{AckState, Claim, PollerOptions, WorkPoller};
pub use runner_protocol::{ConfigError, CustomTools, Outcome, Problem, ProblemReason, ResourceLimits, SyncDeletions};
pub use session::{AUDIT_TARGET, CallOutcome, CallRecord, Delivery, ExitReason, SessionOptions, SessionRunner};
pub use tokio_util::sync::CancellationToken;
pub use tool_client::ToolClientError;
pub use toolset::{SetupError, ToolContext, ToolOptions, Toolset};
pub use worker::{EnvironmentWorker, Finished, WorkItem, WorkerOptions};
