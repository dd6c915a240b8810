//! The assignment file. A warm Pod waits for it, and the supervisor may later rewrite it to request a release.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use agents_api::ExtraHeaders;
use anyhow::{Context, bail};
use futures::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};
use runner_protocol::Assignment;
use secrecy::ExposeSecret;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::session::OpenCalls;
use crate::worker::{EnvironmentWorker, Supervision, WorkItem};

/// The poll interval beside inotify, because some file systems send no events. It also applies to a release.
const SLOW_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The poll interval if inotify is unavailable, as when the Pods of a node have exhausted their user's instance limit.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(25);
/// How long the file may be malformed before that is an error, because it may still be being written.
const MALFORMED_FILE_TIMEOUT: Duration = Duration::from_secs(1);
/// It must hold at least one inotify event with a file name of the maximum length.
const EVENT_BUFFER_BYTES: usize = 4096;

/// Waits for the assignment, copies its instructions into `supervision` and `worker`, and then watches the file for a
/// release.
pub async fn receive_assignment(
    path: &Path,
    supervision: &mut Supervision,
    worker: &mut EnvironmentWorker,
) -> anyhow::Result<WorkItem> {
    let assignment = wait_for_assignment(path).await.with_context(|| format!("--assignment-file {path:?}"))?;
    tokio::spawn(watch_for_release(path.to_owned(), supervision.release.clone()));
    if assignment.open_calls_may_have_started {
        supervision.open_calls = OpenCalls::MayHaveStarted;
    }
    if let Some(custom_headers) = &assignment.custom_headers {
        worker.set_extra_headers(ExtraHeaders::parse(custom_headers.expose_secret(), "")?);
    }
    supervision.notice = assignment.notice;
    if let Some(hook_client) = &mut supervision.hook_client {
        hook_client.set_run_number(assignment.run);
    }
    Ok(WorkItem {
        environment_id: assignment.environment_id,
        work_id: assignment.work_id,
        session_id: Some(assignment.session_id),
        secret: Some(assignment.secret),
    })
}

async fn wait_for_assignment(path: &Path) -> anyhow::Result<Assignment> {
    // Closing an inotify instance takes milliseconds, so a cold start, whose file already exists, creates none.
    if let Ok(Some(assignment)) = read_assignment(path) {
        return Ok(assignment);
    }
    tracing::info!("waiting for an assignment");
    let mut events = watch_parent_directory(path).ok();
    let mut malformed_since = None;
    loop {
        match read_assignment(path) {
            Ok(Some(assignment)) => {
                // The slow close must not delay the session's start.
                tokio::task::spawn_blocking(move || drop(events));
                return Ok(assignment);
            }
            Ok(None) => malformed_since = None,
            Err(error) if malformed_since.get_or_insert_with(Instant::now).elapsed() > MALFORMED_FILE_TIMEOUT => {
                return Err(error);
            }
            Err(_) => {}
        }
        match &mut events {
            Some(events) => {
                let _ = timeout(SLOW_POLL_INTERVAL, events.next()).await;
            }
            None => sleep(FAST_POLL_INTERVAL).await,
        }
    }
}

async fn watch_for_release(path: PathBuf, release: CancellationToken) {
    while !matches!(read_assignment(&path), Ok(Some(assignment)) if assignment.release_when_idle) {
        sleep(SLOW_POLL_INTERVAL).await;
    }
    release.cancel();
}

/// Returns `None` if the file is missing or blank.
fn read_assignment(path: &Path) -> anyhow::Result<Option<Assignment>> {
    let content = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        result => result?,
    };
    match serde_json::from_slice(&content) {
        Ok(assignment) => Ok(Some(assignment)),
        Err(_) if content.trim_ascii().is_empty() => Ok(None),
        // serde's own message could quote the work secret.
        Err(_) => bail!("expected a JSON object with the strings environmentId, workId, sessionId and secret"),
    }
}

/// Watches the directory and not the file, because the kubelet updates a Secret volume by replacing a symlink in it.
fn watch_parent_directory(path: &Path) -> io::Result<EventStream<Vec<u8>>> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let inotify = Inotify::init()?;
    inotify.watches().add(directory, WatchMask::CREATE | WatchMask::MOVED_TO | WatchMask::CLOSE_WRITE)?;
    inotify.into_event_stream(vec![0; EVENT_BUFFER_BYTES])
}
