//! Fuzzes the decoder of server-sent events.

#![no_main]

use agents_api::sse::{Decoder, Frame};
use fuzz::split_into_chunks;

/// The limit is small so that short inputs exceed it.
const MAX_FRAME_BYTES: usize = 96;

#[derive(Debug, PartialEq)]
struct DecodedStream {
    /// The frames that precede the first error.
    frames: Vec<Frame>,
    has_error: bool,
}

fn decode_chunks(chunks: &[&[u8]]) -> DecodedStream {
    let mut decoder = Decoder::new(MAX_FRAME_BYTES);
    let mut frames = Vec::new();
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(frame) = decoder.next_frame().transpose() {
            match frame {
                Ok(frame) => frames.push(frame),
                Err(_) => return DecodedStream { frames, has_error: true },
            }
        }
    }
    DecodedStream { frames, has_error: false }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let expected = decode_chunks(&[input]);
    assert_eq!(decode_chunks(&split_into_chunks(input)), expected);
    for Frame { event, data } in expected.frames {
        assert!(!event.is_empty() && !data.is_empty() && event.len() + data.len() <= MAX_FRAME_BYTES);
        assert!(!event.contains(&b'\n') && !event.contains(&b'\r') && !data.contains(&b'\r'));
    }
});
