//! What a supervisor, such as the operator, adds to a run.

use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::hooks::HookClient;
use crate::session::{ExitReason, OpenCalls};
use crate::tool_client::ToolClient;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum RunMode {
    /// The runner is the work item's only holder.
    #[default]
    Standalone,
    /// A supervisor holds the lease until the runner takes it over, and takes it back if the run ends in mid-turn.
    Supervised,
}

/// The supervisor's inputs to a run. The default is a standalone run.
#[derive(Default)]
pub(crate) struct Supervision {
    pub mode: RunMode,
    /// The client of a tool server that is not a child process, and so cannot be started again after its shutdown.
    pub external_tool_client: Option<ToolClient>,
    /// The client of a child process that was started ahead of the run.
    pub early_tool_client: Option<ToolClient>,
    /// A check that must pass before any of the user's programs starts.
    pub precondition: Option<BoxFuture<'static, Result<(), ExitReason>>>,
    pub hook_client: Option<HookClient>,
    /// Whether an earlier runner may have started the calls that are open.
    pub open_calls: OpenCalls,
    /// A message for the agent, which is appended to the first tool result.
    pub notice: Option<String>,
    /// Cancelled when the run should exit as soon as the turn ends.
    pub release: CancellationToken,
}

impl Supervision {
    /// Waits for the precondition. Later calls return immediately.
    pub(super) async fn wait_for_precondition(&mut self) -> Result<(), ExitReason> {
        match self.precondition.take() {
            Some(precondition) => precondition.await,
            None => Ok(()),
        }
    }
}
