//! A request timeout that adapts to a slow connection.

use std::time::Duration;

use agents_api::Error;

/// Starts at 15 s and doubles after each request that timed out, because a large body needs longer on a slow
/// connection.
#[derive(Clone, Copy)]
pub(super) struct RequestTimeout(Duration);

impl RequestTimeout {
    pub const INITIAL: Self = Self(Duration::from_secs(15));
    const MAX: Duration = Duration::from_secs(240);

    pub fn get(self) -> Duration {
        self.0
    }

    /// Doubles the timeout if `error` is a timeout.
    pub fn record_error(&mut self, error: &Error) {
        if matches!(error, Error::Timeout) {
            self.0 = Self::MAX.min(self.0 * 2);
        }
    }
}
