//! The crate's integration tests, in one binary so that they are linked only once.

mod backoff;
mod client;
mod contract;
mod events;
mod history;
mod lease;
mod mock_server;
mod retry;
mod session_state;
mod sse;
