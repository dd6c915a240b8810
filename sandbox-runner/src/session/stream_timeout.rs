//! A read timeout for the event stream that adapts to the server's ping interval, which the API does not specify.

use std::time::Duration;

/// The read timeout of Anthropic's SDKs, which the server's ping interval must therefore be below.
const MAX_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct StreamTimeout {
    initial: Duration,
    current: Duration,
    /// The last stream timed out, and no read of the history has shown yet whether it was broken.
    has_unverified_timeout: bool,
}

impl StreamTimeout {
    pub fn new(initial: Duration) -> Self {
        Self { initial, current: initial, has_unverified_timeout: false }
    }

    pub fn get(&self) -> Duration {
        self.current
    }

    pub fn record_timeout(&mut self) {
        self.has_unverified_timeout = true;
    }

    /// After a stream timed out, doubles the timeout if that stream missed no event, and otherwise resets it.
    pub fn record_history_read(&mut self, has_new_events: bool) {
        if std::mem::take(&mut self.has_unverified_timeout) {
            let doubled = self.current.saturating_mul(2).min(MAX_TIMEOUT).max(self.initial);
            self.current = if has_new_events { self.initial } else { doubled };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::options::SessionOptions;

    #[test]
    fn the_timeout_grows_only_while_silent_streams_miss_no_event() {
        let mut timeout = StreamTimeout::new(SessionOptions::DEFAULT_STREAM_TIMEOUT);
        timeout.record_history_read(false);
        let seconds = [false, false, false, false, false, true, false].map(|has_new_events| {
            timeout.record_timeout();
            timeout.record_history_read(has_new_events);
            timeout.get().as_secs()
        });
        assert_eq!(seconds, [50, 100, 200, 300, 300, 25, 50]);
        timeout.record_history_read(true);
        assert_eq!(timeout.get().as_secs(), 50);
    }
}
