//! Prepares a session's tools before its first call and closes them after its last, with the hooks in between.

use std::sync::Arc;

use runner_protocol::{Outcome, Problem, ProblemReason};

use super::supervision::{RunMode, Supervision};
use crate::hooks::{HookClient, HookFailure, SetupMarker};
use crate::memory::Shutdown;
use crate::session::ExitReason;
use crate::toolset::{SetupError, ToolContext};

/// The credential with which a work item's requests are made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CredentialKind {
    /// The token from the work secret, which memory stores require.
    SessionsToken,
    /// The worker's own credential.
    EnvironmentKey,
}

enum PreparationState {
    /// The preparation is in progress, was cancelled, or stopped at the precondition.
    Incomplete,
    SetupHookFailed(HookFailure),
    /// The precondition and the setup hook passed, so the `afterRun` hook is due.
    Complete,
}

/// A [`ToolContext`] that can be closed at any point of its preparation.
pub(super) struct ToolLifecycle {
    context: Arc<ToolContext>,
    state: PreparationState,
}

impl ToolLifecycle {
    pub fn new(context: Arc<ToolContext>) -> Self {
        Self { context, state: PreparationState::Incomplete }
    }

    /// Fails only if the precondition fails. Any other failure is recorded in the context, and answers each call.
    pub async fn prepare_tools(
        &mut self,
        supervision: &mut Supervision,
        credential_kind: CredentialKind,
    ) -> Result<(), ExitReason> {
        if supervision.mode == RunMode::Supervised {
            self.set_up_workspace(supervision).await?;
        }
        let context = &self.context;
        if credential_kind == CredentialKind::EnvironmentKey {
            context.disable_memory_stores();
        }
        let download = async {
            if context.setup_error().is_none() {
                context.download_resources().await;
            }
            Ok(())
        };
        let configure = async {
            supervision.wait_for_precondition().await?;
            context.configure_tool_server().await;
            Ok::<_, ExitReason>(())
        };
        tokio::try_join!(download, configure)?;
        if matches!(self.state, PreparationState::Incomplete) {
            self.state = PreparationState::Complete;
        }
        Ok(())
    }

    /// Terminates the agent's processes, uploads memory and runs the `afterRun` hook, in that order.
    ///
    /// Returns the run's problems, and appends setup and memory failures to `exit_reason`'s message.
    pub async fn close_tools(self, hook_client: Option<&HookClient>, exit_reason: &mut ExitReason) -> Vec<Problem> {
        let Self { context, state } = self;
        let mut problems = context.list_problems();
        let shutdown = match exit_reason.outcome {
            Outcome::Idle | Outcome::SessionOver => Shutdown::Clean,
            _ => Shutdown::Unclean,
        };
        let unsaved_files = context.close(shutdown).await;

        if let Some(error) = context.setup_error() {
            exit_reason.is_error = true;
            exit_reason.message += &format!("; no tool could run: {error}");
            problems.push(match &state {
                PreparationState::SetupHookFailed(failure) => {
                    build_hook_problem(ProblemReason::SetupHookFailed, failure)
                }
                _ => Problem { reason: ProblemReason::ToolsUnavailable, message: error.to_string() },
            });
        }
        if let Some(first_file) = unsaved_files.first() {
            let message =
                format!("{} memory file(s) are kept but not saved, such as {first_file}", unsaved_files.len());
            exit_reason.message += &format!("; {message}");
            problems.push(Problem { reason: ProblemReason::MemoryNotSaved, message });
        }
        if let (Some(hook_client), PreparationState::Complete) = (hook_client, state)
            && let Err(failure) =
                hook_client.run_after_run_hook(context.session(), context.workdir(), exit_reason.outcome).await
        {
            tracing::error!("{}", failure.message);
            problems.push(build_hook_problem(ProblemReason::AfterRunHookFailed, &failure));
        }
        problems
    }

    /// Runs the setup hook, once for each workspace. It precedes the skills and the MCP servers, so that the hook finds
    /// an empty workspace and can supply files for them.
    async fn set_up_workspace(&mut self, supervision: &mut Supervision) -> Result<(), ExitReason> {
        let context = &self.context;
        let marker = SetupMarker::new(context.state_dir(), &context.session().id);
        if marker.exists() {
            return Ok(());
        }
        // Without a hook the precondition is awaited later, concurrently with the downloads.
        if supervision.hook_client.is_some() {
            supervision.wait_for_precondition().await?;
        }
        let Some(hook_client) = &supervision.hook_client else {
            // The marker prevents a hook that is declared later from running in a workspace with the agent's files.
            let _ = marker.create();
            return Ok(());
        };
        if let Err(failure) = hook_client.run_setup_hook(context.session(), context.workdir(), &marker).await {
            context.record_setup_error(SetupError::SetupHook { message: failure.message.clone() });
            self.state = PreparationState::SetupHookFailed(failure);
        }
        Ok(())
    }
}

fn build_hook_problem(reason: ProblemReason, HookFailure { message, output_tail }: &HookFailure) -> Problem {
    let message = if output_tail.is_empty() { message.clone() } else { format!("{message}: {output_tail}") };
    Problem { reason, message }
}
