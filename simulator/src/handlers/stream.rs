//! A session's stream of server-sent events, with its pings, its lifetime and its injected faults.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use crate::error::{ApiError, Result};
use crate::id::generate_id;
use crate::middleware::request::ApiRequest;
use crate::optional_fields::omit_from_frame;
use crate::state::faults::Effect;
use crate::state::history::{SseFrame, StreamMessage};
use crate::state::server_state::SharedState;

const PING_FRAME: Bytes = Bytes::from_static(b"event: ping\ndata: {\"type\":\"ping\"}\n\n");

pub async fn stream_events(shared: SharedState, request: ApiRequest) -> Result<Response> {
    let session_id = request.path_param("session");
    let mut state = shared.lock();
    let receiver = state.get_session(session_id)?.history.subscribe(request.caller.kind());
    let switches = state.get_session_switches(session_id)?;
    let now = Instant::now();
    let ping_interval = switches.ping_seconds.map(|interval| interval.0);
    let stream = EventStream {
        receiver,
        ping_interval,
        next_ping_at: ping_interval.map(|interval| now + interval),
        closes_at: switches.stream_lifetime_seconds.map(|lifetime| now + lifetime.0),
        fault: request.stream_fault.clone(),
        omits_optional_fields: request.omits_optional_fields,
    };
    let chunks = futures::stream::unfold(stream, async |mut stream| Some((stream.next_chunk().await?, stream)));
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache")];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

struct EventStream {
    receiver: UnboundedReceiver<StreamMessage>,
    ping_interval: Option<Duration>,
    next_ping_at: Option<Instant>,
    closes_at: Option<Instant>,
    fault: Option<Effect>,
    omits_optional_fields: bool,
}

impl EventStream {
    /// `None` ends the response normally, and an error aborts the connection.
    async fn next_chunk(&mut self) -> Option<io::Result<Bytes>> {
        loop {
            match &mut self.fault {
                Some(Effect::SilenceStream) => {
                    // Unsubscribing keeps even the session's deletion and later faults from affecting this stream.
                    self.receiver.close();
                    return std::future::pending().await;
                }
                Some(Effect::CutStream { after_events: 0, error_frame: error_frame @ true }) => {
                    *error_frame = false;
                    let error = ApiError::new(StatusCode::BAD_GATEWAY, "injected fault");
                    return Some(Ok(SseFrame::new("error", &error.to_json(&generate_id("req"))).bytes));
                }
                Some(Effect::Outage | Effect::CutStream { after_events: 0, .. }) => {
                    // Yielding lets hyper flush the frames that it has buffered before the connection is aborted.
                    tokio::task::yield_now().await;
                    return Some(Err(io::Error::other("injected fault")));
                }
                _ => {}
            }
            let message = tokio::select! {
                biased;
                message = self.receiver.recv() => message?,
                () = sleep_until_optional(self.closes_at) => return None,
                () = sleep_until_optional(self.next_ping_at) => {
                    self.next_ping_at = self.ping_interval.map(|interval| Instant::now() + interval);
                    return Some(Ok(PING_FRAME));
                }
            };
            match message {
                StreamMessage::Fault(effect) => self.fault = Some(effect),
                StreamMessage::Frame(frame) => {
                    if let Some(Effect::CutStream { after_events, .. }) = &mut self.fault {
                        *after_events -= 1;
                    }
                    return Some(Ok(if self.omits_optional_fields { omit_from_frame(&frame) } else { frame }));
                }
            }
        }
    }
}

/// Never completes if `deadline` is `None`.
async fn sleep_until_optional(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
