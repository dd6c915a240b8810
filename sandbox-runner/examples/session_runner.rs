//! Executes one session's tool calls, without a work item or a lease, and prints the outcome of each.
//!
//! It needs `sandbox-runner` on `PATH`, and the variables `ANTHROPIC_SESSION_ID` and `ANTHROPIC_API_KEY`.

use std::env;

use sandbox_runner::agents_api::{Client, DEFAULT_BASE_URL, ExtraHeaders};
use sandbox_runner::{
    CancellationToken, Outcome, SessionOptions, SessionRunner, Shutdown, ToolContext, ToolOptions, Toolset,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let base_url = env::var("ANTHROPIC_BASE_URL").unwrap_or(DEFAULT_BASE_URL.into());
    let client = Client::new(&base_url, &env::var("ANTHROPIC_API_KEY")?.into())?;
    let client = client.with_extra_headers(ExtraHeaders::from_env()?);
    let session_id = env::var("ANTHROPIC_SESSION_ID")?;

    let session = client.session(&session_id).await?;
    let context = ToolContext::open(client.clone(), session, ToolOptions::default()).await?;
    let exit_reason = SessionRunner::new(client, session_id, SessionOptions::default())
        .on_call(|record| println!("{} -> {:?}", record.call.name, record.outcome))
        .run(Toolset::standard(context.clone()), CancellationToken::new())
        .await;
    let shutdown = match exit_reason.outcome {
        Outcome::Idle | Outcome::SessionOver => Shutdown::Clean,
        _ => Shutdown::Unclean,
    };
    for file in context.close(shutdown).await {
        eprintln!("not saved: {file}");
    }
    println!("{}", exit_reason.message);
    Ok(())
}
