//! The runner's handle to the hook server.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use agents_api::Session;
use futures::StreamExt;
use runner_protocol::Outcome;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tokio_util::codec::FramedRead;
use tool_protocol::framing::{FrameDecoder, encode_frame};
use tool_protocol::hooks::{HookFailure, HookKind, HookReply, HookRequest};

use super::setup_marker::SetupMarker;

/// Covers the kubelet's restart delays if the hooks container exits, however short the start deadline is.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_mins(5);
/// How long after a hook's own timeout the server has to report that timeout.
const REPLY_GRACE_PERIOD: Duration = Duration::from_secs(10);

type ReplyStream = FramedRead<UnixStream, FrameDecoder<HookReply>>;

/// The client of a Pod's hook server.
pub struct HookClient {
    listener: UnixListener,
    connect_timeout: Duration,
    run_number: u32,
}

impl HookClient {
    /// Listens at `socket` for a server that another process, such as the kubelet, starts and restarts.
    ///
    /// A hook waits at least `start_deadline` for the server, because the kubelet may still be pulling an image.
    pub fn listen(socket: &Path, start_deadline: Option<Duration>) -> io::Result<Self> {
        let connect_timeout = start_deadline.unwrap_or_default().max(MIN_CONNECT_TIMEOUT);
        // An earlier runner may have left the socket. If it cannot be removed, `bind` reports the error.
        let _ = fs::remove_file(socket);
        Ok(Self { listener: UnixListener::bind(socket)?, connect_timeout, run_number: 0 })
    }

    /// Sets the number of this run within its session, which each hook receives as `run`.
    pub fn set_run_number(&mut self, run_number: u32) {
        self.run_number = run_number;
    }

    /// Runs the setup hook, and creates `marker` if it succeeds.
    ///
    /// Dropping the future kills the hook and does not create `marker`.
    pub async fn run_setup_hook(
        &self,
        session: &Session,
        workdir: &Path,
        marker: &SetupMarker,
    ) -> Result<(), HookFailure> {
        self.run_hook(HookKind::Setup, &session.id, self.build_input(session, workdir)).await?;
        // Without the marker, the next run would execute the hook again, in a workspace that the agent has modified.
        marker
            .create()
            .map_err(|error| HookFailure::new(HookKind::Setup, format!("cannot be recorded as done: {error}")))
    }

    /// Runs the afterRun hook, and passes it the run's `outcome`.
    pub async fn run_after_run_hook(
        &self,
        session: &Session,
        workdir: &Path,
        outcome: Outcome,
    ) -> Result<(), HookFailure> {
        let mut input = self.build_input(session, workdir);
        input["outcome"] = json!(outcome);
        self.run_hook(HookKind::AfterRun, &session.id, input).await
    }

    fn build_input(&self, session: &Session, workdir: &Path) -> Value {
        json!({
            "id": session.id,
            "metadata": session.metadata,
            "run": self.run_number,
            "workspace": workdir.to_string_lossy(),
        })
    }

    async fn run_hook(&self, hook: HookKind, session_id: &str, input: Value) -> Result<(), HookFailure> {
        let request = HookRequest { hook, session_id: session_id.to_owned(), input: format!("{input}\n") };
        let (mut reply, mut replies) = timeout(self.connect_timeout, self.send_request(&request))
            .await
            .map_err(|_| HookFailure::new(hook, "did not run, because its container did not start"))?
            .map_err(|error| HookFailure::new(hook, format!("did not run: {error}")))?;
        loop {
            let hook_timeout = match reply {
                HookReply::Finished(result) => return result,
                HookReply::Starting(hook_timeout) => hook_timeout,
            };
            reply = timeout(hook_timeout + REPLY_GRACE_PERIOD, replies.next())
                .await
                .map_err(|_| HookFailure::new(hook, "timed out, and its container does not respond"))?
                .and_then(Result::ok)
                .ok_or_else(|| {
                    HookFailure::new(hook, "was interrupted: its container exited, most likely out of memory")
                })?;
        }
    }

    /// Sends `request` on each accepted connection until one replies. Returns that first reply and the later ones.
    ///
    /// A connection in the listener's backlog may belong to a server that has exited since. Sending the request again
    /// is safe, because a server replies before it starts a hook.
    async fn send_request(&self, request: &HookRequest) -> io::Result<(HookReply, ReplyStream)> {
        let frame = encode_frame(request)?;
        loop {
            let (stream, _) = self.listener.accept().await?;
            let mut replies = FramedRead::new(stream, FrameDecoder::default());
            if replies.get_mut().write_all(&frame).await.is_ok()
                && let Some(Ok(first_reply)) = replies.next().await
            {
                return Ok((first_reply, replies));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn hook_fails_if_the_server_never_reconnects() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let client = HookClient::listen(&socket, None).unwrap();
        drop(std::os::unix::net::UnixStream::connect(&socket).unwrap());
        let failure = client.run_hook(HookKind::Setup, "sesn_1", json!({})).await.unwrap_err();
        assert_eq!(failure.message, "the setup hook did not run, because its container did not start");
    }

    #[tokio::test(start_paused = true)]
    async fn hook_waits_for_its_container_until_the_start_deadline() {
        for (deadline_minutes, expected_minutes) in [(15, 15), (120, 120), (1, 5)] {
            let directory = tempfile::tempdir().unwrap();
            let start_deadline = Some(Duration::from_mins(deadline_minutes));
            let client = HookClient::listen(&directory.path().join("socket"), start_deadline).unwrap();
            let started_at = tokio::time::Instant::now();
            client.run_hook(HookKind::Setup, "sesn_1", json!({})).await.unwrap_err();
            assert_eq!(started_at.elapsed().as_secs(), expected_minutes * 60);
        }
    }
}
