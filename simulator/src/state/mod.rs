//! The simulator's data and its rules.
//!
//! `server_state` holds all the data behind one lock. No function in this module waits: a delayed action is scheduled
//! with `Timers`, and checks when it runs that it still applies.

// Operations that span several objects. Each module adds methods to `ServerState`.
mod agent;
mod authentication;
mod event_processing;
pub mod lease;
pub mod session_lifecycle;

pub mod server_state;

// The objects that `ServerState` contains.
pub mod credentials;
pub mod environment;
pub mod faults;
pub mod history;
pub mod memory;
pub mod records;
pub mod request_log;
mod script;
pub mod session;
mod table;
pub mod user_events;
pub mod webhooks;
pub mod work_item;
