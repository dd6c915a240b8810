//! Starts a shell: sources the image's init file, and restores the state of the shell that it replaces.

use std::time::Duration;
use std::{env, io};

use runner_protocol::SHELL_INIT_VARIABLE;
use tokio::time::timeout;
use tool_protocol::bash::{MAX_STATE_BYTES, ShellState};

use super::shell::{Completion, Shell, quote_word};
use super::snapshot::Snapshot;
use crate::context::ExecutionContext;
use crate::process::exit_status::ExitStatus;

/// The timeout of the init file, and of restoring a state.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

const NEW_SHELL_NOTE: &str = "This is a new shell, because the previous one ended.";
const LOSS_NOTE: &str = "Functions, aliases and unexported variables are gone, and so are temporary files if the \
    sandbox was replaced.";

/// A shell that is ready for its first command.
pub struct StartedShell {
    pub shell: Shell,
    /// The shell's state before anything was restored.
    pub baseline: Snapshot,
    /// Messages for the agent, which belong in the first result.
    pub notes: Vec<String>,
}

/// Uses `unused_shell`, which has run no command, if it is still alive.
pub async fn start_shell(
    context: &ExecutionContext,
    unused_shell: Option<Shell>,
    saved_state: Option<&ShellState>,
) -> io::Result<StartedShell> {
    let mut started = start_initialized_shell(context, unused_shell).await?;
    let Some(state) = saved_state else { return Ok(started) };
    let note = match run_setup_command(&mut started.shell, &build_restore_command(state)).await {
        Some((status, _)) => describe_restored_state(state, status, context),
        None => {
            started = start_initialized_shell(context, None).await?;
            format!("{NEW_SHELL_NOTE} The old directory, variables and background processes are gone.")
        }
    };
    started.notes.push(note);
    Ok(started)
}

async fn start_initialized_shell(context: &ExecutionContext, unused_shell: Option<Shell>) -> io::Result<StartedShell> {
    let mut started = start_plain_shell(context, unused_shell).await?;
    let Ok(init_file) = env::var(SHELL_INIT_VARIABLE) else { return Ok(started) };
    let command = format!("[[ ! -r {0} ]] || \\builtin source {0}", quote_word(&init_file));
    match run_setup_command(&mut started.shell, &command).await {
        Some((_, state_file)) => started.baseline = Snapshot::parse(&state_file),
        None => {
            started = start_plain_shell(context, None).await?;
            started.notes.push(format!(
                "The profile scripts ended the shell or ran for more than {SETUP_TIMEOUT:?}, \
                 so it started without them."
            ));
        }
    }
    Ok(started)
}

async fn start_plain_shell(context: &ExecutionContext, unused_shell: Option<Shell>) -> io::Result<StartedShell> {
    let mut shell = match unused_shell.filter(|shell| !shell.has_exited()) {
        Some(shell) => shell,
        None => Shell::start(context).await?,
    };
    let state_file = shell.read_state_file().await.ok_or_else(|| io::Error::other("it exited or did not respond"))?;
    Ok(StartedShell { shell, baseline: Snapshot::parse(&state_file), notes: Vec::new() })
}

/// Returns the exit status and the state file, or `None` if the shell is no longer usable. The command's output becomes
/// part of the first result.
async fn run_setup_command(shell: &mut Shell, command: &str) -> Option<(ExitStatus, Vec<u8>)> {
    match timeout(SETUP_TIMEOUT, shell.run_command(command)).await {
        Ok(Completion::CommandExited(status)) => Some((status, shell.read_state_file().await?)),
        Ok(Completion::ShellExited(_)) | Err(_) => None,
    }
}

/// The command fails only if the directory cannot be entered.
fn build_restore_command(state: &ShellState) -> String {
    let variables = quote_word(&state.variable_commands.join("\n"));
    let directory = quote_word(state.directory.as_deref().unwrap_or("."));
    format!("\\builtin eval {variables} 2>/dev/null\n\\builtin cd -- {directory} >/dev/null 2>&1")
}

fn describe_restored_state(state: &ShellState, status: ExitStatus, context: &ExecutionContext) -> String {
    let workdir = context.workdir.display();
    let directory = match &state.directory {
        Some(directory) if status == ExitStatus::SUCCESS => format!("The new shell starts in {directory} again"),
        Some(directory) => format!("{directory} no longer exists, so the new shell starts in {workdir}"),
        None => format!("The new shell starts in {workdir}"),
    };
    let variables = if state.has_omitted_variables {
        format!("with the exported variables that fit in {MAX_STATE_BYTES} bytes")
    } else {
        "with the same exported variables".to_owned()
    };
    let processes = if state.has_background_processes {
        " Background processes ended with it: restart those that you need."
    } else {
        ""
    };
    format!("{NEW_SHELL_NOTE}{processes} {directory}, {variables}. {LOSS_NOTE}")
}
