//! The invariants that hold for any bytes from a shell. The unit tests and the fuzzer both assert them.

use std::fs;

use crate::bash::status::StatusDecoder;
use crate::output::sanitizer::Sanitizer;
use crate::output::{Capture, OverflowFiles};

// The limits are small so that short inputs reach every code path.
const MAX_UTF16_UNITS: usize = 24;
const MAX_FILE_BYTES: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CapturedOutput {
    /// The text of the result, with the overflow directory replaced by `DIR`.
    pub result: String,
    /// The content of the overflow file, if one was created.
    pub file_content: Option<String>,
}

/// Panics unless `chunks` give the same output as their concatenation, and that output is sanitized and bounded.
pub fn assert_output_invariants(chunks: &[&[u8]]) {
    let concatenated = chunks.concat();
    assert_eq!(decode_exit_code(chunks), decode_exit_code(&[&concatenated]));

    let text = sanitize_chunks(chunks);
    assert_eq!(text, sanitize_chunks(&[&concatenated]));
    let is_allowed = |character: char| !character.is_control() || matches!(character, '\n' | '\t');
    assert!(text.chars().all(is_allowed));
    if !concatenated.contains(&0x1b) && !concatenated.contains(&b'\r') {
        assert_eq!(text, String::from_utf8_lossy(&concatenated).replace(|character| !is_allowed(character), ""));
    }

    let captured = capture_chunks(chunks);
    assert_eq!(captured, capture_chunks(&[&concatenated]));
    let CapturedOutput { result, file_content } = captured;
    let Some(file_content) = file_content else {
        assert!(text.encode_utf16().count() <= MAX_UTF16_UNITS);
        return assert_eq!(result, text.trim_end_matches('\n'));
    };
    let (before_file_note, _) = result.split_once(" truncated] F").unwrap();
    let (head, _) = before_file_note.rsplit_once("\n\n... [").unwrap();
    let (_, tail) = result.split_once("view_range, or grep) ...").unwrap();
    let tail = tail.trim_prefix("\n\n");
    assert!(head.encode_utf16().count() + tail.encode_utf16().count() <= MAX_UTF16_UNITS);
    assert!(text.starts_with(head) && text.starts_with(&file_content));
    if result.contains("truncated] Full output") {
        assert!(file_content == text && text.trim_end_matches('\n').ends_with(tail));
    }
}

/// Returns the exit code of command number 1.
pub(crate) fn decode_exit_code(chunks: &[&[u8]]) -> Option<u8> {
    let mut decoder = StatusDecoder::default();
    chunks.iter().find_map(|chunk| decoder.push(chunk, 1))
}

pub(crate) fn sanitize_chunks(chunks: &[&[u8]]) -> String {
    let mut sanitizer = Sanitizer::default();
    let mut text = String::new();
    for chunk in chunks {
        sanitizer.push(chunk, &mut text);
    }
    sanitizer.finish(&mut text);
    text
}

pub(crate) fn capture_chunks(chunks: &[&[u8]]) -> CapturedOutput {
    let overflow_files = OverflowFiles::default();
    let mut capture = Capture::new(MAX_UTF16_UNITS, overflow_files.clone());
    capture.max_file_bytes = MAX_FILE_BYTES;
    for chunk in chunks {
        capture.push(chunk);
    }
    let directory = overflow_files.directory();
    let result = capture.take_text().replace(directory.to_str().unwrap(), "DIR");
    let file_content = fs::read_to_string(directory.join("output-1.txt")).ok();
    overflow_files.remove_all();
    CapturedOutput { result, file_content }
}
