//! The `agents-simulator` command.

use std::net::SocketAddr;

use anyhow::Context;
use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

/// A simulator of the Managed Agents API. Prints its base URL once it is listening.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// Address to listen on; port 0 selects a free port. Any client that can connect has full control of the simulator.
    #[arg(long, default_value = "127.0.0.1:8787")]
    listen: SocketAddr,
}

// All state is behind one lock, so more threads would only add cross-thread wakeups to each request.
#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Args { listen } = Args::parse();
    let mut sigterm = signal(SignalKind::terminate())?;
    let mut sigint = signal(SignalKind::interrupt())?;
    let listener = TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    println!("http://{}", listener.local_addr()?);
    tokio::select! {
        result = agents_simulator::serve(listener) => result?,
        _ = sigterm.recv() => {}
        _ = sigint.recv() => {}
    }
    Ok(())
}
