//! Routes a session's tool calls to the tool server, a memory store or a Rust function.

mod context;
mod directories;
mod error;
mod options;
mod router;
mod shell_store;
mod unavailable;

pub(crate) use context::SessionActivity;
pub use context::ToolContext;
pub(crate) use directories::Directories;
pub use error::SetupError;
pub use options::ToolOptions;
pub use router::Toolset;
