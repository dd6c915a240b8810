//! Serves an environment's work items: holds each lease, serves the session, and stops the work item.
//!
//! | Module | Responsibility |
//! |---|---|
//! | `environment_worker` | the entry point, [`EnvironmentWorker`] |
//! | `item_run` | one work item, from its first heartbeat to its stop |
//! | `heartbeat` | the task that holds the lease |
//! | `lifecycle` | prepares and closes the session's tools, and runs the hooks |
//! | `supervision` | what a supervisor adds to a run |
//! | `finished` | the result of a run |

mod environment_worker;
mod finished;
mod heartbeat;
mod item_run;
mod lifecycle;
mod options;
mod supervision;
mod work_item;

pub use environment_worker::EnvironmentWorker;
pub use finished::Finished;
pub use options::WorkerOptions;
pub(crate) use supervision::{RunMode, Supervision};
pub use work_item::WorkItem;
