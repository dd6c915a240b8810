//! The task that runs one thread's `bash` calls: it starts and replaces the shell, and builds each result.

use std::future::pending;
use std::io;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tool_protocol::bash::{DEFAULT_TIMEOUT, ShellState, get_requested_timeout};
use tool_protocol::input::{InputError, ToolInput};
use tool_protocol::{CallResult, CallStatus, Reply, ThreadId, ToolOutput};

use super::shell::{Completion, Shell};
use super::snapshot::Snapshot;
use super::startup::{StartedShell, start_shell};
use crate::context::ExecutionContext;
use crate::limit_notes::append_limit_notes;
use crate::output::append_note;
use crate::process::exit_status::ExitStatus;

const SHELL_ENDED_NOTE: &str = "The shell has ended. The next command starts a new one.";

/// Why a command did not run. The model reads the message.
#[derive(Debug, thiserror::Error)]
enum BashError {
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("command must not contain a NUL character")]
    NulInCommand,
    #[error("cannot start a shell (the sandbox image needs /bin/bash): {0}")]
    Spawn(io::Error),
}

pub struct QueuedCall {
    pub input: Box<RawValue>,
    pub cancel: CancellationToken,
    pub result_sender: oneshot::Sender<CallResult>,
}

/// What the shell tasks of a session have in common.
#[derive(Clone)]
pub struct ShellSettings {
    pub context: ExecutionContext,
    pub max_timeout: Duration,
    /// Receives a [`Reply::ShellState`] for each change.
    pub state_sender: mpsc::UnboundedSender<Reply>,
}

struct BashInput<'a> {
    /// Empty if the field is absent.
    command: &'a str,
    restart: bool,
    timeout: Duration,
}

impl<'a> BashInput<'a> {
    fn parse(input: &'a ToolInput, max_timeout: Duration) -> Result<Self, BashError> {
        let command: &str = input.get_optional("command")?.unwrap_or_default();
        let restart = input.get_optional("restart")?.unwrap_or(false);
        let timeout = get_requested_timeout(input)?.unwrap_or(DEFAULT_TIMEOUT).min(max_timeout);
        if command.contains('\0') {
            return Err(BashError::NulInCommand);
        }
        Ok(Self { command, restart, timeout })
    }
}

struct RunningShell {
    shell: Shell,
    baseline: Snapshot,
    /// The latest state file and the state that it describes. Most commands change neither.
    latest: Option<(Vec<u8>, ShellState)>,
    /// A command has ended, and its state file is still to be read.
    has_unread_state: bool,
}

/// Why the wait for a command ended.
enum CommandOutcome {
    Completed(Completion),
    TimedOut,
    Cancelled,
}

pub struct ShellTask {
    settings: ShellSettings,
    thread_id: ThreadId,
    running: Option<RunningShell>,
    /// The main thread's first shell, which starts before its first call. Profile scripts run only at that call,
    /// because they can be slow, and only a call can be cancelled.
    unused_shell: Option<Shell>,
    /// What a new shell restores. It is `None` before the thread's first command, and after a restart.
    saved_state: Option<ShellState>,
}

impl ShellTask {
    pub fn new(settings: ShellSettings, thread_id: ThreadId, saved_state: Option<ShellState>) -> Self {
        Self { settings, thread_id, running: None, unused_shell: None, saved_state }
    }

    pub async fn run(mut self, mut calls: mpsc::UnboundedReceiver<QueuedCall>) {
        if self.thread_id.is_none() {
            // After an error, the first call tries again and reports it.
            self.unused_shell = Shell::start(&self.settings.context).await.ok();
        }
        loop {
            let call = tokio::select! {
                biased;
                call = calls.recv() => call,
                () = self.read_background_output() => continue,
            };
            let Some(call) = call else { return };
            let result = self.handle_call(&call.input, &call.cancel).await;
            let _ =
                call.result_sender.send(result.unwrap_or_else(|error| CallResult::failed(format!("bash: {error}"))));
            self.update_saved_state().await;
        }
    }

    async fn read_background_output(&mut self) {
        match &mut self.running {
            Some(running) => running.shell.read_background_output().await,
            None => pending().await,
        }
    }

    async fn handle_call(&mut self, input: &RawValue, cancel: &CancellationToken) -> Result<CallResult, BashError> {
        let input = ToolInput::parse(input)?;
        let input = BashInput::parse(&input, self.settings.max_timeout)?;
        if cancel.is_cancelled() {
            return Ok(CallResult::cancelled());
        }
        if input.restart {
            if let Some(mut running) = self.running.take() {
                running.shell.kill().await;
            }
            self.set_saved_state(None);
        }
        match input.command {
            "" if input.restart => Ok(ToolOutput::text("bash session restarted").into()),
            "" => Err(InputError::MissingField("command").into()),
            _ => self.run_command(&input, cancel).await,
        }
    }

    async fn run_command(
        &mut self,
        input: &BashInput<'_>,
        cancel: &CancellationToken,
    ) -> Result<CallResult, BashError> {
        let ShellSettings { context, max_timeout, .. } = &self.settings;
        let (mut running, startup_notes) = match self.running.take().filter(|running| !running.shell.has_exited()) {
            Some(running) => (running, Vec::new()),
            None => {
                let start = start_shell(context, self.unused_shell.take(), self.saved_state.as_ref());
                let Some(started) = cancel.run_until_cancelled(start).await else {
                    return Ok(CallResult::cancelled());
                };
                let StartedShell { shell, baseline, notes } = started.map_err(BashError::Spawn)?;
                (RunningShell { shell, baseline, latest: None, has_unread_state: false }, notes)
            }
        };
        let shell = &mut running.shell;
        let outcome = tokio::select! {
            biased;
            result = timeout(input.timeout, shell.run_command(input.command)) => {
                result.map_or(CommandOutcome::TimedOut, CommandOutcome::Completed)
            }
            () = cancel.cancelled() => CommandOutcome::Cancelled,
        };
        let mut text = shell.take_output();
        let is_shell_usable = match outcome {
            CommandOutcome::Completed(Completion::CommandExited(_)) => true,
            CommandOutcome::Completed(Completion::ShellExited(_)) => false,
            CommandOutcome::TimedOut | CommandOutcome::Cancelled => shell.interrupt_command().await.is_ok(),
        };

        let failure_note = outcome.describe_failure(input.timeout, *max_timeout);
        if let Some(note) = &failure_note {
            append_note(&mut text, note);
        }
        if let CommandOutcome::Completed(Completion::CommandExited(status) | Completion::ShellExited(status)) = outcome
        {
            append_limit_notes(&mut text, status, &context.workdir, &context.limits);
        }
        for note in startup_notes {
            append_note(&mut text, note);
        }
        if is_shell_usable {
            running.has_unread_state = true;
            self.running = Some(running);
        } else {
            append_note(&mut text, SHELL_ENDED_NOTE);
        }
        let output = if failure_note.is_some() { ToolOutput::error(text) } else { ToolOutput::text(text) };
        Ok(CallResult { output, status: outcome.to_call_status() })
    }

    /// Reads the state that the latest command left. It runs after the result is sent, so that it adds no latency.
    async fn update_saved_state(&mut self) {
        let Some(running) = self.running.as_mut().filter(|running| running.has_unread_state) else { return };
        running.has_unread_state = false;
        let Some(state_file) = running.shell.read_state_file().await else {
            self.running = None;
            return;
        };
        let mut state = match running.latest.take() {
            Some((latest_file, state)) if latest_file == state_file => state,
            _ => Snapshot::parse(&state_file).compare_with(&running.baseline),
        };
        state.has_background_processes = running.shell.has_background_processes();
        running.latest = Some((state_file, state.clone()));
        self.set_saved_state(Some(state));
    }

    fn set_saved_state(&mut self, state: Option<ShellState>) {
        if state != self.saved_state {
            let _ = self.settings.state_sender.send(Reply::ShellState(self.thread_id.clone(), state.clone()));
            self.saved_state = state;
        }
    }
}

impl CommandOutcome {
    /// Returns `None` if the command succeeded.
    fn describe_failure(&self, timeout: Duration, max_timeout: Duration) -> Option<String> {
        let (cause, advice) = match self {
            Self::Completed(Completion::CommandExited(status) | Completion::ShellExited(status)) => {
                return (*status != ExitStatus::SUCCESS).then(|| status.to_string());
            }
            Self::TimedOut => (
                format!("timed out after {}s", timeout.as_secs_f64()),
                format!(
                    ". timeout_ms can be at most {}; run a longer command in the background, with its output in a file",
                    max_timeout.as_millis()
                ),
            ),
            Self::Cancelled => ("was stopped, and may have done part or all of its work".into(), String::new()),
        };
        Some(format!("command {cause}; the processes it started were killed{advice}"))
    }

    fn to_call_status(&self) -> CallStatus {
        match self {
            Self::Completed(_) => CallStatus::Completed,
            Self::TimedOut => CallStatus::TimedOut,
            Self::Cancelled => CallStatus::Interrupted,
        }
    }
}
