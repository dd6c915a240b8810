//! Growing delays, for callers that schedule their own attempts. Nothing here sleeps or reads a clock.

use std::ops::RangeInclusive;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

use crate::error::Error;

/// An endless, resettable sequence of retry delays.
///
/// The nominal delay doubles up to a maximum. Each delay is drawn from the upper half of the nominal one, so that
/// clients do not retry in step. The jitter is seeded from `fastrand`, so `fastrand::seed` makes it reproducible.
#[derive(Debug)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    delays: <ExponentialBuilder as BackoffBuilder>::Backoff,
}

impl Backoff {
    /// Creates a sequence whose first delay is at most `initial_delay`, and whose delays never exceed `max_delay`.
    pub fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        // backon's jitter adds up to 100% to a delay, so both bounds are halved.
        let delays = ExponentialBuilder::new()
            .with_min_delay(initial_delay / 2)
            .with_max_delay(max_delay / 2)
            .without_max_times()
            .with_jitter()
            .with_jitter_seed(fastrand::u64(..))
            .build();
        Self { initial_delay, max_delay, delays }
    }

    /// Returns the next delay.
    pub fn next_delay(&mut self) -> Duration {
        // backon computes the jitter in `f32`, which can round a delay up past the maximum.
        self.delays.next().map_or(self.max_delay, |delay| delay.min(self.max_delay))
    }

    /// Returns the next delay, or the `Retry-After` of `error` if that is longer.
    pub fn next_delay_after(&mut self, error: &Error) -> Duration {
        apply_retry_after(self.next_delay(), error)
    }

    /// Restarts the sequence at the initial delay.
    pub fn reset(&mut self) {
        *self = Self::new(self.initial_delay, self.max_delay);
    }
}

/// Starts at 200 ms and grows to 5 s.
impl Default for Backoff {
    fn default() -> Self {
        Self::new(Duration::from_millis(200), Duration::from_secs(5))
    }
}

/// Extends `delay` to the `Retry-After` of `error`, if that is longer.
pub(crate) fn apply_retry_after(delay: Duration, error: &Error) -> Duration {
    delay.max(error.retry_after().unwrap_or_default())
}

/// Schedules the next status check of an idle session. Reads count against the organisation's rate limit, so the
/// interval between checks doubles while the session stays idle, within `interval_range`.
///
/// `last_check_offset` and the result are both measured from the start of the idle period. Pass zero if the session
/// has not been checked since then.
///
/// # Panics
///
/// If the start of `interval_range` is greater than its end.
pub fn next_check_offset(last_check_offset: Duration, interval_range: RangeInclusive<Duration>) -> Duration {
    let (min_interval, max_interval) = interval_range.into_inner();
    last_check_offset.saturating_add(last_check_offset.clamp(min_interval, max_interval))
}
