//! The runner's side of the socket to the tool server.
//!
//! The tool server is a child process, or PID 1 of another container. It runs the agent's commands, so the runner
//! sends it no credential and does not trust its replies.
//!
//! | Module | Purpose |
//! |---|---|
//! | `client` | [`ToolClient`], the handle that callers clone |
//! | `connection_task` | The task behind the handle: reconnects, and matches replies to calls |
//! | `endpoint` | Spawns a tool server, or accepts a connection from one |
//! | `mcp_status` | Validates a report about the MCP servers |
//! | `result_budget` | Bounds the memory of large results |
//! | `tool_result` | Validates a reply and converts it to the API's types |

mod client;
mod connection_task;
mod endpoint;
mod error;
mod mcp_status;
mod result_budget;
mod tool_result;

pub use client::ToolClient;
pub use error::ToolClientError;
pub use tool_result::ToolResult;
