//! Two-way sync between a session's memory stores and local directories. `docs/memory.md` specifies the behaviour.
//!
//! [`SessionMemory`] is the entry point. For each path, the sync compares three states:
//!
//! | State | Module | Source |
//! |---|---|---|
//! | baseline | `baseline` | the version that the file and the memory last had in common |
//! | local | `scan` | the file in the mounted directory |
//! | remote | `remote` | the memory in the store |
//!
//! A download changes the local state without the agent's knowledge, so `seen` tracks a fourth: what the agent last saw.
//!
//! The other modules, from the top down:
//!
//! | Module | Purpose |
//! |---|---|
//! | `session` | Mounts all stores and reacts to the session's tool calls |
//! | `store_handle` | Serializes access to one store, and runs its timer and its retries |
//! | `store` | Syncs one mounted store |
//! | `plan` | Chooses the action for one path from its three states |
//! | `seen`, `remote_changes`, `indexed_text` | Decide whether a write is based on an outdated text |
//! | `mount_state` | Whether a store is mounted, and when a failed mount is retried |
//! | `mount`, `takeover`, `mount_lock`, `mount_config`, `marker` | Decide where a directory is and who owns it |
//! | `activity` | The session state that all stores share |
//! | `notes`, `unsaved` | What the agent is told |
//! | `validation`, `version` | Which files can be memories, and how their content is identified |
//!
//! A `path: &str` in these modules is relative to the store's directory, without the API's leading slash.

mod activity;
mod api_store;
mod baseline;
mod error;
mod indexed_text;
mod marker;
mod mount;
mod mount_config;
mod mount_lock;
mod mount_state;
mod notes;
mod options;
mod plan;
mod remote;
mod remote_changes;
mod scan;
mod seen;
mod session;
mod store;
mod store_handle;
mod takeover;
#[cfg(test)]
mod tests;
mod unsaved;
mod validation;
mod version;

pub use self::activity::{CallGuard, CallKind, Shutdown};
pub use self::error::MountError;
pub use self::mount_state::UnavailableStore;
pub use self::options::{MemoryOptions, MountLifetime};
pub use self::seen::OutputSource;
pub use self::session::SessionMemory;
pub use self::unsaved::{UnsavedFile, UnsavedReason};
pub use self::validation::InvalidMemoryFile;
