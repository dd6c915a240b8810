//! Keeps the head and the tail of a byte stream as sanitized text, in bounded memory.
//!
//! A stream passes through up to three stages:
//!
//! 1. While the text fits in a result, all of it is kept in memory.
//! 2. After that, the text is also written to an overflow file, and memory holds only its head and its tail.
//! 3. After `max_file_bytes`, the stream is no longer decoded. Its last bytes are kept raw, and decoded at the end.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::path::PathBuf;

use super::overflow_files::OverflowFiles;
use super::sanitizer::Sanitizer;

const DEFAULT_MAX_FILE_BYTES: usize = 8 << 20;
const MAX_UTF8_BYTES_PER_UTF16_UNIT: usize = 3;
const MAX_UTF8_CONTINUATION_BYTES: usize = 3;

pub struct Capture {
    /// The length of the longest text that is returned without truncation.
    max_utf16_units: usize,
    /// How many bytes of the stream are decoded as they arrive, and saved to the overflow file.
    pub max_file_bytes: usize,
    overflow_files: OverflowFiles,
    sanitizer: Sanitizer,
    received_bytes: usize,
    /// All of the text until it overflows, and only its tail after that.
    text: String,
    overflow: Option<Overflow>,
    /// The last bytes of those that followed the first `max_file_bytes`.
    raw_tail: VecDeque<u8>,
}

/// The state of a stream whose text is too long for a result.
struct Overflow {
    head: String,
    newline_count: usize,
    file: io::Result<(PathBuf, File)>,
}

impl Capture {
    pub fn new(max_utf16_units: usize, overflow_files: OverflowFiles) -> Self {
        Self {
            max_utf16_units,
            max_file_bytes: DEFAULT_MAX_FILE_BYTES,
            overflow_files,
            sanitizer: Sanitizer::default(),
            received_bytes: 0,
            text: String::new(),
            overflow: None,
            raw_tail: VecDeque::new(),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let file_capacity = self.max_file_bytes.saturating_sub(self.received_bytes);
        let (within_limit, beyond_limit) = bytes.split_at(file_capacity.min(bytes.len()));
        self.received_bytes += bytes.len();
        if !within_limit.is_empty() {
            let new_text_offset = self.text.len();
            self.sanitizer.push(within_limit, &mut self.text);
            self.spill_new_text(new_text_offset);
        }
        let new_tail = &beyond_limit[beyond_limit.len().saturating_sub(self.max_tail_bytes())..];
        let excess_bytes = (self.raw_tail.len() + new_tail.len()).saturating_sub(self.max_tail_bytes());
        self.raw_tail.drain(..excess_bytes);
        self.raw_tail.extend(new_tail);
    }

    /// Returns the text without its trailing newlines, and resets the capture for a new stream.
    pub fn take_text(&mut self) -> String {
        let empty = Self::new(self.max_utf16_units, self.overflow_files.clone());
        let mut text = mem::replace(self, empty).into_text();
        text.truncate(text.trim_end_matches('\n').len());
        text
    }

    fn into_text(mut self) -> String {
        if self.has_discarded_bytes() {
            self.decode_tail_after_gap();
        } else {
            let new_text_offset = self.text.len();
            self.sanitizer.push(self.raw_tail.make_contiguous(), &mut self.text);
            self.sanitizer.finish(&mut self.text);
            self.spill_new_text(new_text_offset);
        }
        match &self.overflow {
            Some(overflow) => self.format_truncated_text(overflow),
            None => self.text,
        }
    }

    /// Whether there is a gap between the decoded part of the stream and `raw_tail`.
    fn has_discarded_bytes(&self) -> bool {
        self.received_bytes > self.max_file_bytes + self.raw_tail.len()
    }

    /// Replaces `text` with the decoded `raw_tail`, which may start in the middle of a character.
    fn decode_tail_after_gap(&mut self) {
        self.start_overflow();
        self.text.clear();
        let raw_tail = self.raw_tail.make_contiguous();
        let is_continuation_byte = |byte: &&u8| **byte & 0xc0 == 0x80;
        let start = raw_tail.iter().take(MAX_UTF8_CONTINUATION_BYTES).take_while(is_continuation_byte).count();
        let mut sanitizer = Sanitizer::default();
        sanitizer.push(&raw_tail[start..], &mut self.text);
        sanitizer.finish(&mut self.text);
    }

    fn max_tail_bytes(&self) -> usize {
        self.max_utf16_units / 2 * MAX_UTF8_BYTES_PER_UTF16_UNIT
    }

    /// If the text is too long for a result, writes `text[new_text_offset..]` to the overflow file and shortens `text`
    /// to its tail.
    fn spill_new_text(&mut self, new_text_offset: usize) {
        if let Some(overflow) = &mut self.overflow {
            overflow.append(&self.text[new_text_offset..]);
        } else if self.text.len() > self.max_utf16_units && get_head(&self.text, self.max_utf16_units) != self.text {
            self.start_overflow();
        } else {
            return;
        }
        let excess_bytes = self.text.len().saturating_sub(self.max_tail_bytes());
        self.text.drain(..self.text.floor_char_boundary(excess_bytes));
    }

    /// Creates the overflow file with the text so far, unless it exists already.
    fn start_overflow(&mut self) {
        self.overflow.get_or_insert_with(|| {
            let head = get_head(&self.text, self.max_utf16_units / 2).to_owned();
            let mut overflow = Overflow { head, newline_count: 0, file: self.overflow_files.create_file() };
            overflow.append(&self.text);
            overflow
        });
    }

    fn format_truncated_text(&self, overflow: &Overflow) -> String {
        let (head, tail) = (&overflow.head, get_tail(&self.text, self.max_utf16_units / 2));
        let (truncated_part, saved_part) = if self.has_discarded_bytes() {
            let truncated_part = format!("{} bytes of output in all, middle", self.received_bytes);
            (truncated_part, format!("First {} MiB", self.max_file_bytes >> 20))
        } else {
            let line_count = overflow.newline_count - count_newlines(head) - count_newlines(tail) + 1;
            (format!("{line_count} lines"), "Full output".into())
        };
        let file_note = match &overflow.file {
            Ok((path, _)) => format!("{saved_part} saved to: {} (use read with view_range, or grep)", path.display()),
            Err(error) => format!("The rest could not be saved: {error}"),
        };
        format!("{head}\n\n... [{truncated_part} truncated] {file_note} ...\n\n{tail}")
    }
}

impl Overflow {
    fn append(&mut self, text: &str) {
        self.newline_count += count_newlines(text);
        if let Ok((_, file)) = &mut self.file
            && let Err(error) = file.write_all(text.as_bytes())
        {
            self.file = Err(error);
        }
    }
}

fn count_newlines(text: &str) -> usize {
    memchr::memchr_iter(b'\n', text.as_bytes()).count()
}

fn get_head(text: &str, max_utf16_units: usize) -> &str {
    &text[..count_bytes_that_fit(text.chars(), max_utf16_units)]
}

fn get_tail(text: &str, max_utf16_units: usize) -> &str {
    &text[text.len() - count_bytes_that_fit(text.chars().rev(), max_utf16_units)..]
}

/// Returns the UTF-8 length of the longest prefix of `characters` that fits in `max_utf16_units`.
fn count_bytes_that_fit(characters: impl Iterator<Item = char>, max_utf16_units: usize) -> usize {
    let mut remaining_units = max_utf16_units;
    let byte_lengths = characters.map_while(|character| {
        remaining_units = remaining_units.checked_sub(character.len_utf16())?;
        Some(character.len_utf8())
    });
    byte_lengths.sum()
}
