//! The file tools: `read`, `write`, `edit`, `glob` and `grep`. They can access only the session's roots.

mod directory;
mod error;
mod glob;
mod grep;
mod hints;
mod ignore_rules;
mod read;
mod regex;
mod roots;
mod search;
mod walk;
mod write;

use std::sync::Arc;
use std::time::Duration;

use runner_protocol::ResourceLimits;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tool_protocol::input::ToolInput;
use tool_protocol::{CallRequest, CallResult, FileChange, ToolOutput};

use self::error::FileToolError;
use self::hints::suggest_next_step;
use self::read::FileRead;
pub use self::roots::Roots;

/// The timeout of a search or a large read.
const BLOCKING_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs one call of a file tool.
///
/// Writes, edits and reads of small text files run synchronously on the server's thread. That saves two context
/// switches, and no other call can run between an edit's read and its write.
pub async fn call_file_tool(
    roots: Arc<Roots>,
    limits: ResourceLimits,
    call: CallRequest,
    cancel: CancellationToken,
) -> CallResult {
    dispatch_call(roots.clone(), limits, &call, &cancel).await.unwrap_or_else(|error| {
        let hint = match &error {
            FileToolError::Io { path, error } => suggest_next_step(error, path, &roots, &limits),
            _ => None,
        };
        let hint = hint.map(|hint| format!(". {hint}")).unwrap_or_default();
        CallResult::failed(format!("{}: {error}{hint}", call.name))
    })
}

async fn dispatch_call(
    roots: Arc<Roots>,
    limits: ResourceLimits,
    call: &CallRequest,
    cancel: &CancellationToken,
) -> Result<CallResult, FileToolError> {
    let input = ToolInput::parse(&call.input)?;
    let tool_name = call.name.as_str();
    match tool_name {
        "write" => Ok(write::apply_change(&roots, &FileChange::parse_write(&input)?)?.into()),
        "edit" => Ok(write::apply_change(&roots, &FileChange::parse_edit(&input)?)?.into()),
        "read" => match FileRead::open(&roots, &input)? {
            read if read.is_small_text() => Ok(read.run(&limits, cancel)?.into()),
            read => run_blocking(tool_name, cancel, move |cancel| read.run(&limits, cancel)).await,
        },
        "glob" => run_blocking(tool_name, cancel, move |cancel| glob::run_glob(&roots, &input, cancel)).await,
        "grep" => run_blocking(tool_name, cancel, move |cancel| grep::run_grep(&roots, &input, cancel)).await,
        _ => Err(FileToolError::UnknownTool),
    }
}

/// Runs `job` on a blocking thread. The job's token is cancelled when this future resolves or is dropped.
async fn run_blocking(
    tool_name: &str,
    cancel: &CancellationToken,
    job: impl FnOnce(&CancellationToken) -> Result<ToolOutput, FileToolError> + Send + 'static,
) -> Result<CallResult, FileToolError> {
    let job_cancel = CancellationToken::new();
    let _cancel_guard = job_cancel.clone().drop_guard();
    let task = timeout(BLOCKING_TIMEOUT, spawn_blocking(move || job(&job_cancel)));
    match cancel.run_until_cancelled(task).await {
        Some(Ok(join_result)) => Ok(join_result??.into()),
        Some(Err(_)) => Ok(CallResult::timed_out(format!(
            "{tool_name}: timed out after {BLOCKING_TIMEOUT:?}. Narrow the path or the range, or use bash."
        ))),
        None => Ok(CallResult::cancelled()),
    }
}
