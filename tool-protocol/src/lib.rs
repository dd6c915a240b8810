//! The messages between the runner and its tool server, and the rules that both sides apply.
//!
//! The runner holds the session's credentials, and the tool server runs the agent's commands. The Unix socket
//! between them is a trust boundary: no message carries an API credential, and the runner validates every reply.
//!
//! | Item | Purpose |
//! |---|---|
//! | [`Request`], [`Reply`] | The messages to and from the tool server |
//! | [`hooks`] | The messages to and from the hook server |
//! | [`framing`] | How a message is encoded on either socket |
//! | [`ToolOutput`], [`media`] | The content of a result, and its size limits |
//! | [`bash`], [`notes`] | A `bash` call's timeout and a shell's saved state; shared sentences for the agent |
//! | [`FileChange`], [`input`], [`paths`], [`text`] | Tool input, which the runner also parses for memory stores |

pub mod bash;
mod environment;
mod file_change;
pub mod framing;
pub mod hooks;
pub mod input;
pub mod media;
mod messages;
mod nearest_match;
pub mod notes;
pub mod paths;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
pub mod text;
mod tool_output;

pub use environment::{done_file_path, list_public_variables};
pub use file_change::{AppliedChange, EditError, FileChange, MAX_EDIT_BYTES};
pub use messages::{
    CallId, CallRequest, CallResult, CallStatus, McpStatus, Reply, Request, Root, SessionConfig, ThreadId,
};
pub use tool_output::{Block, MediaSource, ToolOutput};
