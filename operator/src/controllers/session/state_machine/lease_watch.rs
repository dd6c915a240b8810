//! Tracks the state of a work item and its lease.
//!
//! The API has no request that reads one work item with a worker's credential. However, it rejects a heartbeat whose
//! expected value does not match, and includes the item's state in the error. So the operator either holds the lease
//! and renews it, or reads it with heartbeats that cannot match.

use std::{mem::discriminant, time::Duration};

use agents_api::{DEFAULT_TTL, Heartbeat, HeartbeatOutcome, Lease, NO_HEARTBEAT, WorkState};
use tokio::time::Instant;

use super::action::MAX_RETRY_AFTER;

/// An expected value that no lease has.
const NON_MATCHING_VALUE: &str = "1970-01-01T00:00:00Z";
/// A runner that starts within this time of the ack finds the lease's initial value, which saves it one request.
const FIRST_HEARTBEAT_DELAY: Duration = Duration::from_secs(1);

/// How many times per silence timeout the operator reads a lease that it does not hold.
const READS_PER_SILENCE_TIMEOUT: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum ItemState {
    /// The operator sent the ack or the last successful heartbeat.
    Held,
    /// The item is acked, and the lease has this value, which the operator is not known to have written. `None` means
    /// that no heartbeat has been sent.
    HeldByOther(Option<String>),
    Queued,
    Stopping,
    Stopped,
}

/// Whether a heartbeat response showed another [`ItemState`] variant than the previous one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ItemChange {
    Changed,
    Unchanged,
}

/// Whether a runner has held the lease since the run's Pod was permitted.
#[derive(Clone, Copy, Debug, PartialEq)]
enum RunnerUse {
    Never,
    Possible,
}

#[derive(Debug)]
pub struct LeaseWatch {
    lease: Lease,
    last_state: Option<ItemState>,
    /// When the request that returned `last_state` was sent. `None` while that state is invalidated.
    read_at: Option<Instant>,
    /// Since when every response has shown the same lease value, or has shown that no runner holds the lease.
    stable_since: Option<Instant>,
    next_heartbeat_at: Instant,
    ttl: Duration,
    runner_use: RunnerUse,
    /// How often consecutive reads have shown different lease values since the holder was last silent.
    value_change_count: u32,
}

impl LeaseWatch {
    /// For a work item whose state has to be read first.
    pub fn unknown(now: Instant) -> Self {
        Self {
            lease: Lease::new(now),
            last_state: None,
            read_at: None,
            stable_since: None,
            next_heartbeat_at: now,
            ttl: DEFAULT_TTL,
            runner_use: RunnerUse::Possible,
            value_change_count: 0,
        }
    }

    /// For a work item that a poll has just returned.
    pub fn polled(now: Instant) -> Self {
        Self { last_state: Some(ItemState::Queued), read_at: Some(now), stable_since: Some(now), ..Self::unknown(now) }
    }

    /// For a work item that the operator has just acked.
    pub fn acked(now: Instant) -> Self {
        Self {
            last_state: Some(ItemState::Held),
            next_heartbeat_at: now + FIRST_HEARTBEAT_DELAY,
            runner_use: RunnerUse::Never,
            ..Self::polled(now)
        }
    }

    /// Returns the work item's state, unless it is unknown or invalidated.
    pub fn get_item_state(&self) -> Option<&ItemState> {
        self.read_at.and(self.last_state.as_ref())
    }

    /// Whether the operator is responsible for renewing the lease. Invalidation does not change this.
    pub fn is_held(&self) -> bool {
        self.last_state == Some(ItemState::Held)
    }

    fn is_held_by_other(&self) -> bool {
        matches!(self.last_state, Some(ItemState::HeldByOther(_)))
    }

    /// Whether the current state comes from a request that was sent at or after `time`.
    pub fn was_read_since(&self, time: Instant) -> bool {
        self.read_at.is_some_and(|read_at| read_at >= time)
    }

    pub fn ttl(&self) -> Duration {
        self.ttl
    }

    /// Returns the time within which a live runner sends a heartbeat.
    pub fn get_silence_timeout(&self) -> Duration {
        Lease::heartbeat_interval(self.ttl) * 3 / 2
    }

    /// Whether another holder has stopped sending heartbeats.
    pub fn is_holder_silent(&self) -> bool {
        self.is_held_by_other() && self.is_stable_for(self.get_silence_timeout())
    }

    /// Whether another holder is sending heartbeats. A single change of the value may be the operator's own heartbeat,
    /// whose response was lost.
    pub fn is_holder_active(&self) -> bool {
        self.value_change_count > 1
    }

    /// Whether no runner can have renewed the lease for `duration`.
    pub fn has_excluded_runners_for(&self, duration: Duration) -> bool {
        !self.is_held_by_other() && self.is_stable_for(duration)
    }

    fn is_stable_for(&self, duration: Duration) -> bool {
        self.stable_since.is_some_and(|since| self.was_read_since(since + duration))
    }

    /// Whether no runner has held the lease since the run's Pod was permitted.
    pub fn is_unused_by_runner(&self) -> bool {
        self.runner_use == RunnerUse::Never
    }

    pub fn mark_unused_by_runner(&mut self) {
        self.runner_use = RunnerUse::Never;
    }

    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.next_heartbeat_at
    }

    /// Makes the next heartbeat due no later than `deadline`.
    pub fn schedule_read_by(&mut self, deadline: Instant) {
        self.next_heartbeat_at = self.next_heartbeat_at.min(deadline);
    }

    /// Treats the work item's state as unknown until the next heartbeat response.
    pub fn invalidate(&mut self, now: Instant) {
        // If the state is already invalid, a retry is scheduled, and its time may come from `Retry-After`.
        if self.read_at.take().is_some() {
            self.schedule_read_by(now);
        }
        self.value_change_count = 0;
    }

    /// Returns the expected value that renews the lease if the operator holds it, and otherwise only reads it.
    pub fn get_expected_value(&self) -> String {
        if self.is_held() { self.lease.expected_last_heartbeat() } else { NON_MATCHING_VALUE }.to_owned()
    }

    /// Returns the expected value that takes the lease from another holder.
    pub fn get_takeover_value(&self) -> Option<String> {
        match self.get_item_state()? {
            ItemState::HeldByOther(value) => Some(value.as_deref().unwrap_or(NO_HEARTBEAT).to_owned()),
            _ => None,
        }
    }

    /// Applies the response to the heartbeat that was sent at `sent_at`.
    pub fn record_heartbeat(
        &mut self,
        response: agents_api::Result<Heartbeat>,
        sent_at: Instant,
        now: Instant,
    ) -> ItemChange {
        let previous_variant = self.last_state.as_ref().map(discriminant);
        // A work item that is not acked has no lease, and the API may reject its heartbeat with one of these codes.
        let is_unacked = response.as_ref().is_err_and(|error| matches!(error.status(), Some(400 | 409)));
        if let Ok(heartbeat) = &response {
            self.record_ttl(heartbeat);
        }
        let mut runner_use = RunnerUse::Possible;
        let state = match self.lease.apply_result(response, sent_at, now) {
            // A renewal can also get these codes for being late. Verify with a read, which cannot.
            _ if is_unacked && self.is_held() => {
                self.last_state = None;
                self.read_at = None;
                self.next_heartbeat_at = now;
                return ItemChange::Changed;
            }
            _ if is_unacked => Some(ItemState::Queued),
            HeartbeatOutcome::Held => Some(ItemState::Held),
            HeartbeatOutcome::Stopped => Some(ItemState::Stopped),
            HeartbeatOutcome::StopRequested => Some(ItemState::Stopping),
            HeartbeatOutcome::RecoverableConflict(current) | HeartbeatOutcome::Conflict(current) => {
                self.record_ttl(&current);
                if current.state == WorkState::Queued {
                    Some(ItemState::Queued)
                } else {
                    // A new run may inherit the previous run's lease value, so `Starting` counts as unused too.
                    if current.state == WorkState::Starting || current.last_heartbeat.is_none() {
                        runner_use = RunnerUse::Never;
                    }
                    Some(ItemState::HeldByOther(current.last_heartbeat))
                }
            }
            HeartbeatOutcome::Retry | HeartbeatOutcome::Expired | HeartbeatOutcome::Rejected(_) => None,
        };
        self.next_heartbeat_at = self.lease.next_heartbeat_at().min(now + MAX_RETRY_AFTER);
        match state {
            Some(ItemState::Held) => self.record_state(ItemState::Held, sent_at, now),
            Some(state) => {
                self.runner_use = runner_use;
                self.record_state(state, sent_at, now);
            }
            None => self.record_failed_read(),
        }
        if self.last_state.as_ref().map(discriminant) == previous_variant {
            ItemChange::Unchanged
        } else {
            ItemChange::Changed
        }
    }

    fn record_ttl(&mut self, heartbeat: &Heartbeat) {
        self.ttl = heartbeat.ttl().unwrap_or(self.ttl);
    }

    fn record_state(&mut self, state: ItemState, sent_at: Instant, now: Instant) {
        let is_stable = match (&self.last_state, &state) {
            (Some(ItemState::HeldByOther(previous_value)), ItemState::HeldByOther(value)) => {
                if previous_value != value && self.read_at.is_some() {
                    self.value_change_count += 1;
                }
                previous_value == value
            }
            (Some(ItemState::Stopping), ItemState::Stopped) => true,
            // A runner may have held the lease between two reads that differ, but not between two renewals.
            (previous_state, state) => previous_state.as_ref() == Some(state),
        };
        if !is_stable || self.stable_since.is_none() {
            self.stable_since = Some(now);
        }
        self.last_state = Some(state);
        self.read_at = Some(sent_at);
        if self.is_held() || self.is_holder_silent() {
            self.value_change_count = 0;
        }
        let read_count = if self.is_held() { 1 } else { READS_PER_SILENCE_TIMEOUT };
        self.schedule_read_by(now + self.get_silence_timeout() / read_count);
    }

    fn record_failed_read(&mut self) {
        self.read_at = None;
        // The outage that failed this request may also block the runner's heartbeats, so its silence proves nothing.
        if self.is_held_by_other() {
            self.stable_since = None;
        }
    }
}
