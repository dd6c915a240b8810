//! File system primitives for the runner.
//!
//! | Module | Purpose |
//! |---|---|
//! | [`paths`] | Pure functions on relative paths and file names |
//! | [`blocking`] | Keeps file I/O off the runtime's thread |
//! | [`confined_dir`] | Safe access to a directory that the agent can modify |
//! | [`atomic_file`] | Atomic replacement of a file |
//! | [`state_dir`] | The runner's own files |
//! | [`record_log`] | A map that is stored in the state directory |

pub mod atomic_file;
mod blocking;
pub mod confined_dir;
pub mod paths;
pub mod record_log;
pub mod state_dir;

pub use self::blocking::{poll_on_blocking_pool, run_blocking};
