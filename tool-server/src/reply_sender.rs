//! Encodes the replies to a runner, and holds each large result until the runner requests it.

use std::collections::HashMap;

use tokio::sync::mpsc::UnboundedSender;
use tool_protocol::framing::encode_frame;
use tool_protocol::{CallId, CallResult, Reply, ToolOutput};

/// Larger than the text that a tool returns, so only images and documents take the additional round trip.
const MAX_UNANNOUNCED_BYTES: usize = 512 << 10;

pub struct ReplySender {
    frames: UnboundedSender<Vec<u8>>,
    held_results: HashMap<CallId, Vec<u8>>,
}

impl ReplySender {
    pub fn new(frames: UnboundedSender<Vec<u8>>) -> Self {
        Self { frames, held_results: HashMap::new() }
    }

    pub fn send_reply(&mut self, reply: &Reply) {
        let frame = encode_reply(reply);
        match *reply {
            Reply::CallResult(call_id, _) if frame.len() > MAX_UNANNOUNCED_BYTES => {
                self.send_reply(&Reply::ResultReady(call_id, frame.len()));
                self.held_results.insert(call_id, frame);
            }
            _ => drop(self.frames.send(frame)),
        }
    }

    pub fn send_held_result(&mut self, call_id: CallId) {
        if let Some(frame) = self.held_results.remove(&call_id) {
            let _ = self.frames.send(frame);
        }
    }

    /// Answers the call with an error if its result is held, because a cancelled call cannot wait for the runner.
    pub fn discard_held_result(&mut self, call_id: CallId) {
        if let Some(frame) = self.held_results.remove(&call_id) {
            let byte_count = frame.len();
            let message =
                format!("The tool ran, but the call was stopped before its {byte_count} bytes were delivered.");
            self.send_reply(&Reply::CallResult(call_id, CallResult::interrupted(message)));
        }
    }
}

/// Encodes `reply`, or an error reply in its place if it exceeds the frame size limit.
fn encode_reply(reply: &Reply) -> Vec<u8> {
    encode_frame(reply).unwrap_or_else(|error| {
        let message = format!("the result is too large: {error}");
        encode_reply(&match *reply {
            Reply::CallResult(call_id, CallResult { status, .. }) => {
                Reply::CallResult(call_id, CallResult { output: ToolOutput::error(message), status })
            }
            _ => Reply::Configured(Err(message)),
        })
    })
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::unbounded_channel;

    use super::*;

    #[test]
    fn a_large_result_is_held_until_it_is_requested_or_cancelled() {
        let (frame_sender, mut frames) = unbounded_channel();
        let mut replies = ReplySender::new(frame_sender);
        let mut take_frame = || frames.try_recv().ok().map(String::from_utf8_lossy_owned);
        for call_id in [1, 2] {
            replies.send_reply(&Reply::CallResult(call_id, ToolOutput::text("x".repeat(MAX_UNANNOUNCED_BYTES)).into()));
            assert!(take_frame().unwrap().contains("ResultReady"));
        }
        assert_eq!(take_frame(), None);

        replies.send_held_result(1);
        assert!(take_frame().unwrap().len() > MAX_UNANNOUNCED_BYTES);
        replies.discard_held_result(2);
        assert!(take_frame().unwrap().contains("The tool ran"));
        replies.send_held_result(2);
        assert_eq!(take_frame(), None);
    }
}
