//! The content of a tool result, in the API's format.

use serde::{Deserialize, Serialize};

/// A content block of a tool result.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Block {
    /// Plain text.
    Text {
        /// The text.
        text: String,
    },
    /// An image.
    Image {
        /// The image data.
        source: Source,
    },
    /// A document, such as a PDF.
    Document {
        /// The document data.
        source: Source,
    },
    /// A search result that the model can cite.
    SearchResult {
        /// The URL or other identifier of the result.
        source: String,
        /// The title of the result.
        title: String,
        /// The text blocks of the result.
        content: Vec<Block>,
        /// The citation settings.
        #[serde(default)]
        citations: Citations,
    },
}

/// The data of an image or a document.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Source {
    /// Inline data.
    Base64 {
        /// The MIME type, such as `image/png`.
        media_type: String,
        /// The base64-encoded bytes.
        data: String,
    },
}

/// The citation settings of a search result.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Citations {
    /// Whether the model may cite the result.
    pub enabled: bool,
}

impl Block {
    /// Creates a text block.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    /// Creates an image block from base64-encoded `data`.
    pub fn image(media_type: impl Into<String>, data: String) -> Self {
        let media_type = media_type.into();
        Self::Image { source: Source::Base64 { media_type, data } }
    }

    /// Creates a document block from base64-encoded `data`.
    pub fn document(media_type: impl Into<String>, data: String) -> Self {
        let media_type = media_type.into();
        Self::Document { source: Source::Base64 { media_type, data } }
    }

    /// The total length of the text and the base64 data.
    pub fn byte_count(&self) -> usize {
        match self {
            Self::Text { text } => text.len(),
            Self::Image { source: Source::Base64 { data, .. } }
            | Self::Document { source: Source::Base64 { data, .. } } => data.len(),
            Self::SearchResult { content, .. } => content.iter().map(Self::byte_count).sum(),
        }
    }
}

/// The result of a tool call. Empty output is allowed, and is sent as `(no output)`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct ToolOutput {
    /// The blocks that the model receives.
    pub content: Vec<Block>,
    /// Whether the tool failed.
    pub is_error: bool,
}

impl ToolOutput {
    /// Creates a successful result with one text block.
    pub fn text(text: impl Into<String>) -> Self {
        Self { content: vec![Block::text(text)], is_error: false }
    }

    /// Creates a failed result with one text block.
    pub fn error(text: impl Into<String>) -> Self {
        Self { content: vec![Block::text(text)], is_error: true }
    }

    /// Appends `note` as a separate paragraph after the tool's output.
    pub fn append_note(&mut self, note: &str) {
        match self.content.last_mut() {
            Some(Block::Text { text }) if text.is_empty() => text.push_str(note),
            Some(Block::Text { text }) => text.extend(["\n\n", note]),
            _ => self.content.push(Block::text(note)),
        }
    }

    /// The total length of the text and the base64 data.
    pub fn byte_count(&self) -> usize {
        self.content.iter().map(Block::byte_count).sum()
    }
}
