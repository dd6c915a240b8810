//! Request errors, and what a caller may conclude from each.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::serde_helpers::invalid_as_default;

/// Error messages are truncated to this length, because a proxy may respond with a whole HTML page.
const MAX_MESSAGE_CHARS: usize = 500;
const MAX_REQUEST_ID_CHARS: usize = 100;

/// The result of an API request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed request. No variant contains a credential.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The server responded with an error status.
    #[error("{0}")]
    Api(Box<ApiError>),
    /// No connection was established, so the server did not receive the request.
    #[error("cannot connect to the API: {0}")]
    Connect(String),
    /// The connection failed after it was established.
    #[error("the connection to the API failed: {0}")]
    Transport(String),
    /// The response, or the next chunk of a stream or a download, did not arrive within the timeout.
    #[error("the API request timed out")]
    Timeout,
    /// The status was a success, but the body is not what the endpoint returns, for example a proxy's login page.
    #[error("cannot parse the API response: {0}")]
    MalformedResponse(String),
    /// The response body exceeds this limit, in bytes.
    #[error("the API response exceeds the limit of {0} bytes")]
    ResponseTooLarge(usize),
    /// The caller's input is invalid, so no request was sent.
    #[error("{0}")]
    InvalidInput(String),
}

/// A response with an error status.
#[derive(Clone, Debug, Default, thiserror::Error)]
#[error("the API answered {status}: {message}{}", format_request_id(.request_id.as_deref()))]
pub struct ApiError {
    /// The HTTP status code.
    pub status: u16,
    /// `error.type`, or an empty string if the body is not in the API's error format.
    pub kind: String,
    /// `error.message`, or the body itself if it is not in the API's error format. Truncated, and on one line.
    pub message: String,
    /// `error.details`, or null.
    pub details: Value,
    /// The delay in the `retry-after-ms` or `retry-after` header.
    pub retry_after: Option<Duration>,
    /// The `x-should-retry` header.
    pub should_retry: Option<bool>,
    /// The `request-id` header, or else the body's `request_id`. It identifies the request to Anthropic's support.
    pub request_id: Option<String>,
}

/// Returns the suffix that names `request_id` in an error message.
pub(crate) fn format_request_id(request_id: Option<&str>) -> String {
    let format_suffix = |id: &str| format!(" (request-id: {})", to_single_line(id, MAX_REQUEST_ID_CHARS));
    request_id.map(format_suffix).unwrap_or_default()
}

/// Callers log error messages, so text from a response must not contain line breaks.
fn to_single_line(text: &str, max_chars: usize) -> String {
    text.trim().chars().take(max_chars).map(|character| if character.is_control() { ' ' } else { character }).collect()
}

impl ApiError {
    /// Parses a response body, which may come from a proxy and not be JSON.
    pub fn from_body(status: u16, body: &str) -> Self {
        #[derive(Deserialize)]
        struct ErrorBody {
            error: ErrorFields,
            #[serde(default, deserialize_with = "invalid_as_default")]
            request_id: Option<String>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct ErrorFields {
            #[serde(rename = "type", deserialize_with = "invalid_as_default")]
            kind: String,
            #[serde(deserialize_with = "invalid_as_default")]
            message: String,
            details: Value,
        }

        let ErrorBody { error: fields, request_id } = serde_json::from_str(body).unwrap_or_else(|_| ErrorBody {
            error: ErrorFields { message: body.to_owned(), ..ErrorFields::default() },
            request_id: None,
        });
        Self {
            status,
            kind: fields.kind,
            message: to_single_line(&fields.message, MAX_MESSAGE_CHARS),
            details: fields.details,
            request_id,
            ..Self::default()
        }
    }
}

impl From<ApiError> for Error {
    fn from(error: ApiError) -> Self {
        Self::Api(Box::new(error))
    }
}

impl From<reqwest::Error> for Error {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let mut root_cause: &dyn std::error::Error = &error;
        while let Some(source) = root_cause.source() {
            root_cause = source;
        }
        if error.is_connect() {
            Self::Connect(root_cause.to_string())
        } else if error.is_timeout() {
            Self::Timeout
        } else if error.is_builder() {
            Self::InvalidInput(format!("cannot build the HTTP request: {root_cause}"))
        } else {
            Self::Transport(root_cause.to_string())
        }
    }
}

impl Error {
    /// Creates the error for a response with this `status` and `body`.
    pub fn from_body(status: u16, body: &str) -> Self {
        ApiError::from_body(status, body).into()
    }

    /// The error response, if the server sent one.
    pub fn as_api_error(&self) -> Option<&ApiError> {
        match self {
            Self::Api(error) => Some(error),
            _ => None,
        }
    }

    /// The HTTP status code of the error response, if the server sent one.
    pub fn status(&self) -> Option<u16> {
        self.as_api_error().map(|error| error.status)
    }

    /// Whether the same request may succeed later. A 409 is not transient: the stop and memory endpoints use it for a
    /// permanent conflict.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Api(error) => error.should_retry.unwrap_or(matches!(error.status, 408 | 429 | 500..)),
            Self::Connect(_) | Self::Transport(_) | Self::Timeout | Self::MalformedResponse(_) => true,
            Self::ResponseTooLarge(_) | Self::InvalidInput(_) => false,
        }
    }

    /// Whether the server may have processed the request despite this error.
    pub fn may_have_been_processed(&self) -> bool {
        match self {
            Self::Api(error) => matches!(error.status, 408 | 500..),
            Self::Transport(_) | Self::Timeout | Self::MalformedResponse(_) | Self::ResponseTooLarge(_) => true,
            Self::Connect(_) | Self::InvalidInput(_) => false,
        }
    }

    /// Whether the server rejected the credential, with a 401 or a 403.
    pub fn is_unauthorized(&self) -> bool {
        matches!(self.status(), Some(401 | 403))
    }

    /// The delay that the server requested before the next attempt.
    pub fn retry_after(&self) -> Option<Duration> {
        self.as_api_error()?.retry_after
    }

    /// Whether this is the API's 404 for exactly `session_id`. No other 404 proves that the session was deleted.
    pub fn is_session_not_found(&self, session_id: &str) -> bool {
        self.as_api_error().is_some_and(|error| {
            error.status == 404
                && error.kind == "not_found_error"
                && error.message.strip_prefix("Session not found: ") == Some(session_id)
        })
    }
}
