//! `poll --on-work`: runs a program of the user's for each session.
//!
//! The poller sends no heartbeat, because the worker that the program starts expects a lease that nobody has held.

use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, io};

use agents_api::Work;
use anyhow::{Context, bail};
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use secrecy::ExposeSecret;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::process::EnvironmentVariables;
use crate::poller::{AckState, Claim, WorkPoller};

/// The time between SIGTERM and SIGKILL.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// Whether a work item is stopped when its program exits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AutoStop {
    Enabled,
    /// For a program that leaves its worker running in the background.
    Disabled,
}

pub struct ProgramLauncher {
    program: PathBuf,
    variables: EnvironmentVariables,
    auto_stop: AutoStop,
    /// The first failure to run the program. It ends the polling, which would otherwise claim and stop every work item.
    launch_error: OnceLock<io::Error>,
}

impl ProgramLauncher {
    /// Fails if `program` is not executable, so that no work item is claimed for it.
    pub fn new(program: &Path, variables: EnvironmentVariables, auto_stop: AutoStop) -> anyhow::Result<Self> {
        let program =
            find_executable(program).with_context(|| format!("--on-work {program:?} is not an executable file"))?;
        Ok(Self { program, variables, auto_stop, launch_error: OnceLock::new() })
    }

    pub async fn run(self, poller: WorkPoller, cancel: &CancellationToken) -> anyhow::Result<()> {
        let launcher = Arc::new(self);
        let stop_polling = cancel.child_token();
        let handler = |claim| {
            let (launcher, cancel, stop_polling) = (launcher.clone(), cancel.clone(), stop_polling.clone());
            async move { launcher.handle_claim(claim, &cancel, &stop_polling).await }
        };
        poller.for_each(&stop_polling, handler).await.context("cannot poll the work queue")?;
        if let Some(error) = launcher.launch_error.get() {
            bail!("cannot run --on-work {:?}: {error}", launcher.program);
        }
        Ok(())
    }

    async fn handle_claim(&self, claim: Claim, cancel: &CancellationToken, stop_polling: &CancellationToken) {
        let work_id = &claim.work.id;
        if let Some(session_id) = claim.work.session_id() {
            match self.run_program(&claim.work, session_id, cancel).await {
                Ok(status) => {
                    tracing::info!(work_id, %status, "the --on-work program exited");
                    if self.auto_stop == AutoStop::Disabled {
                        return;
                    }
                }
                Err(error) => {
                    self.launch_error.get_or_init(|| error);
                    stop_polling.cancel();
                }
            }
            if claim.ack_state == AckState::Unconfirmed {
                tracing::warn!(
                    work_id,
                    "not stopping the work item: its ack is unconfirmed, so another worker may have it"
                );
                return;
            }
        }
        if let Err(error) = claim.stop().await {
            tracing::error!(work_id, %error, "cannot stop the work item");
        }
    }

    async fn run_program(&self, work: &Work, session_id: &str, cancel: &CancellationToken) -> io::Result<ExitStatus> {
        let mut child = Command::new(&self.program)
            .envs(self.variables.iter().map(|(name, value)| (name, value)))
            .env("ANTHROPIC_ENVIRONMENT_ID", &work.environment_id)
            .env("ANTHROPIC_WORK_ID", &work.id)
            .env("ANTHROPIC_SESSION_ID", session_id)
            // An inherited work secret would belong to another work item.
            .env_remove("ANTHROPIC_WORK_SECRET")
            .env_remove("ANTHROPIC_WORK_SECRET_FILE")
            .stdin(Stdio::piped())
            .stdout(io::stderr())
            .spawn()?;
        let (mut stdin, work_json) = (child.stdin.take().expect("stdin is piped"), work.raw_json.clone());
        // A separate task, because the write blocks if the program does not read its stdin.
        let write_stdin = async move { stdin.write_all(work_json.expose_secret().as_bytes()).await };
        let _stdin_task = AbortOnDropHandle::new(tokio::spawn(write_stdin));

        match cancel.run_until_cancelled(child.wait()).await {
            Some(status) => status,
            None => terminate_child(child).await,
        }
    }
}

async fn terminate_child(mut child: Child) -> io::Result<ExitStatus> {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
        let _ = kill_process(pid, Signal::TERM);
    }
    if tokio::time::timeout(TERMINATION_GRACE_PERIOD, child.wait()).await.is_err() {
        child.start_kill()?;
    }
    child.wait().await
}

/// Resolves `program` as a shell does: a name with a slash is a path, and any other name is searched for on `PATH`.
fn find_executable(program: &Path) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Some(program.to_owned()).filter(is_executable);
    }
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(program)).find(is_executable)
}
