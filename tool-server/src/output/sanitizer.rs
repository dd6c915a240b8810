//! Decodes a byte stream as UTF-8, and removes terminal escape sequences and control characters.
//!
//! Text after a carriage return replaces its line, so that only the last frame of a progress bar remains. The text
//! does not depend on how the stream is split into chunks.

use std::mem;

const ESC: char = '\x1b';
const BELL: char = '\x07';
const STRING_TERMINATOR: char = '\u{9c}';
/// A longer line is output before it ends, so a carriage return cannot replace it and starts a new line instead.
const MAX_REPLACEABLE_LINE_BYTES: usize = 16 << 10;

/// The parser's position in an ECMA-48 escape sequence.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Text,
    /// After ESC.
    Escape,
    /// After ESC and an intermediate byte, as in `ESC ( B`.
    EscapeIntermediate,
    /// After `ESC [`, which starts a colour code, for example.
    ControlSequence,
    /// After `ESC ]` or another string introducer, which starts a window title or a hyperlink, for example.
    ControlString,
}

#[derive(Default)]
pub struct Sanitizer {
    state: State,
    /// The leading bytes of a character whose remaining bytes are in the next chunk.
    incomplete_character: Vec<u8>,
    line: CurrentLine,
}

/// Holds back the line that has no newline yet.
#[derive(Default)]
struct CurrentLine {
    held_text: String,
    /// The line has exceeded [`MAX_REPLACEABLE_LINE_BYTES`], so none of it is held.
    is_too_long: bool,
    /// No text has followed the last carriage return yet.
    has_carriage_return: bool,
}

impl CurrentLine {
    /// Appends `text`, which has no control character other than tab and newline.
    fn push_text(&mut self, text: &str, output: &mut String) {
        if text.is_empty() {
            return;
        }
        if mem::take(&mut self.has_carriage_return) && !text.starts_with('\n') {
            self.held_text.clear();
            if mem::take(&mut self.is_too_long) {
                output.push('\n');
            }
        }
        let (complete_lines, remainder) = text.split_at(text.rfind('\n').map_or(0, |offset| offset + 1));
        if !complete_lines.is_empty() {
            self.flush_text(output);
            output.push_str(complete_lines);
            self.is_too_long = false;
        }
        self.is_too_long |= self.held_text.len() + remainder.len() > MAX_REPLACEABLE_LINE_BYTES;
        if self.is_too_long {
            self.flush_text(output);
            output.push_str(remainder);
        } else {
            self.held_text.push_str(remainder);
        }
    }

    fn flush_text(&mut self, output: &mut String) {
        output.push_str(&self.held_text);
        self.held_text.clear();
    }
}

impl Sanitizer {
    /// Appends the sanitized text of `bytes` to `output`. The last line may be held back until it ends.
    pub fn push(&mut self, mut bytes: &[u8], output: &mut String) {
        while !self.incomplete_character.is_empty()
            && let Some((&byte, remaining)) = bytes.split_first()
        {
            let mut character_bytes = mem::take(&mut self.incomplete_character);
            character_bytes.push(byte);
            self.decode_bytes(&character_bytes, output);
            bytes = remaining;
        }
        self.decode_bytes(bytes, output);
    }

    /// Ends the stream, and resets the sanitizer for another.
    pub fn finish(&mut self, output: &mut String) {
        if !self.incomplete_character.is_empty() {
            self.push_character(char::REPLACEMENT_CHARACTER, output);
        }
        self.line.flush_text(output);
        *self = Self::default();
    }

    fn decode_bytes(&mut self, bytes: &[u8], output: &mut String) {
        // On valid input, which is the usual case, this is much faster than `utf8_chunks`.
        if let Ok(text) = str::from_utf8(bytes) {
            return self.push_text(text, output);
        }
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            self.push_text(chunk.valid(), output);
            let invalid = chunk.invalid();
            let is_incomplete = || str::from_utf8(invalid).is_err_and(|error| error.error_len().is_none());
            if chunks.peek().is_none() && is_incomplete() {
                self.incomplete_character = invalid.to_vec();
            } else if !invalid.is_empty() {
                self.push_character(char::REPLACEMENT_CHARACTER, output);
            }
        }
    }

    fn push_text(&mut self, text: &str, output: &mut String) {
        // 0xC2 is the first byte of every C1 control character. The operators and the fold do not short-circuit, so
        // that the compiler can vectorize the loop.
        let may_be_control =
            |byte: u8| (byte < b' ') & (byte != b'\n') & (byte != b'\t') | (byte == 0x7f) | (byte == 0xc2);
        if self.state == State::Text && !text.bytes().fold(false, |found, byte| found | may_be_control(byte)) {
            self.line.push_text(text, output);
        } else {
            text.chars().for_each(|character| self.push_character(character, output));
        }
    }

    fn push_character(&mut self, character: char, output: &mut String) {
        self.state = match (self.state, character) {
            (_, ESC) => State::Escape,
            (State::Escape, '[') | (State::ControlSequence, ' '..='?') => State::ControlSequence,
            (State::Escape, ']' | 'P' | 'X' | '^' | '_') => State::ControlString,
            (State::Escape | State::EscapeIntermediate, ' '..='/') => State::EscapeIntermediate,
            (State::Escape | State::EscapeIntermediate | State::ControlSequence, '0'..='~') => State::Text,
            (State::ControlString, BELL | STRING_TERMINATOR) => State::Text,
            // An unterminated control string ends at the next newline.
            (State::ControlString, _) if character != '\n' => State::ControlString,
            _ => {
                if character == '\r' {
                    self.line.has_carriage_return = true;
                } else if !character.is_control() || matches!(character, '\n' | '\t') {
                    self.line.push_text(character.encode_utf8(&mut [0; 4]), output);
                }
                State::Text
            }
        };
    }
}
