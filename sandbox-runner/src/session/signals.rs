//! The signals between a session's run and the worker that holds its lease.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub(crate) struct RunSignals {
    /// Worker to run: cancel the running calls, post their results, and exit.
    pub cancel: CancellationToken,
    /// Worker to run: another worker may hold the lease, so post no more results.
    pub abandon: CancellationToken,
    /// Worker to run: exit as soon as the turn ends, without waiting for `max_idle`.
    pub release: CancellationToken,
    /// Run to worker: a call has been executing for several seconds, so heartbeat early to detect a stop request.
    pub long_call: Arc<Notify>,
}
