//! Classifies the errors of the MCP library, and describes them in terms that a user can act on.
//!
//! The library's own messages contain Rust type names, and can contain the server's URL, which may have a token.

use std::error::Error;
use std::iter;

use reqwest::StatusCode;
use rmcp::service::{ClientInitializeError, ServiceError};
use rmcp::transport::DynamicTransportError;
use rmcp::transport::streamable_http_client::StreamableHttpError;
use tool_protocol::framing::MAX_FRAME_BYTES;

/// The size limit of one message from a server. A larger result could not be sent to the runner.
pub const MAX_MESSAGE_BYTES: usize = MAX_FRAME_BYTES;
const MAX_QUOTED_CHARS: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FailureKind {
    /// The server is unreachable or overloaded, or the connection to it was closed.
    Disconnected,
    /// The server responded with a protocol error, so it may require another protocol revision.
    Rejected,
    /// Repeating the request would not help.
    Permanent,
}

pub struct Failure {
    pub kind: FailureKind,
    pub cause: String,
}

impl Failure {
    pub fn permanent(cause: impl ToString) -> Self {
        Self { kind: FailureKind::Permanent, cause: cause.to_string() }
    }

    fn disconnected(cause: impl ToString) -> Self {
        Self { kind: FailureKind::Disconnected, cause: cause.to_string() }
    }

    fn rejected(cause: String) -> Self {
        Self { kind: FailureKind::Rejected, cause }
    }

    fn connection_closed() -> Self {
        Self::disconnected("it closed the connection without a response")
    }

    fn invalid_response() -> Self {
        Self::permanent("its response is not a valid MCP message")
    }

    fn response_too_large() -> Self {
        Self::permanent(format!("its response exceeds the limit of {} MiB", MAX_MESSAGE_BYTES >> 20))
    }

    fn from_status(status_code: u16) -> Self {
        let Ok(status) = StatusCode::from_u16(status_code) else { return Self::invalid_response() };
        let cause = format!("it answered HTTP {status}");
        match status_code {
            300..=399 => Self::permanent(format!("{cause}; only a 307 or 308 redirect within its origin is followed")),
            401 | 403 => Self::permanent(cause),
            408 | 429 | 502..=504 => Self::disconnected(cause),
            _ => Self::rejected(cause),
        }
    }
}

impl From<&ClientInitializeError> for Failure {
    fn from(error: &ClientInitializeError) -> Self {
        match error {
            ClientInitializeError::TransportError { error, .. } => error.into(),
            ClientInitializeError::LegacyFallbackFailed { fallback, .. } => fallback.as_ref().into(),
            ClientInitializeError::ConnectionClosed(_) => Self::connection_closed(),
            ClientInitializeError::JsonRpcError(error) => {
                Self::rejected(format!("it rejected the handshake: {}", quote_text(&error.message)))
            }
            ClientInitializeError::NoCompatibleProtocolVersion { server_supported, .. } => {
                let revisions = Vec::from_iter(server_supported.iter().map(ToString::to_string)).join(", ");
                Self::rejected(format!("its protocol revisions are not supported: {}", quote_text(&revisions)))
            }
            ClientInitializeError::ResponseTooLarge { .. } => Self::response_too_large(),
            _ => Self { kind: FailureKind::Rejected, ..Self::invalid_response() },
        }
    }
}

impl From<&ServiceError> for Failure {
    fn from(error: &ServiceError) -> Self {
        match error {
            ServiceError::McpError(error) => Self::rejected(quote_text(&error.message)),
            ServiceError::TransportSend(error) => error.into(),
            // The library also reports an oversized server-sent event in this way.
            ServiceError::TransportClosed => {
                Self::disconnected(format!("it closed the connection, or {}", Self::response_too_large().cause))
            }
            ServiceError::ResponseTooLarge { .. } => Self::response_too_large(),
            ServiceError::UnexpectedResponse | ServiceError::ResponseDecode { .. } => Self::invalid_response(),
            other => Self::permanent(quote_text(&other.to_string())),
        }
    }
}

impl From<&DynamicTransportError> for Failure {
    fn from(DynamicTransportError { error, .. }: &DynamicTransportError) -> Self {
        let Some(http_error) = error.downcast_ref::<StreamableHttpError<reqwest::Error>>() else {
            return Self::disconnected(find_root_cause(&**error));
        };
        match http_error {
            StreamableHttpError::Client(error) => match error.status() {
                Some(status) => Self::from_status(status.as_u16()),
                // Only the outermost message contains the URL.
                None => error
                    .source()
                    .map_or_else(Self::connection_closed, |source| Self::disconnected(find_root_cause(source))),
            },
            StreamableHttpError::HttpStatus(error) => Self::from_status(error.status),
            StreamableHttpError::AuthRequired(_) => Self::from_status(401),
            StreamableHttpError::InsufficientScope(_) => Self::from_status(403),
            // The library reports any other status only as `HTTP <status> <reason>: <body>`.
            StreamableHttpError::UnexpectedServerResponse(message) => {
                let status_code = message.strip_prefix("HTTP ").and_then(|text| text.get(..3)?.parse().ok());
                status_code.map_or_else(Self::invalid_response, Self::from_status)
            }
            StreamableHttpError::ResponseBodyTooLarge { .. } => Self::response_too_large(),
            StreamableHttpError::UnexpectedContentType(_) | StreamableHttpError::Deserialize(_) => {
                Self::invalid_response()
            }
            other => Self::disconnected(find_root_cause(other)),
        }
    }
}

fn find_root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

fn quote_text(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARS).collect()
}
