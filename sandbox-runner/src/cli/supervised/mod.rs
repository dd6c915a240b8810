//! What `run` does for a supervisor, such as the operator. Each part has its own option, and does nothing without it.

mod assignment;
mod canary;
mod ip_families;
mod link;
mod liveness;

pub use assignment::receive_assignment;
pub use canary::print_network_check;
pub use link::SupervisorLink;
pub use liveness::check_liveness;
