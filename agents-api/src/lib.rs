//! Typed client for the worker side of the Managed Agents API.
//!
//! - [`Client`] has one method per endpoint. Each method makes one attempt; [`retry_until`] and [`retry_while`] repeat
//!   an attempt that failed with a transient [`Error`].
//! - [`Lease`] schedules the heartbeats of a work item and interprets their responses.
//! - [`SessionState`] folds a session's events into its open tool calls and the state of its turn.
//!
//! `Lease` and `SessionState` do no I/O and read no clock, so the operator, the runner and their tests share them.
//!
//! ```no_run
//! use agents_api::{Client, DEFAULT_BASE_URL};
//!
//! # async fn print_open_calls(api_key: String, session_id: &str) -> agents_api::Result<()> {
//! let client = Client::new(DEFAULT_BASE_URL, &api_key.into())?;
//! let state = client.get_session_state(session_id).await?;
//! for call in state.open_calls() {
//!     println!("{} {}", call.name, call.input);
//! }
//! # Ok(())
//! # }
//! ```

#![deny(missing_docs)]

mod backoff;
mod body;
mod client;
mod content;
mod content_filter;
mod endpoints;
mod error;
mod event;
mod event_page;
mod extra_headers;
mod lease;
mod page;
mod pending_calls;
mod retry;
mod serde_helpers;
mod session_state;
pub mod sse;
mod tls;

pub use backoff::{Backoff, next_check_offset};
pub use client::{Client, DEFAULT_BASE_URL};
pub use content::{Block, Citations, Source, ToolOutput};
pub use endpoints::history::{EventQuery, Order};
pub use endpoints::memory::{Memory, MemoryView};
pub use endpoints::session::{Access, MemoryStore, Session, SessionStatus, SkillRef, UnsupportedResource};
pub use endpoints::skill::{Download, SkillVersion};
pub use endpoints::stream::EventStream;
pub use endpoints::work::{
    Heartbeat, PollOptions, QueueStats, StopMode, Work, WorkData, WorkState, parse_sessions_token,
};
pub use error::{ApiError, Error, Result};
pub use event::{BUILTIN_TOOLS, ConfirmationResult, Event, EventKind, Permission, StopReason, ToolCall, ToolKind};
pub use extra_headers::{CUSTOM_HEADERS_VARIABLE, ExtraHeaders, WORKSPACE_ID_VARIABLE};
pub use lease::{DEFAULT_TTL, HeartbeatOutcome, Lease, NO_HEARTBEAT};
pub use page::Page;
pub use retry::{AsRequestError, retry_until, retry_while};
pub use session_state::{ConcurrencyKey, SessionState, ToolConcurrency, TurnState};
pub use tls::{EXTRA_CA_VARIABLE, build_http_client};
