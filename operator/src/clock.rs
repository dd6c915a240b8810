//! The current time as a value, so that decision code can take it as an input.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// One reading of both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For comparisons with timestamps that are stored in Kubernetes objects.
    pub wall: Timestamp,
    /// For timers that live only in this process, which a clock adjustment must not move.
    pub monotonic: Instant,
}

impl Now {
    /// Reads both clocks. Decision code never calls this.
    pub fn read() -> Self {
        Self { wall: Timestamp::now(), monotonic: Instant::now() }
    }
}

/// Returns `time + duration`, or the largest timestamp on overflow. `+` would panic, and both values can come from a
/// stored object or a response.
pub fn add_saturating(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}
