//! The invariants that hold for any bytes on the socket. The unit tests and the fuzzer both assert them.

use bytes::BytesMut;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::Decoder;

use crate::framing::{FrameDecoder, encode_frame};
use crate::messages::{Reply, Request};

/// The result of decoding a stream and encoding its messages again.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RoundTrip {
    /// The frames that precede the first invalid one.
    pub frames: Vec<u8>,
    pub has_invalid_frame: bool,
}

/// Panics unless `chunks` decode to the same requests and replies as their concatenation, and those encode losslessly.
pub fn assert_framing_invariants(chunks: &[&[u8]]) {
    assert_invariants_for::<Reply>(chunks);
    assert_invariants_for::<Request>(chunks);
}

fn assert_invariants_for<T: Serialize + DeserializeOwned>(chunks: &[&[u8]]) {
    let chunked = reencode_frames::<T>(chunks);
    assert_eq!(chunked, reencode_frames::<T>(&[&chunks.concat()]));
    let second_pass = reencode_frames::<T>(&[&chunked.frames]);
    assert_eq!(second_pass, RoundTrip { frames: chunked.frames, has_invalid_frame: false });
}

pub(crate) fn reencode_frames<T: Serialize + DeserializeOwned>(chunks: &[&[u8]]) -> RoundTrip {
    let mut decoder = FrameDecoder::<T>::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for chunk in chunks {
        buffer.extend_from_slice(chunk);
        while let Some(message) = decoder.decode(&mut buffer).transpose() {
            match message {
                Ok(message) => frames.extend(encode_frame(&message).unwrap()),
                Err(_) => return RoundTrip { frames, has_invalid_frame: true },
            }
        }
    }
    RoundTrip { frames, has_invalid_frame: false }
}
