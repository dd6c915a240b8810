//! Serves the tool calls of one session: follows its events, executes each call at most once, posts each result, and
//! exits when the session is idle or has ended. Work items and leases belong to [`crate::worker`].
//!
//! | Module | Responsibility |
//! |---|---|
//! | `runner` | the entry point, [`SessionRunner`] |
//! | `event_loop` | keeps the session state current, and reconnects |
//! | `dispatcher` | decides which calls start, and tracks them |
//! | `call_queue` | orders the calls that wait to start |
//! | `call_task` | executes one call |
//! | `result_sender` | posts one result |
//! | `idle_timer` | decides how long to stay with an inactive session |
//! | `journal` | records started calls on disk, for the next runner |
//! | `clean_exit` | records on disk that no open call has started |

mod audit;
mod call_queue;
mod call_task;
mod clean_exit;
mod dispatcher;
mod event_loop;
mod exit_reason;
mod idle_timer;
mod journal;
mod options;
mod request_timeout;
mod result_sender;
mod runner;
mod signals;
mod stream_timeout;

pub use audit::{AUDIT_TARGET, CallOutcome, CallRecord};
pub(crate) use clean_exit::CleanExitMarker;
pub(crate) use dispatcher::{PreparedRun, RunSummary};
pub use exit_reason::ExitReason;
pub(crate) use journal::{Journal, OpenCalls};
pub use options::SessionOptions;
pub use result_sender::Delivery;
pub use runner::SessionRunner;
pub(crate) use signals::RunSignals;
