//! The errors of the file tools.

use std::io;
use std::path::PathBuf;

use tool_protocol::EditError;
use tool_protocol::input::InputError;

use crate::media::MediaError;

/// Why a file tool failed. The model reads the message, after the tool's name.
#[derive(Debug, thiserror::Error)]
pub enum FileToolError {
    #[error("there is no such tool")]
    UnknownTool,
    #[error(transparent)]
    Input(#[from] InputError),
    #[error("{}: {path:?}", describe_io_error(error))]
    Io { path: String, error: io::Error },
    #[error(transparent)]
    Panic(#[from] tokio::task::JoinError),

    // `write` and `edit`
    #[error("inside a read-only directory: {path:?}. Write a copy elsewhere, such as under {workdir:?}.")]
    ReadOnlyRoot { path: String, workdir: PathBuf },
    #[error(transparent)]
    Edit(#[from] EditError),

    // `read`
    #[error("view_range must be [start_line, end_line]")]
    InvalidViewRange,
    #[error("view_range is not supported for images and PDFs")]
    ViewRangeOnMedia,
    #[error("{path} cannot be shown: {error}")]
    InvalidMedia { path: String, error: MediaError },
    #[error("{path} is {size} bytes, over the {limit}-byte limit. Read a part with view_range, such as [1, 500].")]
    TextTooLarge { path: String, size: u64, limit: usize },
    #[error("line {line} of {path} alone is over the {limit}-byte limit. Use bash to see a part.")]
    LineTooLong { path: String, line: u64, limit: usize },
    #[error(
        "these lines of {path} are over the {limit}-byte limit. \
         A view_range that fits is [{first_line}, {last_fitting_line}]."
    )]
    RangeTooLarge { path: String, first_line: u64, last_fitting_line: u64, limit: usize },
    #[error(
        "{path} is binary: not UTF-8 or other text, nor named and encoded as a PNG, JPEG, GIF, WebP or PDF. Use bash."
    )]
    UnsupportedFormat { path: String },

    // `glob`
    #[error("'..' is not permitted in the pattern")]
    ParentInPattern,
    #[error("the pattern must have 1 to {limit} bytes")]
    PatternLength { limit: usize },
    #[error("invalid pattern: {}", .0.kind())]
    InvalidGlob(#[from] globset::Error),

    // `grep`
    #[error("invalid regex: {0}")]
    InvalidRegex(#[from] grep_regex::Error),
}

/// Adds the path, as the model wrote it, to an I/O error.
pub trait IoResultExt<T> {
    fn with_path(self, path: &str) -> Result<T, FileToolError>;
}

impl<T> IoResultExt<T> for io::Result<T> {
    fn with_path(self, path: &str) -> Result<T, FileToolError> {
        self.map_err(|error| FileToolError::Io { path: path.to_owned(), error })
    }
}

/// Formats an operating system error in lower case and without its number, such as `no such file or directory`.
fn describe_io_error(error: &io::Error) -> String {
    let message = error.to_string();
    match message.split_once(" (os error") {
        Some((description, _)) => description.to_lowercase(),
        None => message,
    }
}
