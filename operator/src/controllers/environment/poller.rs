//! Long-polls an environment's work queue whenever [`decide_poll`] allows it, and reads the queue's depth otherwise.

use std::{collections::HashMap, sync::Arc, time::Duration};

use agents_api::{Backoff, Client, NO_HEARTBEAT, PollOptions, StopMode, Work};
use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{
    context::EnvironmentContext,
    dispatch::{DispatchOutcome, dispatch_work_item},
    handle::EnvironmentHandle,
    idle_eviction::IdleEviction,
    poll_decision::{CapacityLimit, PollDecision, decide_poll, get_reclaim_window, update_quota_wait},
    snapshot::Environment,
    state::{KeyState, QueueState, StateEvent},
};
use crate::{
    cache::CacheKey,
    crd::{Reason, StatusReason},
    rate_limiter::{MAX_PAUSE, Priority},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an environment has [`Priority::Busy`] after its last work item.
const BUSY_PERIOD: Duration = Duration::from_mins(5);
/// How long a quota's watch may lag behind the creation of a Pod.
const QUOTA_WATCH_LAG: Duration = Duration::from_secs(3);
/// A decision also depends on other environments and on the time, which send no notification.
const DECISION_INTERVAL: Duration = Duration::from_millis(500);
const STATS_INTERVAL_AT_CAPACITY: Duration = Duration::from_secs(2);
const STATS_INTERVAL_WHILE_PAUSED: Duration = Duration::from_secs(5);
const MIN_STOP_INTERVAL: Duration = Duration::from_secs(60);
/// This many transient failures in a row do not change the environment's conditions.
const TOLERATED_FAILURES: u32 = 2;

struct QueuePoller<'a> {
    context: &'a Arc<EnvironmentContext>,
    handle: &'a Arc<EnvironmentHandle>,
    changes: watch::Receiver<Environment>,
    backoff: Backoff,
    consecutive_failures: u32,
    last_decision: PollDecision,
    last_work_at: Option<Instant>,
    /// The poll after one that returned work bypasses the rate limiter.
    last_poll_had_work: bool,
    next_stats_at: Instant,
    /// When each work item that needs no Pod was last stopped, by its id.
    stopped_at: HashMap<String, Instant>,
    idle_eviction: IdleEviction,
}

pub async fn run(context: &Arc<EnvironmentContext>, handle: &Arc<EnvironmentHandle>) {
    let mut poller = QueuePoller {
        context,
        handle,
        changes: handle.subscribe(),
        backoff: Backoff::new(Duration::from_millis(250), Duration::from_secs(10)),
        consecutive_failures: 0,
        last_decision: PollDecision::Checking,
        last_work_at: None,
        last_poll_had_work: false,
        next_stats_at: Instant::now(),
        stopped_at: HashMap::new(),
        idle_eviction: IdleEviction::default(),
    };
    loop {
        context.operator.election.wait_until_leader().await;
        poller.changes.mark_unchanged();
        // The futures are boxed so that the task of each environment stays small.
        match poller.update_decision() {
            PollDecision::Poll => Box::pin(poller.poll_queue()).await,
            decision => Box::pin(poller.wait_without_polling(decision)).await,
        }
    }
}

impl QueuePoller<'_> {
    fn update_decision(&mut self) -> PollDecision {
        let (decision, quota_wait) = {
            let snapshot = self.context.registry.take_snapshot(self.handle);
            let decision = decide_poll(&snapshot, &snapshot.compute_usage());
            let quota_wait = update_quota_wait(&snapshot, &decision);
            (decision, quota_wait)
        };
        self.handle.record(StateEvent::QuotaWaitUpdated(quota_wait));
        if decision != self.last_decision {
            if matches!(decision, PollDecision::AtCapacity(limit, _) if limit != CapacityLimit::MaxSessions) {
                self.context.operator.metrics.count_quota_wait();
            }
            self.last_decision = decision.clone();
            self.handle.request_reconcile();
        }
        decision
    }

    async fn poll_queue(&mut self) {
        let (operator, handle) = (&self.context.operator, self.handle);
        if !std::mem::take(&mut self.last_poll_had_work) {
            let acquire_for_webhook = async {
                handle.poll_requested.notified().await;
                operator.rate_limiter.acquire_urgent().await;
            };
            tokio::select! {
                () = operator.rate_limiter.acquire(self.get_priority()) => {}
                () = acquire_for_webhook => {}
            }
        }
        let quota_key = CacheKey::for_namespace(&handle.key.namespace);
        let has_quotas = !operator.caches.quotas.snapshot(&quota_key).is_empty();
        if has_quotas
            && self.may_have_stale_quotas()
            && let Err(error) = operator.caches.quotas.refresh_namespace(&quota_key).await
        {
            tracing::warn!(%error, "cannot refresh the ResourceQuotas before a poll");
            return sleep(self.backoff.next_delay()).await;
        }
        // The decision may have changed during the waits above.
        let may_poll = self.update_decision() == PollDecision::Poll && operator.election.is_leader();
        let Some(client) = handle.get_client().filter(|_| may_poll) else { return };

        let options = PollOptions {
            block: PollOptions::MAX_BLOCK,
            reclaim_older_than: get_reclaim_window(&handle.get_current().state),
            worker_id: Some(operator.replica.name.clone()),
        };
        let started_at = Instant::now();
        handle.record(StateEvent::PollStarted);
        let response = client.with_timeout(REQUEST_TIMEOUT).poll_work(&handle.key.id, &options).await;
        handle.record(StateEvent::PollFinished);
        let response =
            response.map(|work| work.map(|work| (dispatch_work_item(self.context, handle, &client, &work), work)));
        if has_quotas {
            self.wake_quota_waiters();
        }
        match self.record_api_result(response, &client).await {
            Some(Some((DispatchOutcome::Dispatched, _))) => {
                (self.last_work_at, self.next_stats_at) = (Some(Instant::now()), Instant::now());
                self.last_poll_had_work = true;
            }
            Some(Some((DispatchOutcome::NeedsNoPod, work))) => self.stop_unneeded_work_item(&client, &work).await,
            Some(None) => {
                handle.record(StateEvent::QueueMeasured(QueueState::default()));
                // Limits the poll rate if the server returns an empty response without blocking.
                sleep_until(started_at + PollOptions::MAX_BLOCK / 2).await;
            }
            None => {}
        }
    }

    /// Reads the queue's depth at intervals, which also verifies the key, and evicts idle Pods if that frees capacity.
    async fn wait_without_polling(&mut self, decision: PollDecision) {
        let (operator, handle) = (&self.context.operator, self.handle);
        let is_deferred = matches!(decision, PollDecision::Defer(_));
        let is_at_capacity = matches!(decision, PollDecision::AtCapacity(..));
        self.last_poll_had_work &= is_deferred || is_at_capacity;
        let is_key_accepted = handle.get_current().state.credential == KeyState::Accepted;
        let are_stats_due = !operator.rate_limiter.is_paused(&handle.key)
            && (!is_key_accepted || (!is_deferred && Instant::now() >= self.next_stats_at));
        let Some(client) = handle.get_client().filter(|_| are_stats_due) else {
            timeout(DECISION_INTERVAL, self.changes.changed()).await.ok();
            return;
        };
        if is_key_accepted {
            // Capacity that becomes free must not wait behind the rate limiter.
            if timeout(STATS_INTERVAL_AT_CAPACITY, operator.rate_limiter.acquire(self.get_priority())).await.is_err() {
                return;
            }
        } else if self.consecutive_failures > 0 {
            operator.rate_limiter.acquire(Priority::Quiet).await;
        }
        let response = client.with_timeout(REQUEST_TIMEOUT).get_queue_stats(&handle.key.id).await;
        let Some(stats) = self.record_api_result(response, &client).await else { return };
        let depth = stats.depth.try_into().unwrap_or(u32::MAX);
        handle.record(StateEvent::QueueMeasured(QueueState { depth, oldest_queued_at: stats.oldest_queued_at }));
        self.next_stats_at =
            Instant::now() + if is_at_capacity { STATS_INTERVAL_AT_CAPACITY } else { STATS_INTERVAL_WHILE_PAUSED };
        if let PollDecision::AtCapacity(limit, _) = decision {
            self.evict_idle_pods(limit, depth).await;
        }
    }

    async fn evict_idle_pods(&mut self, limit: CapacityLimit, queue_depth: u32) {
        let environments = match limit {
            CapacityLimit::MaxSessions => vec![self.handle.clone()],
            CapacityLimit::QuotaUsedByOperator | CapacityLimit::QuotaRefusedDryRun => {
                self.list_namespace_environments()
            }
            CapacityLimit::QuotaUsedByOtherWorkloads => return,
        };
        let waiting_count =
            self.context.registry.take_snapshot(self.handle).compute_usage().count_waiting_for_capacity();
        self.idle_eviction.free_capacity(self.context, &environments, queue_depth.saturating_add(waiting_count)).await;
    }

    /// Stops a work item that needs no Pod. If the API offers it again soon, it is left without an ack, which hides
    /// it from polls for a few seconds.
    async fn stop_unneeded_work_item(&mut self, client: &Client, work: &Work) {
        self.stopped_at.retain(|_, stopped_at| stopped_at.elapsed() < MIN_STOP_INTERVAL);
        if self.stopped_at.contains_key(&work.id) {
            return;
        }
        let (environment_id, deadline) = (&self.handle.key.id, Instant::now() + REQUEST_TIMEOUT);
        // Only the stop ends the work item, so a failed ack or heartbeat does not matter.
        if client.ack_work(environment_id, &work.id).await.is_ok() {
            client.send_heartbeat(environment_id, &work.id, NO_HEARTBEAT).await.ok();
        }
        match agents_api::retry_until(deadline, || client.stop_work(environment_id, &work.id, StopMode::Force)).await {
            Ok(()) => drop(self.stopped_at.insert(work.id.clone(), Instant::now())),
            Err(error) => self.context.operator.record_api_error(&self.handle.key, &error),
        }
    }

    /// Records what a response shows about the key. After a failure, waits out the backoff or until the key changes.
    async fn record_api_result<T>(&mut self, result: agents_api::Result<T>, client: &Arc<Client>) -> Option<T> {
        let error = match result {
            Ok(value) => {
                self.consecutive_failures = 0;
                self.backoff.reset();
                self.record_key_state(KeyState::Accepted, client);
                return Some(value);
            }
            Err(error) => error,
        };
        self.context.operator.record_api_error(&self.handle.key, &error);
        self.consecutive_failures += 1;
        tracing::warn!(%error, "cannot read the work queue");
        if error.status() == Some(429) {
            // The status shows the pause.
            self.handle.request_reconcile();
        } else if !error.is_transient() || self.consecutive_failures > TOLERATED_FAILURES {
            let reason = explain_api_error(&error, self.handle.resource().spec.base_url());
            self.record_key_state(KeyState::Failing(reason), client);
        }
        let retry_at = Instant::now() + self.backoff.next_delay_after(&error).min(MAX_PAUSE);
        while self.handle.is_current_client(client) && timeout_at(retry_at, self.changes.changed()).await.is_ok() {}
        None
    }

    fn record_key_state(&self, key_state: KeyState, client: &Arc<Client>) {
        if self.handle.is_current_client(client) && self.handle.record(StateEvent::KeyChecked(key_state)) {
            self.context.registry.notify_duplicates(&self.handle.key);
        }
    }

    fn get_priority(&self) -> Priority {
        let had_work_recently = self.last_work_at.is_some_and(|time| time.elapsed() < BUSY_PERIOD);
        if had_work_recently || self.handle.get_current().state.queue.depth > 0 {
            Priority::Busy
        } else {
            Priority::Quiet
        }
    }

    /// Whether the namespace has a Pod that is so new that the cached quotas may not count it yet.
    fn may_have_stale_quotas(&self) -> bool {
        let (pods, threshold) = (&self.context.operator.caches.pods, Timestamp::now() - QUOTA_WATCH_LAG);
        let mut environments = self.list_namespace_environments().into_iter();
        environments.any(|environment| pods.snapshot(&environment.key).iter().any(|pod| pod.created_at >= threshold))
    }

    /// The capacity that the finished poll held may now go to an environment that waits for it.
    fn wake_quota_waiters(&self) {
        for environment in self.list_namespace_environments() {
            if environment.get_current().state.quota_wait.started_at.is_some() {
                environment.notify_changed();
            }
        }
    }

    fn list_namespace_environments(&self) -> Vec<Arc<EnvironmentHandle>> {
        self.context.registry.find_handles(|key| key.namespace == self.handle.key.namespace)
    }
}

fn explain_api_error(error: &agents_api::Error, base_url: &str) -> StatusReason {
    match error.status() {
        Some(401 | 403) => StatusReason::new(Reason::KeyRefused, format!("the environment key was refused: {error}")),
        Some(404) => StatusReason::new(
            Reason::EnvironmentNotFound,
            format!("check environmentId, and that the organisation has the beta: {error}"),
        ),
        _ => StatusReason::new(Reason::ApiUnreachable, format!("{base_url}: {error}")),
    }
}
