//! The two servers that run untrusted or user-supplied commands for the runner.
//!
//! [`serve_tools`] runs the agent's tool calls, and [`serve_hooks`] runs the user's hooks. Each is a subcommand of the
//! `sandbox-runner` binary, runs in its own process or container, and speaks [`tool_protocol`] over a Unix socket.
//! This crate does not depend on the API client and never receives an API credential.
//!
//! A module imports only modules from the rows below its own:
//!
//! | Module | Purpose |
//! |---|---|
//! | `server`, `hook_server` | The entry points, and their reconnection loops |
//! | `runtime`, `socket`, `connection` | Process start-up, connecting to the runner, and dispatching its requests |
//! | `bash`, `files`, `custom` | The tools |
//! | `context`, `limit_notes` | What a tool needs to run a program; explains a resource limit that a tool reached |
//! | `output`, `media` | Convert a program's output to text of bounded size; check PDFs and images |
//! | `process` | Spawns, reaps and kills processes |

mod bash;
mod connection;
mod context;
mod custom;
mod files;
mod hook_server;
#[cfg(any(test, feature = "testing"))]
pub mod invariants;
mod limit_notes;
mod media;
mod output;
mod process;
mod reply_sender;
mod runtime;
mod server;
mod socket;
#[cfg(test)]
mod tests;

pub use custom::HttpClientFactory;
pub use hook_server::serve_hooks;
pub use process::tree::kill_descendants;
pub use server::serve_tools;
