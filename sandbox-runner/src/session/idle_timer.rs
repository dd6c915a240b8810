//! Decides how long a run stays with an inactive session, and when it reads that session's status. It does no I/O.

use std::time::Duration;

use agents_api::{TurnState, next_check_offset};
use tokio::time::Instant;

use super::options::SessionOptions;

/// How long a released run waits if it has not observed the end of a turn. A session that was just queued can look idle
/// for a moment before its turn starts.
const RELEASE_GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The interval between status reads grows to this multiple of `check_interval`.
const MAX_CHECK_INTERVAL_FACTOR: u32 = 16;

/// What the session is waiting for, which decides the timeout that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The model or one of this run's calls is working. No timeout applies.
    Working,
    /// The session waits for another party, whose answer would not queue a new work item. `max_wait` applies.
    Waiting,
    /// The session is between turns or before its first, and its next message queues a new work item.
    /// `max_idle` applies.
    Idle,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PendingCalls {
    None,
    /// This run is executing or answering a call.
    InFlight,
    /// No call is in flight, and one may need a confirmation or a result from another party.
    OnlyExternal,
}

impl Phase {
    pub fn new(turn_state: TurnState, pending_calls: PendingCalls) -> Self {
        match turn_state {
            _ if pending_calls == PendingCalls::InFlight => Self::Working,
            _ if pending_calls == PendingCalls::OnlyExternal => Self::Waiting,
            TurnState::Running => Self::Working,
            TurnState::RequiresAction => Self::Waiting,
            TurnState::NotStarted | TurnState::Ended => Self::Idle,
        }
    }
}

/// What a run does in [`Phase::Idle`]. It never shortens [`Phase::Waiting`].
#[derive(Clone, Copy)]
pub(super) enum IdlePolicy {
    WaitForMaxIdle,
    ExitAfterTurn,
}

/// How the time of the last activity is known.
#[derive(Clone, Copy)]
enum ActivitySource {
    /// An event arrived or a call finished.
    Observed,
    /// The session may be active although no event has shown that yet.
    Assumed,
}

pub(super) struct IdleTimer {
    max_idle: Option<Duration>,
    max_wait: Option<Duration>,
    check_interval: Duration,
    last_activity_at: Instant,
    activity_source: ActivitySource,
}

impl IdleTimer {
    pub fn new(options: &SessionOptions) -> Self {
        let &SessionOptions { max_idle, max_wait, check_interval, .. } = options;
        let (last_activity_at, activity_source) = (Instant::now(), ActivitySource::Assumed);
        Self { max_idle, max_wait, check_interval, last_activity_at, activity_source }
    }

    /// Restarts the timer because an event arrived or a call finished.
    pub fn record_activity(&mut self) {
        self.last_activity_at = Instant::now();
        self.activity_source = ActivitySource::Observed;
    }

    /// Restarts the timer because the session may be active although no event has shown that yet.
    pub fn assume_activity(&mut self) {
        self.last_activity_at = Instant::now();
        self.activity_source = ActivitySource::Assumed;
    }

    /// Returns when to read the session's status to detect that it was archived. Reads count against the organisation's
    /// rate limit, so the interval doubles while the session stays inactive.
    pub fn get_next_check_time(&self, last_checked_at: Option<Instant>) -> Instant {
        let last_check_offset = last_checked_at
            .map_or(Duration::ZERO, |checked_at| checked_at.saturating_duration_since(self.last_activity_at));
        let interval_range = self.check_interval..=self.check_interval * MAX_CHECK_INTERVAL_FACTOR;
        self.last_activity_at + next_check_offset(last_check_offset, interval_range)
    }

    /// Returns when the run should exit, or `None` if no timeout applies.
    pub fn get_deadline(&self, phase: Phase, policy: IdlePolicy) -> Option<Instant> {
        let timeout = match (phase, policy) {
            (Phase::Working, _) => return None,
            (Phase::Waiting, _) => self.max_wait?,
            (Phase::Idle, IdlePolicy::WaitForMaxIdle) => self.max_idle?,
            (Phase::Idle, IdlePolicy::ExitAfterTurn) => match self.activity_source {
                ActivitySource::Observed => Duration::ZERO,
                ActivitySource::Assumed => self.max_idle.unwrap_or(Duration::MAX).min(RELEASE_GRACE_PERIOD),
            },
        };
        self.last_activity_at.checked_add(timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::IdlePolicy::{ExitAfterTurn, WaitForMaxIdle};
    use super::*;

    fn get_remaining_seconds(timer: &IdleTimer, phase: Phase, policy: IdlePolicy) -> Option<u64> {
        Some((timer.get_deadline(phase, policy)? - Instant::now()).as_secs())
    }

    #[test]
    fn a_session_that_waits_for_another_party_is_not_idle() {
        let no_calls = PendingCalls::None;
        let external_call = PendingCalls::OnlyExternal;
        assert_eq!(Phase::new(TurnState::NotStarted, no_calls), Phase::Idle);
        assert_eq!(Phase::new(TurnState::Ended, external_call), Phase::Waiting);
        assert_eq!(Phase::new(TurnState::Running, external_call), Phase::Waiting);
        assert_eq!(Phase::new(TurnState::RequiresAction, no_calls), Phase::Waiting);
        assert_eq!(Phase::new(TurnState::Ended, PendingCalls::InFlight), Phase::Working);
    }

    #[test]
    fn the_check_interval_doubles_up_to_its_maximum() {
        let timer = IdleTimer::new(&SessionOptions::default());
        let check_times = std::iter::successors(Some(timer.get_next_check_time(None)), |&checked_at| {
            Some(timer.get_next_check_time(Some(checked_at)))
        });
        let minutes: Vec<_> = check_times.take(7).map(|time| (time - timer.last_activity_at).as_secs() / 60).collect();
        assert_eq!(minutes, [1, 2, 4, 8, 16, 32, 48]);
    }

    #[tokio::test(start_paused = true)]
    async fn each_phase_has_its_own_timeout() {
        let mut timer = IdleTimer::new(&SessionOptions::default());
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(get_remaining_seconds(&timer, Phase::Working, ExitAfterTurn), None);
        assert_eq!(get_remaining_seconds(&timer, Phase::Idle, WaitForMaxIdle), Some(58));
        assert_eq!(get_remaining_seconds(&timer, Phase::Idle, ExitAfterTurn), Some(3));
        timer.record_activity();
        assert_eq!(get_remaining_seconds(&timer, Phase::Idle, WaitForMaxIdle), Some(60));
        assert_eq!(get_remaining_seconds(&timer, Phase::Idle, ExitAfterTurn), Some(0));
        assert_eq!(get_remaining_seconds(&timer, Phase::Waiting, ExitAfterTurn), Some(8 * 60 * 60));
    }
}
