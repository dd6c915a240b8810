//! Reads and parses the body of a response.

use reqwest::Response;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, format_request_id};

/// A request that sends events may carry 32 MB, and the server returns those events in responses and streams.
pub(crate) const MAX_BODY_BYTES: usize = 48 << 20;

pub(crate) struct Body {
    pub bytes: Vec<u8>,
    pub request_id: Option<String>,
}

impl Body {
    pub async fn read(mut response: Response, max_bytes: usize) -> Result<Self> {
        let content_length = check_content_length(&response, max_bytes)?;
        let mut bytes = Vec::with_capacity(content_length.unwrap_or(0));
        while let Some(chunk) = response.chunk().await? {
            if bytes.len() + chunk.len() > max_bytes {
                return Err(Error::ResponseTooLarge(max_bytes));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(Self { bytes, request_id: get_request_id(&response) })
    }

    pub fn parse_json<T: DeserializeOwned>(&self) -> Result<T> {
        parse_json(&self.bytes, || self.request_id.clone())
    }
}

/// Returns the response's `Content-Length`, and fails if it exceeds `max_bytes`.
pub(crate) fn check_content_length(response: &Response, max_bytes: usize) -> Result<Option<usize>> {
    match response.content_length() {
        Some(length) if length > max_bytes as u64 => Err(Error::ResponseTooLarge(max_bytes)),
        length => Ok(length.map(|length| length as usize)),
    }
}

/// Reads the body without storing it. Fails unless it is enclosed in braces, which a proxy's login page is not.
pub(crate) async fn discard_json_object(mut response: Response) -> Result<()> {
    let (mut first_byte, mut last_byte) = (None, None);
    while let Some(chunk) = response.chunk().await? {
        let text = chunk.trim_ascii();
        first_byte = first_byte.or(text.first().copied());
        last_byte = text.last().copied().or(last_byte);
    }
    if (first_byte, last_byte) == (Some(b'{'), Some(b'}')) {
        return Ok(());
    }
    let suffix = format_request_id(get_request_id(&response).as_deref());
    Err(Error::MalformedResponse(format!("not a JSON object{suffix}")))
}

/// The error omits serde's message, which can quote a value such as a work secret.
pub(crate) fn parse_json<T: DeserializeOwned>(
    json: &[u8],
    get_request_id: impl FnOnce() -> Option<String>,
) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| {
        let cause = if error.is_data() { "JSON with an unexpected structure" } else { "invalid JSON" };
        let suffix = format_request_id(get_request_id().as_deref());
        Error::MalformedResponse(format!("{cause} at line {}, column {}{suffix}", error.line(), error.column()))
    })
}

pub(crate) fn get_request_id(response: &Response) -> Option<String> {
    Some(response.headers().get("request-id")?.to_str().ok()?.to_owned())
}
