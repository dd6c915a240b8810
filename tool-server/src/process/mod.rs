//! Spawns, reaps and kills processes, so that no command outlives the server that started it.

pub mod children;
pub mod environment;
pub mod exit_status;
pub mod supervisor;
pub mod tree;
