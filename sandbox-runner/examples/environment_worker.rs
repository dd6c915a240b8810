//! Serves an environment with the built-in tools and one tool written in Rust.
//!
//! It needs `sandbox-runner` on `PATH`, and the variables `ANTHROPIC_ENVIRONMENT_ID` and `ANTHROPIC_ENVIRONMENT_KEY`.

use std::env;

use sandbox_runner::agents_api::{Client, DEFAULT_BASE_URL, ExtraHeaders, ToolOutput};
use sandbox_runner::{CancellationToken, EnvironmentWorker, PollerOptions, Toolset, WorkPoller, WorkerOptions};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let base_url = env::var("ANTHROPIC_BASE_URL").unwrap_or(DEFAULT_BASE_URL.into());
    let client = Client::new(&base_url, &env::var("ANTHROPIC_ENVIRONMENT_KEY")?.into())?;
    let client = client.with_extra_headers(ExtraHeaders::from_env()?);

    let worker = EnvironmentWorker::new(client.clone(), WorkerOptions::default())?;
    let worker = worker.with_tools(|context| {
        let session_id = context.session().id.clone();
        Toolset::standard(context)
            .with_tool("whoami", move |_input, _cancel| std::future::ready(ToolOutput::text(&session_id)))
    });

    let cancel = CancellationToken::new();
    let cancel_on_ctrl_c = cancel.clone();
    tokio::spawn(async move { tokio::signal::ctrl_c().await.map(|()| cancel_on_ctrl_c.cancel()) });

    let environment_id = env::var("ANTHROPIC_ENVIRONMENT_ID")?;
    let poller = WorkPoller::new(client, environment_id, PollerOptions::default());
    Ok(worker.run(poller, &cancel).await?)
}
