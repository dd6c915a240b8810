//! Decodes the line that the shell prints after each command: `:<command number>:<exit code>`.
//!
//! These lines have their own pipe, so a command's output need not be scanned and cannot be mistaken for one. Anything
//! else on that pipe, such as a warning at start-up, is skipped.

use std::collections::VecDeque;

/// Longer than any status line.
const MAX_LINE_BYTES: usize = 32;

#[derive(Default)]
pub struct StatusDecoder {
    /// The last [`MAX_LINE_BYTES`] of the current line.
    line: VecDeque<u8>,
}

impl StatusDecoder {
    /// Returns the exit code of the command `command_number`, if `bytes` complete its status line.
    pub fn push(&mut self, bytes: &[u8], command_number: u64) -> Option<u8> {
        let mut exit_code = None;
        for &byte in bytes {
            if byte == b'\n' {
                exit_code = exit_code.or(parse_status_line(self.line.make_contiguous(), command_number));
                self.line.clear();
                continue;
            }
            if self.line.len() == MAX_LINE_BYTES {
                self.line.pop_front();
            }
            self.line.push_back(byte);
        }
        exit_code
    }
}

fn parse_status_line(line: &[u8], command_number: u64) -> Option<u8> {
    let line = String::from_utf8_lossy(line);
    let (_, exit_code) = line.rsplit_once(&format!(":{command_number}:"))?;
    exit_code.parse().ok()
}
