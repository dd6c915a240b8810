//! Converts the result of an MCP tool to a [`ToolOutput`].

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{CallToolResult, ContentBlock, ResourceContents};
use runner_protocol::ResourceLimits;
use tokio::task::spawn_blocking;
use tool_protocol::{Block, MediaSource, ToolOutput};

use super::limits::MAX_OUTPUT_UTF16_UNITS;
use crate::context::ExecutionContext;
use crate::media;
use crate::output::{Capture, OverflowFiles};

const UNSUPPORTED_CONTENT_REASON: &str = "it is not text, an image or a PDF";
const DECODER_PANIC_REASON: &str = "an image or a PDF in it cannot be decoded";

pub async fn convert_result(result: CallToolResult, context: &ExecutionContext) -> ToolOutput {
    let mut content: Vec<_> = result.content.into_iter().map(convert_block).collect();
    if content.is_empty() {
        content.extend(result.structured_content.map(|json| Block::text(json.to_string())));
    }
    if content.iter().any(|block| block.as_text().is_none()) {
        let limits = context.limits;
        let validate_all = move || Vec::from_iter(content.into_iter().flat_map(|block| validate_media(block, &limits)));
        content = spawn_blocking(validate_all).await.unwrap_or_else(|_| vec![Block::placeholder(DECODER_PANIC_REASON)]);
    }
    let mut output = ToolOutput { content, is_error: result.is_error.unwrap_or(false) };
    if output.count_text_bytes() > MAX_OUTPUT_UTF16_UNITS {
        truncate_text(&mut output.content, &context.overflow_files);
    }
    output
}

/// Scales an image that is too large, and replaces an invalid image or document with a placeholder.
fn validate_media(block: Block, limits: &ResourceLimits) -> Vec<Block> {
    let (Block::Image { source } | Block::Document { source }) = &block else { return vec![block] };
    let MediaSource::Base64 { data, .. } = source;
    match BASE64_STANDARD.decode(data) {
        Ok(bytes) => {
            media::convert_to_blocks(bytes, limits).unwrap_or_else(|error| vec![Block::placeholder(&error.to_string())])
        }
        Err(_) => vec![Block::placeholder("it is not valid base64")],
    }
}

/// Replaces the text blocks with one block, at the start, that holds the head and the tail of their text.
fn truncate_text(content: &mut Vec<Block>, overflow_files: &OverflowFiles) {
    let mut capture = Capture::new(MAX_OUTPUT_UTF16_UNITS, overflow_files.clone());
    for text in content.iter().filter_map(Block::as_text) {
        capture.push(text.as_bytes());
        capture.push(b"\n");
    }
    content.retain(|block| block.as_text().is_none());
    content.insert(0, Block::text(capture.take_text()));
}

fn convert_block(block: ContentBlock) -> Block {
    match block {
        ContentBlock::Text(text) => Block::text(text.text),
        ContentBlock::Image(image) => Block::image(image.mime_type, image.data),
        ContentBlock::ResourceLink(link) => Block::text(format!("[resource {}: {}]", link.name, link.uri)),
        ContentBlock::Resource(embedded) => convert_resource(embedded.resource),
        _ => Block::placeholder(UNSUPPORTED_CONTENT_REASON),
    }
}

fn convert_resource(contents: ResourceContents) -> Block {
    match contents {
        ResourceContents::TextResourceContents { text, .. } => Block::text(text),
        ResourceContents::BlobResourceContents { blob, mime_type, .. } => match mime_type.unwrap_or_default() {
            media_type if media_type.starts_with("text/") => match BASE64_STANDARD.decode(blob) {
                Ok(bytes) => Block::text(String::from_utf8_lossy_owned(bytes)),
                Err(_) => Block::placeholder(UNSUPPORTED_CONTENT_REASON),
            },
            media_type => Block::document(media_type, blob),
        },
        _ => Block::placeholder(UNSUPPORTED_CONTENT_REASON),
    }
}
