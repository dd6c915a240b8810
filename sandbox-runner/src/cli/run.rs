//! `sandbox-runner run`: serves one work item that is already claimed.

use std::process::ExitCode;

use agents_api::Client;
use runner_protocol::{Outcome, RunnerConfig};
use tokio_util::sync::CancellationToken;

use super::args::RunArgs;
use super::options::{ItemSource, RunOptions, SupervisorOptions, parse_runner_config};
use super::supervised::{SupervisorLink, receive_assignment};
use crate::session::ExitReason;
use crate::tool_client::ToolClient;
use crate::worker::{EnvironmentWorker, Finished, RunMode};

pub async fn execute_run(args: &RunArgs, cancel: &CancellationToken) -> anyhow::Result<ExitCode> {
    let config = parse_runner_config(&args.supervisor)?;
    let supervisor_options = SupervisorOptions::new(&args.supervisor, config.as_ref());
    let mut supervisor = SupervisorLink::new(&supervisor_options);
    if let Some(report) = supervisor.read_previous_report() {
        supervisor.finish_run(report).await?;
        return Ok(ExitCode::SUCCESS);
    }

    let finished = serve_item(args, config.as_ref(), &mut supervisor, cancel).await.unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        Finished::unserved(ExitReason::failed(format!("{error:#}")))
    });
    let exit_code = match supervisor_options.mode {
        RunMode::Standalone if finished.ending.is_error => ExitCode::FAILURE,
        // A supervisor reads the outcome from the report, and would treat a non-zero exit code as a crash.
        RunMode::Standalone | RunMode::Supervised => ExitCode::SUCCESS,
    };
    supervisor.finish_run(finished.into_report()).await?;
    Ok(exit_code)
}

async fn serve_item(
    args: &RunArgs,
    config: Option<&RunnerConfig>,
    supervisor: &mut SupervisorLink<'_>,
    cancel: &CancellationToken,
) -> anyhow::Result<Finished> {
    let mut supervision = supervisor.start_services()?;
    let options = RunOptions::new(args, config)?;
    if supervision.external_tool_client.is_none() {
        supervision.early_tool_client = Some(ToolClient::spawn(&options.worker.tools.tool_server));
    }
    let client = Client::new(&options.base_url, &options.credential)?.with_extra_headers(options.extra_headers);
    let mut worker = EnvironmentWorker::new(client, options.worker)?;

    let item = match options.item_source {
        ItemSource::Flags(item) => item,
        ItemSource::AssignmentFile(path) => {
            let assignment = receive_assignment(&path, &mut supervision, &mut worker);
            let Some(item) = cancel.run_until_cancelled(assignment).await else {
                let exit_reason = ExitReason::new(Outcome::Cancelled, "the run was cancelled before any assignment");
                return Ok(Finished { clean: true, ..Finished::unserved(exit_reason) });
            };
            item?
        }
    };
    supervisor.mark_as_serving()?;
    Ok(worker.handle_item_with(item, supervision, cancel).await)
}
