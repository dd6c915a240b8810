//! The `read` tool: returns a text file, a range of its lines, an image or a PDF.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use runner_protocol::ResourceLimits;
use tokio_util::sync::CancellationToken;
use tool_protocol::ToolOutput;
use tool_protocol::input::ToolInput;
use tool_protocol::media::{MediaFormat, SIGNATURE_BYTES};
use tool_protocol::text::{decode_text, is_utf16};

use super::error::{FileToolError, IoResultExt};
use super::roots::Roots;
use crate::media;

/// The API truncates longer text without telling the model how to get the rest.
const MAX_TEXT_BYTES: usize = 110_000;
const READ_BUFFER_BYTES: usize = 64 << 10;
const MEDIA_EXTENSIONS: [&str; 6] = ["png", "jpg", "jpeg", "gif", "webp", "pdf"];

/// A `read` call whose file is open.
pub struct FileRead {
    path: String,
    file: File,
    size: u64,
    media_format: Option<MediaFormat>,
    /// The requested line numbers. The first line is 1.
    view_range: Option<RangeInclusive<u64>>,
}

impl FileRead {
    pub fn open(roots: &Roots, input: &ToolInput) -> Result<Self, FileToolError> {
        let path: String = input.get_required("file_path")?;
        let bounds: Vec<i64> = input.get_optional("view_range")?.unwrap_or_default();
        let view_range = match bounds[..] {
            [] => None,
            [first, ..=0] => Some(first.max(1) as u64..=u64::MAX),
            [first, last] => Some(first.max(1) as u64..=last as u64),
            _ => return Err(FileToolError::InvalidViewRange),
        };
        let (file, size) =
            roots.resolve_path(&path).and_then(|resolved| resolved.open_regular_file()).with_path(&path)?;
        Ok(Self { media_format: detect_media_format(&path, &file), path, file, size, view_range })
    }

    pub fn is_small_text(&self) -> bool {
        self.media_format.is_none() && self.size <= MAX_TEXT_BYTES as u64
    }

    pub fn run(self, limits: &ResourceLimits, cancel: &CancellationToken) -> Result<ToolOutput, FileToolError> {
        match self.media_format {
            Some(format) => self.read_media(format, limits),
            None => self.read_text(cancel),
        }
    }

    fn read_media(self, format: MediaFormat, limits: &ResourceLimits) -> Result<ToolOutput, FileToolError> {
        let Self { path, file, size, view_range, .. } = self;
        if view_range.is_some() {
            return Err(FileToolError::ViewRangeOnMedia);
        }
        let to_error = |error| FileToolError::InvalidMedia { path: path.clone(), error };
        media::check_file_size(format, size).map_err(to_error)?;
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(size).read_to_end(&mut bytes).with_path(&path)?;
        Ok(ToolOutput { content: media::convert_to_blocks(bytes, limits).map_err(to_error)?, is_error: false })
    }

    fn read_text(self, cancel: &CancellationToken) -> Result<ToolOutput, FileToolError> {
        let limit = MAX_TEXT_BYTES;
        if self.view_range.is_none() && self.size > limit as u64 {
            return Err(FileToolError::TextTooLarge { path: self.path, size: self.size, limit });
        }
        let Self { path, file, view_range, .. } = self;
        let line_range = view_range.unwrap_or(1..=u64::MAX);
        let bytes = read_text_lines(&file, &line_range, cancel).with_path(&path)?;
        if bytes.len() > limit {
            let first_line = *line_range.start();
            return Err(match memchr::memchr_iter(b'\n', &bytes[..=limit]).count() as u64 {
                0 => FileToolError::LineTooLong { path, line: first_line, limit },
                fitting_line_count => {
                    let last_fitting_line = first_line + fitting_line_count - 1;
                    FileToolError::RangeTooLarge { path, first_line, last_fitting_line, limit }
                }
            });
        }
        match decode_text(&bytes) {
            Some((text, _)) => Ok(ToolOutput::text(text)),
            None => Err(FileToolError::UnsupportedFormat { path }),
        }
    }
}

/// A file counts as media only if it has a media extension and a media signature. The two need not match.
fn detect_media_format(path: &str, file: &File) -> Option<MediaFormat> {
    let extension = Path::new(path).extension()?.to_str()?.to_ascii_lowercase();
    if !MEDIA_EXTENSIONS.contains(&extension.as_str()) {
        return None;
    }
    let mut signature = [0; SIGNATURE_BYTES];
    let length = file.read_at(&mut signature, 0).ok()?;
    MediaFormat::detect(&signature[..length])
}

/// Like [`read_lines`], but converts UTF-16 to UTF-8 first, because its lines do not end in a single byte.
fn read_text_lines(file: &File, line_range: &RangeInclusive<u64>, cancel: &CancellationToken) -> io::Result<Vec<u8>> {
    let mut reader = BufReader::with_capacity(READ_BUFFER_BYTES, file);
    if is_utf16(reader.fill_buf()?) {
        read_lines(&mut BufReader::with_capacity(READ_BUFFER_BYTES, DecodeReaderBytes::new(reader)), line_range, cancel)
    } else {
        read_lines(&mut reader, line_range, cancel)
    }
}

/// Returns the lines in `line_range`, without the newline of the range's last line.
///
/// It stops reading once the result exceeds [`MAX_TEXT_BYTES`].
fn read_lines(
    reader: &mut dyn BufRead,
    line_range: &RangeInclusive<u64>,
    cancel: &CancellationToken,
) -> io::Result<Vec<u8>> {
    let mut selected = Vec::new();
    let mut line_number = 1;
    while !line_range.is_empty() && selected.len() <= MAX_TEXT_BYTES && !cancel.is_cancelled() {
        let chunk = reader.fill_buf()?;
        if chunk.is_empty() {
            break;
        }
        let mut start_offset = if line_number >= *line_range.start() { 0 } else { chunk.len() };
        for newline_offset in memchr::memchr_iter(b'\n', chunk) {
            if line_number == *line_range.end() {
                selected.extend_from_slice(&chunk[start_offset..newline_offset]);
                return Ok(selected);
            }
            line_number += 1;
            if line_number == *line_range.start() {
                start_offset = newline_offset + 1;
            }
        }
        selected.extend_from_slice(&chunk[start_offset..]);
        let chunk_length = chunk.len();
        reader.consume(chunk_length);
    }
    Ok(selected)
}
