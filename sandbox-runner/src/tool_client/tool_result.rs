//! Converts the tool server's untrusted results into results that the API accepts.

use agents_api::ToolOutput;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tool_protocol::media::MediaFormat;
use tool_protocol::{Block, CallResult, CallStatus, MediaSource};

use super::result_budget::Reservation;

/// Higher than the output limit of every tool, so only a faulty or compromised server exceeds it.
const MAX_TEXT_BYTES: usize = 1 << 20;

/// The result of a tool call, ready to be posted to the API.
#[derive(Clone, Debug)]
pub struct ToolResult {
    pub output: ToolOutput,
    pub status: CallStatus,
    /// Set for a large result. Keep it until `output` is dropped.
    pub reservation: Option<Reservation>,
}

impl From<ToolOutput> for ToolResult {
    fn from(output: ToolOutput) -> Self {
        Self { output, status: CallStatus::Completed, reservation: None }
    }
}

/// Replaces each block that the API would reject with a placeholder that gives the reason.
impl From<CallResult> for ToolResult {
    fn from(CallResult { output, status }: CallResult) -> Self {
        let is_error = output.is_error;
        let validate_block = |block| match block {
            Block::Text { .. } => Ok(block),
            _ if is_error => Err("an error result holds only text"),
            Block::Image { source } | Block::Document { source } => validate_media(source),
        };
        let blocks = output.content.into_iter().map(|block| validate_block(block).unwrap_or_else(Block::placeholder));
        let validated = tool_protocol::ToolOutput { content: blocks.collect(), is_error };
        let output = if validated.count_text_bytes() > MAX_TEXT_BYTES {
            ToolOutput::error(format!("the result has more than {} MiB of text", MAX_TEXT_BYTES >> 20))
        } else {
            ToolOutput { content: validated.content.into_iter().map(to_api_block).collect(), is_error }
        };
        Self { output, status, reservation: None }
    }
}

/// Returns a block whose media type is detected from the data. The declared media type is ignored.
fn validate_media(MediaSource::Base64 { data, .. }: MediaSource) -> Result<Block, &'static str> {
    let bytes = BASE64_STANDARD.decode(&data).map_err(|_| "it is not valid base64")?;
    let format = MediaFormat::detect(&bytes).ok_or("it is not a PNG, JPEG, GIF, WebP or PDF")?;
    if bytes.len() > format.max_bytes() {
        return Err("it is over the size limit for images or PDFs");
    }
    Ok(format.to_block(data))
}

fn to_api_block(block: Block) -> agents_api::Block {
    match block {
        Block::Text { text } => agents_api::Block::text(text),
        Block::Image { source: MediaSource::Base64 { media_type, data } } => agents_api::Block::image(media_type, data),
        Block::Document { source: MediaSource::Base64 { media_type, data } } => {
            agents_api::Block::document(media_type, data)
        }
    }
}
