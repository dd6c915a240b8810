//! The timeouts and limits with which a session is served.

use std::num::NonZeroUsize;
use std::time::Duration;

/// The timeouts and limits with which a session is served.
#[derive(Clone, Debug)]
pub struct SessionOptions {
    /// How long to stay after a turn has ended, or before the first turn starts. `None` means no limit. Default: 60 s.
    pub max_idle: Option<Duration>,
    /// How long to wait for a tool confirmation or for another party's tool result. `None` means no limit.
    /// Default: 8 h.
    pub max_wait: Option<Duration>,
    /// The maximum number of calls that execute concurrently, over all threads of the session. Default: 32.
    pub max_concurrent_calls: usize,
    /// How long a call may execute before it is cancelled. The default, 325 s, is longer than the `bash` tool's
    /// default timeout, so that `bash` reports a timeout itself. A longer `timeout_ms` extends it by the difference.
    pub call_timeout: Duration,
    /// How long the event stream may deliver nothing, not even a ping, before it is reopened. The timeout doubles,
    /// up to 5 min, each time that a silent stream turns out to have missed no event. Default: 25 s.
    pub stream_timeout: Duration,
    /// How long a session is inactive before its status is first read. Archiving a session sends no event, so only a
    /// read detects it. The interval then doubles, up to 16 times this value. Default: 60 s.
    pub check_interval: Duration,
    /// Adds each call's input to its audit line. Default: `false`.
    pub log_tool_inputs: bool,
}

// The command line's flags share these defaults.
impl SessionOptions {
    pub(crate) const DEFAULT_MAX_IDLE: Duration = Duration::from_secs(60);
    pub(crate) const DEFAULT_MAX_WAIT: Duration = Duration::from_hours(8);
    pub(crate) const DEFAULT_MAX_CONCURRENT_CALLS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
    pub(crate) const DEFAULT_STREAM_TIMEOUT: Duration = Duration::from_secs(25);
    pub(crate) const DEFAULT_CHECK_INTERVAL: Duration = Duration::from_secs(60);
}

impl Default for SessionOptions {
    fn default() -> Self {
        Self {
            max_idle: Some(Self::DEFAULT_MAX_IDLE),
            max_wait: Some(Self::DEFAULT_MAX_WAIT),
            max_concurrent_calls: Self::DEFAULT_MAX_CONCURRENT_CALLS.get(),
            call_timeout: Duration::from_secs(325),
            stream_timeout: Self::DEFAULT_STREAM_TIMEOUT,
            check_interval: Self::DEFAULT_CHECK_INTERVAL,
            log_tool_inputs: false,
        }
    }
}
