//! Sends a tool's output as the result of its call.

use std::borrow::Cow;

use reqwest::Method;
use serde::Serialize;

use crate::body::discard_json_object;
use crate::client::Client;
use crate::content::{Block, ToolOutput};
use crate::error::Result;
use crate::event::{ToolCall, ToolKind};

/// Replaces empty output, because the server rejects empty text.
const NO_OUTPUT: &str = "(no output)";

#[derive(Serialize)]
struct SendEventsBody<'a> {
    events: [ResultEvent<'a>; 1],
}

#[derive(Serialize)]
struct ResultEvent<'a> {
    #[serde(flatten)]
    call_id: CallId<'a>,
    is_error: bool,
    content: Vec<Cow<'a, Block>>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum CallId<'a> {
    #[serde(rename = "user.tool_result")]
    AgentToolset { tool_use_id: &'a str },
    #[serde(rename = "user.custom_tool_result")]
    Custom { custom_tool_use_id: &'a str },
}

impl Client {
    /// Sends `output` as the result of `call`. If the request fails but
    /// [may have been processed](crate::Error::may_have_been_processed), check [`Client::has_tool_result`] before
    /// sending it again.
    pub async fn send_tool_result(&self, session_id: &str, call: &ToolCall, output: &ToolOutput) -> Result<()> {
        let mut content: Vec<_> = output
            .content
            .iter()
            .filter(|block| !matches!(block, Block::Text { text } if text.is_empty()))
            .map(Cow::Borrowed)
            .collect();
        if content.is_empty() {
            content.push(Cow::Owned(Block::text(NO_OUTPUT)));
        }
        let call_id = match call.kind {
            ToolKind::AgentToolset => CallId::AgentToolset { tool_use_id: &call.id },
            ToolKind::Custom => CallId::Custom { custom_tool_use_id: &call.id },
        };
        let body = SendEventsBody { events: [ResultEvent { call_id, is_error: output.is_error, content }] };
        let request = self.build_request(Method::POST, &["sessions", session_id, "events"])?;
        // The response repeats the whole output.
        discard_json_object(self.start_request(request.json(&body)).await?).await
    }
}
