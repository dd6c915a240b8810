//! The content of a tool's result, as the tool server sends it.
//!
//! The API client has similar types. These are separate so that the tool server does not depend on that client, and
//! so that the runner cannot post a reply without validating and converting it first.

use serde::{Deserialize, Serialize};

/// What a tool returns to the model.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct ToolOutput {
    pub content: Vec<Block>,
    pub is_error: bool,
}

impl ToolOutput {
    /// A successful output with one text block.
    pub fn text(text: impl Into<String>) -> Self {
        Self { content: vec![Block::text(text)], is_error: false }
    }

    /// An error output with one text block.
    pub fn error(text: impl Into<String>) -> Self {
        Self { content: vec![Block::text(text)], is_error: true }
    }

    /// Returns the total length of the text blocks.
    pub fn count_text_bytes(&self) -> usize {
        self.content.iter().filter_map(Block::as_text).map(str::len).sum()
    }
}

/// One part of a [`ToolOutput`].
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Block {
    Text { text: String },
    Image { source: MediaSource },
    Document { source: MediaSource },
}

/// The data of an image or a document.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MediaSource {
    Base64 { media_type: String, data: String },
}

impl Block {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    pub fn image(media_type: impl Into<String>, base64_data: String) -> Self {
        Self::Image { source: MediaSource::Base64 { media_type: media_type.into(), data: base64_data } }
    }

    pub fn document(media_type: impl Into<String>, base64_data: String) -> Self {
        Self::Document { source: MediaSource::Base64 { media_type: media_type.into(), data: base64_data } }
    }

    /// A text block that replaces a block which cannot be sent to the model, and gives the `reason`.
    pub fn placeholder(reason: &str) -> Self {
        Self::text(format!("[A part of the result was left out: {reason}.]"))
    }

    pub fn as_text(&self) -> Option<&str> {
        match self {
            Self::Text { text } => Some(text),
            Self::Image { .. } | Self::Document { .. } => None,
        }
    }
}
