//! Tests of the real sync on real directories, with a paused clock and an in-process store.
//!
//! Dropping a session simulates a killed runner: nothing is uploaded or cleaned up.

mod availability;
mod deletes;
mod fake_store;
mod fixture;
mod mounts;
mod property;
mod stale_writes;
mod sync;
