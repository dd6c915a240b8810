//! One rate limit for the API reads that can wait, shared by all environments.
//!
//! Reads can count against a limit of the whole organisation. Heartbeats and the requests that claim a work item
//! bypass this limiter, so polls cannot starve them. A 429 response pauses only the environment that received it,
//! because the others may belong to another organisation.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::cache::CacheKey;

/// The longest `Retry-After` that the operator honours. A longer one would stall sessions on the word of one response.
pub const MAX_PAUSE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Priority {
    /// For an environment that has queued work, or had work recently.
    Busy,
    /// For any other environment.
    Quiet,
    /// For checks that no session waits for.
    Background,
}

/// A weighted round robin. A priority that has no waiter is skipped.
const PRIORITY_SCHEDULE: [Priority; 8] = {
    use Priority::{Background, Busy, Quiet};
    [Busy, Busy, Quiet, Busy, Busy, Quiet, Busy, Background]
};
/// Permits that go unused accumulate for at most this time.
const MAX_BURST: Duration = Duration::from_secs(3);
/// Urgent requests can use the permits of at most this much future time.
const MAX_DEBT: Duration = Duration::from_secs(60);

pub struct RateLimiter(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    waiter_added: Notify,
    permit_interval: Duration,
}

struct State {
    /// One FIFO queue for each [`Priority`].
    waiters: [VecDeque<oneshot::Sender<()>>; 3],
    next_permit_at: Instant,
    paused_until: HashMap<CacheKey, Instant>,
}

impl RateLimiter {
    /// Spawns the task that grants permits in `tasks`.
    pub fn new(requests_per_minute: u32, tasks: &mut JoinSet<()>) -> Self {
        let now = Instant::now();
        let next_permit_at = now.checked_sub(MAX_BURST).unwrap_or(now);
        let shared = Arc::new(Shared {
            state: Mutex::new(State { waiters: Default::default(), next_permit_at, paused_until: HashMap::new() }),
            waiter_added: Notify::new(),
            permit_interval: Duration::from_secs(60) / requests_per_minute,
        });
        tasks.spawn(grant_permits(shared.clone()));
        Self(shared)
    }

    /// Waits for the permit for one request.
    pub async fn acquire(&self, priority: Priority) {
        let (waiter, permit) = oneshot::channel();
        self.0.state.lock().unwrap().waiters[priority as usize].push_back(waiter);
        self.0.waiter_added.notify_one();
        permit.await.ok();
    }

    /// Acquires a permit for a request that a session waits for. It returns at once and delays later requests
    /// instead, unless the limiter is already [`MAX_DEBT`] ahead.
    pub async fn acquire_urgent(&self) {
        let can_borrow = {
            let (mut state, now) = (self.0.state.lock().unwrap(), Instant::now());
            let can_borrow = state.next_permit_at <= now + MAX_DEBT;
            if can_borrow {
                state.consume_permit(self.0.permit_interval);
            }
            can_borrow
        };
        if !can_borrow {
            self.acquire(Priority::Busy).await;
        }
    }

    /// Pauses an environment's polls and background reads for `duration`, and at most for [`MAX_PAUSE`].
    pub fn pause_environment(&self, key: &CacheKey, duration: Duration) {
        let (mut state, now) = (self.0.state.lock().unwrap(), Instant::now());
        state.paused_until.retain(|_, end| now < *end);
        let end = state.paused_until.entry(key.clone()).or_insert(now);
        *end = (*end).max(now + duration.min(MAX_PAUSE));
    }

    pub fn is_paused(&self, key: &CacheKey) -> bool {
        self.0.state.lock().unwrap().paused_until.get(key).is_some_and(|end| Instant::now() < *end)
    }
}

impl State {
    fn consume_permit(&mut self, permit_interval: Duration) {
        let burst_start = Instant::now().checked_sub(MAX_BURST).unwrap_or(self.next_permit_at);
        self.next_permit_at = self.next_permit_at.max(burst_start) + permit_interval;
    }

    /// Wakes the first waiter of this priority that has not been cancelled. Returns whether there was one.
    fn wake_waiter(&mut self, priority: Priority) -> bool {
        std::iter::from_fn(|| self.waiters[priority as usize].pop_front()).any(|waiter| waiter.send(()).is_ok())
    }
}

async fn grant_permits(shared: Arc<Shared>) {
    let mut schedule = PRIORITY_SCHEDULE.into_iter().cycle();
    loop {
        let grant_time = shared.state.lock().unwrap().next_permit_at;
        if Instant::now() < grant_time {
            sleep_until(grant_time).await;
            continue;
        }
        let was_granted = {
            let mut state = shared.state.lock().unwrap();
            let was_granted =
                schedule.by_ref().take(PRIORITY_SCHEDULE.len()).any(|priority| state.wake_waiter(priority));
            if was_granted {
                state.consume_permit(shared.permit_interval);
            }
            was_granted
        };
        if !was_granted {
            shared.waiter_added.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn count_requests_in_one_minute(limiter: &RateLimiter, priority: Priority) -> u32 {
        let (mut count, deadline) = (0, Instant::now() + Duration::from_secs(60));
        while tokio::time::timeout_at(deadline, limiter.acquire(priority)).await.is_ok() {
            count += 1;
            // An empty poll blocks for a second.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        count
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_environment_keeps_polling_among_many_quiet_ones_and_none_starves() {
        let mut tasks = JoinSet::new();
        let limiter = RateLimiter::new(600, &mut tasks);
        let priorities = [Priority::Busy, Priority::Background].into_iter().chain([Priority::Quiet; 200]);
        let counts =
            futures::future::join_all(priorities.map(|priority| count_requests_in_one_minute(&limiter, priority)))
                .await;
        assert!(counts[0] >= 48, "{counts:?}");
        assert!(counts.iter().all(|count| *count >= 2), "{counts:?}");
        assert!((590..=631).contains(&counts.iter().sum::<u32>()), "{counts:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn urgent_requests_borrow_at_most_one_minute_of_permits() {
        let mut tasks = JoinSet::new();
        let (limiter, started_at) = (RateLimiter::new(6, &mut tasks), Instant::now());
        for _ in 0..7 {
            limiter.acquire_urgent().await;
        }
        assert_eq!(started_at.elapsed(), Duration::ZERO);
        limiter.acquire_urgent().await;
        assert!(started_at.elapsed() >= MAX_DEBT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_is_bounded_and_applies_to_one_environment() {
        let mut tasks = JoinSet::new();
        let limiter = RateLimiter::new(600, &mut tasks);
        let [limited, other] = ["a", "b"].map(|id| CacheKey { namespace: "agents".into(), id: id.into() });
        limiter.pause_environment(&limited, Duration::MAX);
        tokio::time::advance(MAX_PAUSE - Duration::from_secs(1)).await;
        assert_eq!([limiter.is_paused(&limited), limiter.is_paused(&other)], [true, false]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert!(!limiter.is_paused(&limited));
    }
}
