//! The tool server: `sandbox-runner serve-tools`.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use tokio::signal::unix::{SignalKind, signal};

use crate::connection::{CloseReason, ConnectionHandler};
use crate::custom::HttpClientFactory;
use crate::runtime::run_server;
use crate::socket::{connect_to_runner, open_stdin_socket};

/// Serves tool calls to the runner that listens at `socket`. If that is `None`, standard input must be a socket that is
/// connected to the runner.
///
/// Call it before any thread is started, because it may fork.
pub fn serve_tools(socket: Option<&Path>, build_http_client: HttpClientFactory) -> ExitCode {
    run_server("serve-tools", async |children, overflow_files| {
        let handler = ConnectionHandler { children, overflow_files, build_http_client };
        match socket {
            Some(socket) => serve_until_shutdown(socket, &handler).await,
            None => serve_parent_process(&handler).await,
        }
    })
}

async fn serve_parent_process(handler: &ConnectionHandler<'_>) -> io::Result<()> {
    // SIGTERM is handled and ignored: the runner decides when the tools stop.
    let _sigterm = signal(SignalKind::terminate())?;
    handler.serve(open_stdin_socket()?).await;
    Ok(())
}

/// Serves one runner after another, since the runner's container may be restarted.
async fn serve_until_shutdown(socket: &Path, handler: &ConnectionHandler<'_>) -> io::Result<()> {
    loop {
        // A new listener discards any SIGTERM that arrived while a runner was connected. A command may have sent it.
        let mut sigterm = signal(SignalKind::terminate())?;
        let stream = tokio::select! {
            stream = connect_to_runner(socket) => stream?,
            _ = sigterm.recv() => None,
        };
        let Some(stream) = stream else {
            return Ok(());
        };
        if handler.serve(stream).await == CloseReason::Shutdown {
            return Ok(());
        }
    }
}
