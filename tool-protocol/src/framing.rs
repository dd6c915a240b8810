//! The framing on the socket: a 32-bit big-endian length, followed by that many bytes of JSON.
//!
//! `tokio_util::codec::LengthDelimitedCodec` has the same format, but it allocates the announced length as soon as it
//! has read a header, and the peer is untrusted.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio_util::codec::Decoder;

/// Large enough for the largest result, a 20 MiB PDF in base64.
pub const MAX_FRAME_BYTES: usize = 32 << 20;
const HEADER_BYTES: usize = 4;
/// After a frame larger than this, the read buffer is reallocated to release its memory.
const MAX_RETAINED_BUFFER_BYTES: usize = 256 << 10;

/// Serializes `message` as one frame. Fails if its JSON exceeds [`MAX_FRAME_BYTES`].
pub fn encode_frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    serde_json::to_writer(&mut frame, message)?;
    let body_length = frame.len() - HEADER_BYTES;
    validate_body_length(body_length)?;
    frame[..HEADER_BYTES].copy_from_slice(&(body_length as u32).to_be_bytes());
    Ok(frame)
}

fn validate_body_length(length: usize) -> io::Result<()> {
    if length > MAX_FRAME_BYTES {
        let limit_mib = MAX_FRAME_BYTES >> 20;
        let message = format!("a message of {length} bytes exceeds the limit of {limit_mib} MiB");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(())
}

/// Decodes frames into `T`. Its memory use grows with the bytes received, not with the length in a header.
pub struct FrameDecoder<T>(PhantomData<fn() -> T>);

impl<T> Default for FrameDecoder<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: DeserializeOwned> Decoder for FrameDecoder<T> {
    type Item = T;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<T>> {
        let Some((header, after_header)) = buffer.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let body_length = u32::from_be_bytes(*header) as usize;
        validate_body_length(body_length)?;
        let Some(body) = after_header.get(..body_length) else {
            return Ok(None);
        };
        let message = serde_json::from_slice(body)?;
        buffer.advance(HEADER_BYTES + body_length);
        if body_length > MAX_RETAINED_BUFFER_BYTES {
            *buffer = BytesMut::from(&buffer[..]);
        }
        Ok(Some(message))
    }
}

/// Writes each frame from `frames` to `socket`, until either is closed.
///
/// Poll it concurrently with the socket's reader. Otherwise two peers that both send a large frame deadlock.
pub async fn write_frames(
    mut socket: impl AsyncWrite + Unpin,
    mut frames: UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        socket.write_all(&frame).await?;
    }
    Ok(())
}
