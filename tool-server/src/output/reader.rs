//! Reads a program's output pipe into a [`Capture`].

use std::future::pending;
use std::pin::pin;

use rustix::buffer::spare_capacity;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::capture::Capture;

/// A large pipe blocks a fast writer less often. This is the default maximum for an unprivileged process.
const PIPE_CAPACITY_BYTES: usize = 1 << 20;
const READ_BUFFER_BYTES: usize = 128 << 10;

/// A pipe, and the text that was read from it since the last [`OutputReader::take_text`].
pub struct OutputReader {
    pipe: pipe::Receiver,
    buffer: Vec<u8>,
    capture: Capture,
}

impl OutputReader {
    pub fn new(pipe: pipe::Receiver, capture: Capture) -> Self {
        // This fails if the user has exceeded the kernel's quota for pipe buffers. The default size still works.
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, PIPE_CAPACITY_BYTES);
        Self { pipe, buffer: Vec::with_capacity(READ_BUFFER_BYTES), capture }
    }

    /// Reads one chunk. It is cancel safe, and never resolves once the pipe is closed.
    pub async fn read_chunk(&mut self) {
        self.buffer.clear();
        match self.pipe.read_buf(&mut self.buffer).await {
            Ok(1..) => self.capture.push(&self.buffer),
            _ => pending().await,
        }
    }

    /// Reads until `future` resolves, and returns its value.
    pub async fn read_during<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            tokio::select! {
                biased;
                value = &mut future => return value,
                () = self.read_chunk() => {}
            }
        }
    }

    /// Reads the bytes that are in the pipe now. It does not wait for the end of the stream, because a background job
    /// can keep the pipe open, or keep writing to it, indefinitely.
    pub fn read_available(&mut self) {
        let mut remaining_bytes = rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0);
        while remaining_bytes > 0 {
            self.buffer.clear();
            let Ok(length @ 1..) = rustix::io::read(&self.pipe, spare_capacity(&mut self.buffer)) else {
                return;
            };
            self.capture.push(&self.buffer);
            remaining_bytes = remaining_bytes.saturating_sub(length as u64);
        }
    }

    /// Returns the text so far, including what is still in the pipe, and resets the capture.
    pub fn take_text(&mut self) -> String {
        self.read_available();
        self.capture.take_text()
    }
}
