//! The `write` and `edit` tools as pure functions from a file's old content to its new content.
//!
//! The tool server applies them to files. The runner applies them to memories, because it must upload the new content
//! before the file changes.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use serde_json::value::RawValue;

use crate::input::{InputError, ToolInput};
use crate::nearest_match::describe_nearest_match;
use crate::paths::{normalize_path, validate_file_path};
use crate::text::decode_text;

/// The size of the largest file that `edit` accepts.
pub const MAX_EDIT_BYTES: usize = 16 << 20;
/// How many lines of an ambiguous `old_string` an error lists.
const MAX_LISTED_MATCHES: usize = 10;

const NOTHING_SIMILAR_HINT: &str = "Nothing in the file is similar. Read it again.";

/// A `write` or `edit` call with valid input.
#[derive(Clone, Debug)]
pub struct FileChange {
    file_path: String,
    operation: Operation,
}

#[derive(Clone, Debug)]
enum Operation {
    Write { content: String },
    Edit(Edit),
}

#[derive(Clone, Debug)]
struct Edit {
    old_string: String,
    new_string: String,
    replace_all: bool,
}

/// The result of [`FileChange::apply`].
#[derive(Debug, PartialEq, Eq)]
pub struct AppliedChange {
    /// The file's new content.
    pub content: Vec<u8>,
    /// The tool's output for the model.
    pub message: String,
}

/// Why an `edit` does not apply to a file. The model reads the message, after the prefix `edit: `.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("no such file or directory: {path:?}")]
    FileNotFound { path: String },
    #[error("{path} exceeds the {MAX_EDIT_BYTES}-byte limit; change it with bash")]
    FileTooLarge { path: String },
    #[error("{path} is a binary file; change it with bash")]
    BinaryFile { path: String },
    #[error(
        "{path} is not UTF-8, so it is edited as Windows-1252, which lacks a character of new_string. \
         Use only Latin-1 characters, or convert the file with iconv."
    )]
    UnencodableCharacter { path: String },
    #[error("old_string not found in {path}. {hint}")]
    NoMatch { path: String, hint: String },
    #[error(
        "old_string appears {match_count} times in {path} (must be unique), first in lines {line_numbers:?}. \
         Include more of the surrounding text, or set replace_all."
    )]
    AmbiguousMatch { path: String, match_count: usize, line_numbers: Vec<usize> },
    #[error("{match_count} replacements would make {path} {new_size} bytes, over the {MAX_EDIT_BYTES}-byte limit")]
    ResultTooLarge { path: String, match_count: usize, new_size: usize },
}

impl FileChange {
    /// Returns `None` for any other tool, and for invalid input. The tool server reports the error for such input.
    pub fn parse(tool_name: &str, input: &RawValue) -> Option<Self> {
        let parse_fields = match tool_name {
            "write" => Self::parse_write,
            "edit" => Self::parse_edit,
            _ => return None,
        };
        parse_fields(&ToolInput::parse(input).ok()?).ok()
    }

    pub fn parse_write(input: &ToolInput) -> Result<Self, InputError> {
        Self::new(input, Operation::Write { content: input.get_required("content")? })
    }

    pub fn parse_edit(input: &ToolInput) -> Result<Self, InputError> {
        let old_string: String = input.get_required("old_string")?;
        if old_string.is_empty() {
            return Err(InputError::EmptyField("old_string"));
        }
        let new_string = input.get_required("new_string")?;
        let replace_all = input.get_optional("replace_all")?.unwrap_or(false);
        Self::new(input, Operation::Edit(Edit { old_string, new_string, replace_all }))
    }

    fn new(input: &ToolInput, operation: Operation) -> Result<Self, InputError> {
        let file_path: String = input.get_required("file_path")?;
        match validate_file_path(&file_path) {
            Ok(()) => Ok(Self { file_path, operation }),
            Err(error) => Err(InputError::InvalidPath { path: file_path, error }),
        }
    }

    /// The `file_path` field, as the model wrote it.
    pub fn file_path(&self) -> &str {
        &self.file_path
    }

    /// Returns the absolute path of the file, with `..` collapsed and no symlink followed.
    pub fn resolve_path(&self, workdir: &Path) -> PathBuf {
        normalize_path(workdir, &self.file_path)
    }

    /// Whether [`Self::apply`] needs the file's old content.
    pub fn is_edit(&self) -> bool {
        matches!(self.operation, Operation::Edit(_))
    }

    /// Computes the new content. `old_content` is `None` if the file does not exist. A `write` never fails.
    pub fn apply(&self, old_content: Option<&[u8]>) -> Result<AppliedChange, EditError> {
        let path = &self.file_path;
        match (&self.operation, old_content) {
            (Operation::Write { content }, _) => Ok(AppliedChange {
                content: content.clone().into_bytes(),
                message: format!("wrote {} bytes to {path}", content.len()),
            }),
            (Operation::Edit(edit), Some(old_content)) => edit.apply(path.clone(), old_content),
            (Operation::Edit(_), None) => Err(EditError::FileNotFound { path: path.clone() }),
        }
    }
}

impl Edit {
    fn apply(&self, path: String, old_content: &[u8]) -> Result<AppliedChange, EditError> {
        if old_content.len() > MAX_EDIT_BYTES {
            return Err(EditError::FileTooLarge { path });
        }
        let Some((text, encoding)) = decode_text(old_content) else {
            return Err(EditError::BinaryFile { path });
        };
        let text = &*text;
        let [old_string, new_string] = convert_line_endings(text, [&self.old_string, &self.new_string]);
        let match_count = text.matches(&*old_string).count();
        let unchanged_bytes = text.len() - match_count * old_string.len();
        let new_size = unchanged_bytes.saturating_add(match_count.saturating_mul(new_string.len()));
        match match_count {
            0 => {
                let hint = describe_nearest_match(text, &old_string).unwrap_or_else(|| NOTHING_SIMILAR_HINT.into());
                Err(EditError::NoMatch { path, hint })
            }
            2.. if !self.replace_all => {
                Err(EditError::AmbiguousMatch { path, match_count, line_numbers: list_match_lines(text, &old_string) })
            }
            2.. if new_size > MAX_EDIT_BYTES => Err(EditError::ResultTooLarge { path, match_count, new_size }),
            _ => match encoding.encode_text(text.replace(&*old_string, &new_string)) {
                Some(content) => {
                    Ok(AppliedChange { content, message: format!("edited {path} ({match_count} replacement(s))") })
                }
                None => Err(EditError::UnencodableCharacter { path }),
            },
        }
    }
}

/// Returns the line numbers of the first [`MAX_LISTED_MATCHES`] occurrences of `pattern`.
fn list_match_lines(text: &str, pattern: &str) -> Vec<usize> {
    let matches = text.match_indices(pattern).take(MAX_LISTED_MATCHES);
    matches.map(|(offset, _)| text[..offset].matches('\n').count() + 1).collect()
}

/// Converts LF to CRLF in `strings` if every line of `file_text` ends in CRLF and neither string contains a CR.
fn convert_line_endings<'a>(file_text: &str, strings: [&'a str; 2]) -> [Cow<'a, str>; 2] {
    let crlf_count = file_text.matches("\r\n").count();
    let is_crlf_file = crlf_count > 0 && crlf_count == file_text.matches('\n').count();
    if is_crlf_file && !strings.iter().any(|string| string.contains('\r')) {
        strings.map(|string| string.replace('\n', "\r\n").into())
    } else {
        strings.map(Cow::Borrowed)
    }
}
