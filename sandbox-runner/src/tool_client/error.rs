//! The errors that make every tool of a session unavailable.

/// Why the tool server cannot run any call.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ToolClientError {
    /// The tool server did not start, did not reconnect or was shut down. The string describes which.
    #[error("the tool server is unavailable: {0}")]
    Unavailable(String),
    /// The tool server could not apply the session's configuration. The string describes the cause.
    #[error("the tools cannot be configured: {0}")]
    Configuration(String),
}
