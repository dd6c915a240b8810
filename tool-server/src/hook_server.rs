//! The hook server: `sandbox-runner serve-hooks`.

use std::cell::RefCell;
use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use futures::StreamExt;
use runner_protocol::{Hook, HooksConfig};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;
use tokio_util::codec::FramedRead;
use tool_protocol::framing::{FrameDecoder, encode_frame};
use tool_protocol::hooks::{HookFailure, HookKind, HookReply, HookRequest};

use crate::process::children::{ChildRegistry, PipedChild};
use crate::process::exit_status::ExitStatus;
use crate::runtime::run_server;
use crate::socket::connect_to_runner;

/// How much of a failed hook's output is sent to the runner. This process's log has all of it.
const OUTPUT_TAIL_BYTES: usize = 300;

/// Runs hooks for the runner that listens at `socket`, until that runner is done.
///
/// Call it before any thread is started, because it may fork.
pub fn serve_hooks(socket: &Path) -> ExitCode {
    run_server("serve-hooks", async |children, _| {
        let mut sigterm = signal(SignalKind::terminate())?;
        loop {
            tokio::select! {
                stream = connect_to_runner(socket) => match stream? {
                    Some(stream) => serve_connection(stream, children).await,
                    None => return Ok(()),
                },
                _ = sigterm.recv() => break,
            }
        }
        // SIGTERM ends only the wait for a runner. One that is still listening may need its afterRun hook.
        while let Ok(stream) = UnixStream::connect(socket).await {
            serve_connection(stream, children).await;
        }
        Ok(())
    })
}

async fn serve_connection(stream: UnixStream, children: &ChildRegistry) {
    // An error means that the runner has disconnected.
    let _ = handle_request(stream, children).await;
    children.kill_all();
}

async fn handle_request(mut stream: UnixStream, children: &ChildRegistry) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut requests = FramedRead::new(reader, FrameDecoder::<HookRequest>::default());
    let Some(request) = requests.next().await.transpose()? else { return Ok(()) };
    let result = match load_hook(request.hook) {
        Ok(None) => Ok(()),
        Ok(Some(hook)) => {
            writer.write_all(&encode_frame(&HookReply::Starting(hook.timeout.get()))?).await?;
            tokio::select! {
                result = run_hook(&hook, &request, children) => result,
                // The runner cancels a hook by closing the connection.
                _ = requests.next() => return Ok(()),
            }
        }
        Err(failure) => Err(failure),
    };
    writer.write_all(&encode_frame(&HookReply::Finished(result))?).await
}

/// Reads the declaration of the hook `kind` from this process's environment. Returns `None` if it has none.
fn load_hook(kind: HookKind) -> Result<Option<Hook>, HookFailure> {
    // The error may quote the declaration, so it goes in the field that the agent cannot read.
    let to_failure = |error: &dyn std::error::Error| HookFailure {
        output_tail: format!("{}: {error}", HooksConfig::VARIABLE),
        ..HookFailure::new(kind, "is not declared correctly")
    };
    let json = env::var(HooksConfig::VARIABLE).map_err(|error| to_failure(&error))?;
    let config = HooksConfig::parse(&json).map_err(|error| to_failure(&error))?;
    Ok(match kind {
        HookKind::Setup => config.setup,
        HookKind::AfterRun => config.after_run,
    })
}

/// Runs `hook` in this process's working directory. It does not run in the workspace, which the agent can write to,
/// because many programs load code from their working directory.
async fn run_hook(hook: &Hook, request: &HookRequest, children: &ChildRegistry) -> Result<(), HookFailure> {
    let variables = env::vars_os().chain([("SESSION_ID".into(), request.session_id.clone().into())]);
    let PipedChild { child, mut stdin, stdout, stderr } = env::current_dir()
        .and_then(|directory| children.spawn(&hook.command, &directory, variables, None))
        .map_err(|error| HookFailure::new(request.hook, format!("cannot be started: {error}")))?;

    let write_input = async move {
        // A hook need not read its input.
        let _ = stdin.write_all(request.input.as_bytes()).await;
    };
    let wait_for_exit = async {
        let status = timeout(hook.timeout.get(), child.wait()).await;
        child.send_signal(Signal::KILL);
        status
    };
    let output_tail = RefCell::default();
    let (status, ..) =
        tokio::join!(wait_for_exit, write_input, log_output(stdout, &output_tail), log_output(stderr, &output_tail));
    let description = match status {
        Ok(ExitStatus::SUCCESS) => return Ok(()),
        Ok(status) => format!("ended with {status}"),
        Err(_) => format!("timed out after {}", hook.timeout),
    };
    let output_tail = String::from_utf8_lossy(&output_tail.take()).trim().to_owned();
    Err(HookFailure { output_tail, ..HookFailure::new(request.hook, description) })
}

/// Copies `pipe` to this process's stderr, and keeps the last [`OUTPUT_TAIL_BYTES`] in `output_tail`.
async fn log_output(mut pipe: pipe::Receiver, output_tail: &RefCell<Vec<u8>>) {
    let mut buffer = [0; 8192];
    while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
        let _ = io::stderr().write_all(&buffer[..length]);
        let mut output_tail = output_tail.borrow_mut();
        output_tail.extend(&buffer[..length]);
        let excess_bytes = output_tail.len().saturating_sub(OUTPUT_TAIL_BYTES);
        output_tail.drain(..excess_bytes);
    }
}
