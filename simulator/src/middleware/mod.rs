//! What happens to every API request before its handler runs: logging, fault injection and access checks.

mod access;
pub mod pipeline;
pub mod request;
