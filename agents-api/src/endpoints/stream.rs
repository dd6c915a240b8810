//! A session's live events, as server-sent events.

use std::time::Duration;

use reqwest::{Method, Response};
use tokio::time::{Instant, timeout_at};

use crate::body::{MAX_BODY_BYTES, get_request_id, parse_json};
use crate::client::Client;
use crate::error::{ApiError, Error, Result, format_request_id};
use crate::event::Event;
use crate::sse::Decoder;

/// An open event stream. The server does not replay past events, so open the stream before reading the history.
#[derive(Debug)]
pub struct EventStream {
    client: Client,
    response: Response,
    decoder: Decoder,
    read_timeout: Duration,
    last_read_at: Instant,
}

impl EventStream {
    /// Waits for the next chunk and buffers it for [`EventStream::next_buffered_event`]. Cancel safe.
    ///
    /// After any error this stream is unusable, but a new one may succeed.
    pub async fn read_chunk(&mut self) -> Result<()> {
        let chunk = timeout_at(self.last_read_at + self.read_timeout, self.response.chunk());
        let chunk = chunk.await.map_err(|_| Error::Timeout)??;
        let chunk = chunk.ok_or_else(|| Error::Transport("the server closed the event stream".into()))?;
        self.last_read_at = Instant::now();
        self.decoder.push(&chunk);
        Ok(())
    }

    /// Replaces the `read_timeout` of [`Client::stream_events`].
    pub fn set_read_timeout(&mut self, read_timeout: Duration) {
        self.read_timeout = read_timeout;
    }

    /// Returns the next complete event in the buffer.
    ///
    /// Drain the buffer before starting a tool call: the same chunk may contain that call's result or denial.
    pub fn next_buffered_event(&mut self) -> Result<Option<Event>> {
        loop {
            let frame = self.decoder.next_frame().map_err(|error| Error::MalformedResponse(error.to_string()))?;
            let Some(frame) = frame else { return Ok(None) };
            match &frame.event[..] {
                b"ping" => {}
                b"error" => {
                    let ApiError { message, request_id, .. } = self.client.parse_error_body(200, &frame.data);
                    let suffix = format_request_id(request_id.or_else(|| get_request_id(&self.response)).as_deref());
                    return Err(Error::Transport(format!("the event stream reported an error: {message}{suffix}")));
                }
                _ => return parse_json(&frame.data, || get_request_id(&self.response)).map(Some),
            }
        }
    }
}

impl Client {
    /// Opens the session's event stream. It fails with [`Error::Timeout`] after `read_timeout` with no event or ping.
    pub async fn stream_events(&self, session_id: &str, read_timeout: Duration) -> Result<EventStream> {
        let request = self.build_request(Method::GET, &["sessions", session_id, "events", "stream"])?;
        Ok(EventStream {
            client: self.clone(),
            response: self.send_request(request).await?,
            decoder: Decoder::new(MAX_BODY_BYTES),
            read_timeout,
            last_read_at: Instant::now(),
        })
    }
}
