//! A decoder for server-sent events whose output does not depend on how its input is split into chunks.

use bytes::{Buf, BytesMut};

/// A frame that has both an event name and data. The decoder skips other frames, as the official SDKs do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The value of the `event` field.
    pub event: Vec<u8>,
    /// The values of the `data` fields, joined with LF.
    pub data: Vec<u8>,
}

/// The error for a frame that exceeds the decoder's `max_frame_bytes`, with that limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a server-sent event exceeds the limit of {0} bytes")]
pub struct FrameTooLarge(pub usize);

/// An incremental decoder. Add input with [`Decoder::push`], and take frames with [`Decoder::next_frame`].
#[derive(Debug)]
pub struct Decoder {
    max_frame_bytes: usize,
    input: BytesMut,
    /// The length of the prefix of `input` that contains no line terminator, so that a long line is scanned only once.
    scanned_len: usize,
    /// The previous line ended in CR, so a following LF is part of the same line terminator.
    is_after_cr: bool,
    /// The next line may start with a byte order mark.
    is_first_line: bool,
    event: Vec<u8>,
    /// The current frame's `data` values, each followed by LF.
    data: Vec<u8>,
}

impl Decoder {
    /// Creates a decoder that rejects a frame whose lines exceed `max_frame_bytes`.
    pub fn new(max_frame_bytes: usize) -> Self {
        Self {
            max_frame_bytes,
            input: BytesMut::new(),
            scanned_len: 0,
            is_after_cr: false,
            is_first_line: true,
            event: Vec::new(),
            data: Vec::new(),
        }
    }

    /// Appends `chunk` to the input. Call [`Decoder::next_frame`] until it returns `None` before pushing more.
    pub fn push(&mut self, chunk: &[u8]) {
        self.input.extend_from_slice(chunk);
    }

    /// Returns the next complete frame, if the input contains one. After an error the decoder is unusable.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, FrameTooLarge> {
        while let Some(line) = self.next_line()? {
            let mut line = &line[..];
            if std::mem::take(&mut self.is_first_line) {
                line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            }
            if !line.is_empty() {
                self.add_field(line);
                continue;
            }
            let event = std::mem::take(&mut self.event);
            let mut data = std::mem::take(&mut self.data);
            data.pop();
            if !event.is_empty() && !data.is_empty() {
                return Ok(Some(Frame { event, data }));
            }
        }
        Ok(None)
    }

    fn next_line(&mut self) -> Result<Option<BytesMut>, FrameTooLarge> {
        if !self.input.is_empty() && std::mem::take(&mut self.is_after_cr) && self.input[0] == b'\n' {
            self.input.advance(1);
        }
        let terminator_offset = memchr::memchr2(b'\n', b'\r', &self.input[self.scanned_len..]);
        self.scanned_len = terminator_offset.map_or(self.input.len(), |offset| self.scanned_len + offset);
        if self.event.len() + self.data.len() + self.scanned_len > self.max_frame_bytes {
            return Err(FrameTooLarge(self.max_frame_bytes));
        }
        if terminator_offset.is_none() {
            return Ok(None);
        }
        let line = self.input.split_to(std::mem::take(&mut self.scanned_len));
        self.is_after_cr = self.input.get_u8() == b'\r';
        if self.input.is_empty() {
            // Releases this handle to the buffer, so that a large event's allocation is freed together with `line`.
            self.input = BytesMut::new();
        }
        Ok(Some(line))
    }

    fn add_field(&mut self, line: &[u8]) {
        let mut parts = line.splitn(2, |&byte| byte == b':');
        let name = parts.next().unwrap_or_default();
        let value = parts.next().unwrap_or_default();
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match name {
            b"event" => self.event = value.to_vec(),
            b"data" => {
                self.data.reserve(value.len() + 1);
                self.data.extend_from_slice(value);
                self.data.push(b'\n');
            }
            _ => {}
        }
    }
}
