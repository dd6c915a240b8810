//! The holder's side of a work item's lease, as a state machine that does no I/O and reads no clock.

use std::time::Duration;

use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::endpoints::work::{Heartbeat, WorkState};
use crate::error::{Error, Result};

/// The `expected_last_heartbeat` of a work item that has never received a heartbeat.
pub const NO_HEARTBEAT: &str = "NO_HEARTBEAT";
/// The TTL that is assumed until a heartbeat response reports one.
pub const DEFAULT_TTL: Duration = Duration::from_secs(300);

const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_hours(24);
/// Limits the request rate whatever TTL the server reports, and still renews a lease of [`MIN_TTL`] in time.
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30);
const MIN_REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
/// A supervisor keeps sending heartbeats until it observes its runner's, so the runner may lose the race a few times.
const MAX_TAKEOVER_ATTEMPTS: u32 = 8;
/// A runner that could not reach the API for longer than this may have been replaced, and must not take the lease from
/// its replacement.
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(30);

impl Heartbeat {
    /// `ttl_seconds`, clamped to between one second and one day. `None` if the response has no positive value.
    pub fn ttl(&self) -> Option<Duration> {
        (self.ttl_seconds > 0.0)
            .then(|| Duration::from_secs_f64(self.ttl_seconds.clamp(MIN_TTL.as_secs_f64(), MAX_TTL.as_secs_f64())))
    }
}

/// What the result of a heartbeat means for the lease.
#[derive(Clone, Debug)]
pub enum HeartbeatOutcome {
    /// The lease was extended.
    Held,
    /// The work item is stopping. Shut down, and then confirm with a [forced stop](crate::StopMode::Force).
    StopRequested,
    /// The work item is already stopped.
    Stopped,
    /// The request failed transiently. Send the next heartbeat at [`Lease::next_heartbeat_at`].
    Retry,
    /// No heartbeat has succeeded for a whole TTL. A later one may still succeed, if no other worker took the lease.
    Expired,
    /// The request failed permanently: the credential is invalid or the work item no longer exists.
    Rejected(Error),
    /// The server has another `last_heartbeat`, and the caller may pass it to [`Lease::resume_from`]: either the value
    /// may come from an earlier heartbeat whose response was lost, or the caller is taking over the lease. Contains the
    /// server's state.
    RecoverableConflict(Heartbeat),
    /// The server has another `last_heartbeat`, and the caller has no right to the lease. Contains the server's state,
    /// or the default value if the response had none.
    Conflict(Heartbeat),
}

/// The state of one work item's lease.
///
/// Sleep until [`Lease::next_heartbeat_at`], send a heartbeat with [`Lease::expected_last_heartbeat`], and pass the
/// result to [`Lease::apply_result`].
#[derive(Debug)]
pub struct Lease {
    expected_last_heartbeat: String,
    ttl: Duration,
    expires_at: Instant,
    next_heartbeat_at: Instant,
    /// The server may have processed a heartbeat with `expected_last_heartbeat` whose response did not arrive.
    may_have_lost_response: bool,
    remaining_takeover_attempts: u32,
    backoff: Backoff,
}

impl Lease {
    /// Creates the lease of a work item that was just acked. The first heartbeat is due at `now`.
    pub fn new(now: Instant) -> Self {
        Self {
            expected_last_heartbeat: NO_HEARTBEAT.to_owned(),
            ttl: DEFAULT_TTL,
            expires_at: now + DEFAULT_TTL,
            next_heartbeat_at: now,
            may_have_lost_response: false,
            remaining_takeover_attempts: 0,
            backoff: Backoff::default(),
        }
    }

    /// Creates the lease of a runner that takes a work item over from its supervisor.
    pub fn for_takeover(now: Instant) -> Self {
        Self {
            expires_at: now + TAKEOVER_TIMEOUT,
            remaining_takeover_attempts: MAX_TAKEOVER_ATTEMPTS,
            ..Self::new(now)
        }
    }

    /// The interval between a holder's heartbeats. A third of `ttl` leaves time for one lost response and the two
    /// requests that recover from it.
    pub fn heartbeat_interval(ttl: Duration) -> Duration {
        (ttl / 3).clamp(MIN_HEARTBEAT_INTERVAL, MAX_HEARTBEAT_INTERVAL)
    }

    /// The precondition to send with the next heartbeat.
    pub fn expected_last_heartbeat(&self) -> &str {
        &self.expected_last_heartbeat
    }

    /// When to send the next heartbeat.
    pub fn next_heartbeat_at(&self) -> Instant {
        self.next_heartbeat_at
    }

    /// When the lease expires, unless a heartbeat succeeds first.
    pub fn expires_at(&self) -> Instant {
        self.expires_at
    }

    /// The timeout for a heartbeat sent at `now`, which leaves time for another attempt before the lease expires.
    pub fn request_timeout(&self, now: Instant) -> Duration {
        (self.remaining_time(now) / 3).clamp(MIN_REQUEST_TIMEOUT, MAX_REQUEST_TIMEOUT)
    }

    /// Adopts the server's `last_heartbeat`, whoever wrote it, and makes the next heartbeat due at `now`.
    pub fn resume_from(&mut self, last_heartbeat: impl Into<String>, now: Instant) {
        self.expected_last_heartbeat = last_heartbeat.into();
        self.may_have_lost_response = false;
        self.remaining_takeover_attempts = self.remaining_takeover_attempts.saturating_sub(1);
        self.next_heartbeat_at = now;
    }

    /// Updates the lease with the `result` of the heartbeat that was sent at `sent_at`.
    pub fn apply_result(&mut self, result: Result<Heartbeat>, sent_at: Instant, now: Instant) -> HeartbeatOutcome {
        // Every outcome schedules a later heartbeat, so that a caller that continues does not busy-loop.
        self.next_heartbeat_at = sent_at + Self::heartbeat_interval(self.ttl);
        match result {
            Ok(heartbeat) => match heartbeat.state {
                WorkState::Stopped => HeartbeatOutcome::Stopped,
                WorkState::Stopping => HeartbeatOutcome::StopRequested,
                _ if !heartbeat.lease_extended => HeartbeatOutcome::StopRequested,
                _ => self.apply_extension(heartbeat, sent_at),
            },
            Err(error) if error.status() == Some(412) => self.classify_conflict(&error, now),
            Err(error) if error.is_transient() || error.status() == Some(409) => self.schedule_retry(&error, now),
            Err(error) => HeartbeatOutcome::Rejected(error),
        }
    }

    fn apply_extension(&mut self, heartbeat: Heartbeat, sent_at: Instant) -> HeartbeatOutcome {
        self.ttl = heartbeat.ttl().unwrap_or(self.ttl);
        if let Some(last_heartbeat) = heartbeat.last_heartbeat {
            self.expected_last_heartbeat = last_heartbeat;
        }
        self.expires_at = sent_at + self.ttl;
        self.next_heartbeat_at = sent_at + Self::heartbeat_interval(self.ttl);
        self.may_have_lost_response = false;
        self.remaining_takeover_attempts = 0;
        self.backoff.reset();
        HeartbeatOutcome::Held
    }

    fn classify_conflict(&self, error: &Error, now: Instant) -> HeartbeatOutcome {
        let current = Heartbeat::from_precondition_error(error).unwrap_or_default();
        let may_be_own_heartbeat =
            self.may_have_lost_response && current.state == WorkState::Active && current.last_heartbeat.is_some();
        let may_take_over =
            self.remaining_takeover_attempts > 0 && matches!(current.state, WorkState::Starting | WorkState::Active);
        // After the lease expires, the server may have given the work item to another worker.
        let is_recoverable = (may_be_own_heartbeat || may_take_over) && now < self.expires_at;
        match current.state {
            WorkState::Stopped => HeartbeatOutcome::Stopped,
            WorkState::Stopping => HeartbeatOutcome::StopRequested,
            _ if is_recoverable => HeartbeatOutcome::RecoverableConflict(current),
            _ => HeartbeatOutcome::Conflict(current),
        }
    }

    fn schedule_retry(&mut self, error: &Error, now: Instant) -> HeartbeatOutcome {
        self.may_have_lost_response |= error.may_have_been_processed();
        let delay = self.backoff.next_delay_after(error);
        let remaining_time = self.remaining_time(now);
        if remaining_time.is_zero() {
            self.next_heartbeat_at = now + delay;
            return HeartbeatOutcome::Expired;
        }
        // Sleeping until the lease expires would lose the session, so this limit overrides `Retry-After`.
        self.next_heartbeat_at = now + delay.min(remaining_time / 2).max(MIN_RETRY_DELAY);
        HeartbeatOutcome::Retry
    }

    fn remaining_time(&self, now: Instant) -> Duration {
        self.expires_at.saturating_duration_since(now)
    }
}
