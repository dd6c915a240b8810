//! Converts a program's output to sanitized text of bounded size.

mod capture;
mod overflow_files;
mod reader;
pub mod sanitizer;

pub use capture::Capture;
pub use overflow_files::OverflowFiles;
pub use reader::OutputReader;

/// Appends a `note` from the server to a program's output, in brackets and on its own line.
pub fn append_note(text: &mut String, note: impl std::fmt::Display) {
    let separator = if text.is_empty() { "" } else { "\n" };
    text.push_str(&format!("{separator}[{note}]"));
}
