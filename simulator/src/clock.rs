//! Timestamps and durations, in the control API's format.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Microseconds since the Unix epoch. Serializes as fractional seconds, for the records and the request log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(i64);

impl Time {
    /// Returns strictly increasing values, so that timestamps order events and identify heartbeats uniquely.
    pub fn now() -> Self {
        static LATEST: AtomicI64 = AtomicI64::new(0);
        let wall_clock = Timestamp::now().as_microsecond();
        let compute_next = |latest: i64| wall_clock.max(latest + 1);
        let previous = LATEST.update(Ordering::Relaxed, Ordering::Relaxed, compute_next);
        Self(compute_next(previous))
    }

    pub fn elapsed(self) -> Duration {
        Duration::from_micros(Self::now().0.abs_diff(self.0))
    }

    pub fn to_rfc3339(self) -> String {
        let time = Timestamp::from_microsecond(self.0).expect("a Time is created from a valid Timestamp");
        format!("{time:.6}")
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.as_microsecond())
    }
}

impl Serialize for Time {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 1e6)
    }
}

/// A duration that serializes as fractional seconds.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl Seconds {
    pub const fn from_secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        // The upper bound keeps deadlines from overflowing.
        if (0.0..=1e9).contains(&seconds) {
            Ok(Self(Duration::from_secs_f64(seconds)))
        } else {
            Err(format!("{seconds} is not between 0 and 1e9 seconds"))
        }
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> f64 {
        seconds.0.as_secs_f64()
    }
}
