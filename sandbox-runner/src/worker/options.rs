//! The options of a worker.

use crate::session::SessionOptions;
use crate::toolset::ToolOptions;

/// The options that an [`EnvironmentWorker`](crate::EnvironmentWorker) applies to every session.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    /// The timeouts and limits of each session.
    pub session: SessionOptions,
    /// Where the tools work, and what they may access.
    pub tools: ToolOptions,
}
