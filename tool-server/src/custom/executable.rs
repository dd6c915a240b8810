//! A custom tool that is a program. It reads the call's input from stdin, and writes the result to stdout.

use runner_protocol::Executable;
use serde_json::value::RawValue;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tool_protocol::{CallResult, CallStatus, ToolOutput};

use super::limits::{MAX_OUTPUT_UTF16_UNITS, format_timeout_message};
use crate::context::ExecutionContext;
use crate::limit_notes::append_limit_notes;
use crate::output::append_note;
use crate::process::children::PipedChild;
use crate::process::exit_status::ExitStatus;

const MAX_STDERR_UTF16_UNITS: usize = 8_000;

/// Runs `executable` once. When the future resolves or is dropped, the program and its descendants are killed.
pub async fn call_executable(executable: &Executable, input: &RawValue, context: &ExecutionContext) -> CallResult {
    let PipedChild { child, mut stdin, stdout, stderr } = match context.spawn(&executable.command) {
        Ok(piped_child) => piped_child,
        Err(error) => return CallResult::failed(format!("tool '{}' cannot be started: {error}", executable.name)),
    };
    let mut stdout = context.capture_output(stdout, MAX_OUTPUT_UTF16_UNITS);
    let mut stderr = context.capture_output(stderr, MAX_STDERR_UTF16_UNITS);
    let run_to_exit = async {
        // A program need not read its input.
        let _ = stdin.write_all(format!("{input}\n").as_bytes()).await;
        drop(stdin);
        child.wait().await
    };
    let exit_status = timeout(executable.timeout(), stdout.read_during(stderr.read_during(run_to_exit))).await;

    let (status, note) = match exit_status {
        Ok(ExitStatus::SUCCESS) => return ToolOutput::text(stdout.take_text()).into(),
        Ok(exit_status) => (CallStatus::Completed, exit_status.to_string()),
        Err(_) => (CallStatus::TimedOut, format_timeout_message(&executable.name, executable.timeout())),
    };
    let mut stream_texts = vec![stdout.take_text(), stderr.take_text()];
    stream_texts.retain(|text| !text.is_empty());
    let mut text = stream_texts.join("\n");
    append_note(&mut text, note);
    if let Ok(exit_status) = exit_status {
        append_limit_notes(&mut text, exit_status, &context.workdir, &context.limits);
    }
    CallResult { output: ToolOutput::error(text), status }
}
