//! Drains an environment's queue, handling one work item at a time.
//!
//! It needs `sandbox-runner` on `PATH`, and the variables `ANTHROPIC_ENVIRONMENT_ID` and `ANTHROPIC_ENVIRONMENT_KEY`.

use std::env;

use sandbox_runner::agents_api::{Client, DEFAULT_BASE_URL, ExtraHeaders};
use sandbox_runner::{CancellationToken, EnvironmentWorker, PollerOptions, WorkPoller, WorkerOptions};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let base_url = env::var("ANTHROPIC_BASE_URL").unwrap_or(DEFAULT_BASE_URL.into());
    let client = Client::new(&base_url, &env::var("ANTHROPIC_ENVIRONMENT_KEY")?.into())?;
    let client = client.with_extra_headers(ExtraHeaders::from_env()?);
    let worker = EnvironmentWorker::new(client.clone(), WorkerOptions::default())?;

    let options = PollerOptions { drain: true, ..PollerOptions::default() };
    let mut poller = WorkPoller::new(client, env::var("ANTHROPIC_ENVIRONMENT_ID")?, options);
    let cancel = CancellationToken::new();
    while let Some(claim) = poller.next(&cancel).await? {
        // A real worker would start a sandbox here instead, and pass it `claim.work.secret`.
        let finished = worker.handle_item(claim.work.into(), &cancel).await;
        println!("{:?}: {}", finished.ending.outcome, finished.ending.message);
    }
    Ok(())
}
