//! `sandbox-runner poll`: claims work items from the queue and serves them.

use std::process::ExitCode;

use agents_api::{Client, WORKSPACE_ID_VARIABLE};
use anyhow::Context;
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;

use super::args::PollArgs;
use super::on_work::ProgramLauncher;
use super::options::{PollCommandOptions, WorkHandler};
use super::process::EnvironmentVariables;
use crate::poller::WorkPoller;
use crate::worker::EnvironmentWorker;

/// `hidden_variables` are the credentials that were overwritten in this process's environment. An `--on-work` program
/// inherits their original values.
pub async fn execute_poll(
    args: &PollArgs,
    hidden_variables: EnvironmentVariables,
    cancel: &CancellationToken,
) -> anyhow::Result<ExitCode> {
    let options = PollCommandOptions::new(args)?;
    let client = Client::new(&options.base_url, &options.environment_key)?.with_extra_headers(options.extra_headers);
    let poller = WorkPoller::new(client.clone(), &options.environment_id, options.poller);
    tracing::info!(environment_id = options.environment_id, "polling");

    match options.handler {
        WorkHandler::InProcess(worker_options) => {
            let worker = EnvironmentWorker::new(client, *worker_options)?;
            worker.run(poller, cancel).await.context("cannot poll the work queue")?;
        }
        WorkHandler::Program { path, auto_stop } => {
            let mut variables = hidden_variables;
            variables.push(("ANTHROPIC_ENVIRONMENT_KEY".into(), options.environment_key.expose_secret().trim().into()));
            variables.push(("ANTHROPIC_BASE_URL".into(), options.base_url.into()));
            variables.extend(args.common.workspace_id.iter().map(|id| (WORKSPACE_ID_VARIABLE.into(), id.into())));
            ProgramLauncher::new(&path, variables, auto_stop)?.run(poller, cancel).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
