//! A session's Pod.
//!
//! | Container | Image | Purpose |
//! |---|---|---|
//! | `runner` | the operator's | Mounts the work Secret and calls the API |
//! | `sandbox` | the user's | Runs the tools |
//! | `hooks` (optional) | the user's | Runs the hooks, with their own credentials |
//! | `sandbox-seed` (optional) | the user's | Runs first, and copies the image's files to the session volume |
//!
//! The containers share directories and sockets, but no process namespace.

mod containers;
mod resources;
mod scripts;
mod spec;
#[cfg(test)]
mod tests;
mod variables;
mod volumes;

pub use containers::{HOOKS_CONTAINER, RUNNER_CONTAINER, SANDBOX_CONTAINER, SEED_CONTAINER};
pub use spec::{MESH_OPT_OUT_LABELS, build_unnamed_pod};
pub use variables::escape_variable_references;
pub use volumes::{SESSION_VOLUME, WORK_SECRET_VOLUME};
