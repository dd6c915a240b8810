//! An environment and its work queue: which item a poll returns, the queue's statistics, and the rate limit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tokio::sync::Notify;

use super::records::Run;
use super::table::Table;
use super::webhooks::WebhookEndpoint;
use super::work_item::{WorkItem, WorkRef, WorkState};
use crate::clock::Time;
use crate::error::Result;
use crate::switches::Switches;

/// A worker counts towards `workers_polling` for this long after its last poll.
const POLLING_WORKER_WINDOW: Duration = Duration::from_secs(30);

pub struct Environment {
    /// The environment in the API's representation.
    pub json: Value,
    pub switches: Switches,
    pub webhook: Option<Arc<WebhookEndpoint>>,
    pub work_items: Table<WorkItem>,
    /// The ids of all work items, oldest first.
    pub work_ids: Vec<String>,
    /// Wakes long polls.
    pub work_queued: Arc<Notify>,
    /// The ids of the work items that no poll has returned, by the time at which they were queued.
    unpolled: BTreeMap<Time, String>,
    /// The ids of the work items that were polled and not acked, by the time of their last delivery.
    unacked: BTreeMap<Time, String>,
    last_poll_by_worker: HashMap<String, Time>,
    rate_limit_bucket: LeakyBucket,
}

/// The number of requests that counted against the rate limit at `updated_at`.
struct LeakyBucket {
    level: f64,
    updated_at: Time,
}

impl Environment {
    pub fn new(json: Value) -> Self {
        Self {
            json,
            switches: Switches::default(),
            webhook: None,
            work_items: Table::new("Work"),
            work_ids: Vec::new(),
            work_queued: Arc::default(),
            unpolled: BTreeMap::new(),
            unacked: BTreeMap::new(),
            last_poll_by_worker: HashMap::new(),
            rate_limit_bucket: LeakyBucket { level: 0.0, updated_at: Time::now() },
        }
    }

    /// Creates a work item and queues it.
    pub fn add_work_item(&mut self, work: &WorkRef, data: Value) -> Result<()> {
        let item = WorkItem {
            work_ref: work.clone(),
            data,
            metadata: Map::new(),
            state: WorkState::Stopped,
            last_heartbeat: None,
            runs: Vec::new(),
            queue_key: None,
        };
        self.work_items.insert(&work.id, item)?;
        self.work_ids.push(work.id.clone());
        self.enqueue_if_stopped(&work.id)
    }

    /// Starts the next run of a stopped work item. For any other state it does nothing, and defers nothing either.
    pub fn enqueue_if_stopped(&mut self, work_id: &str) -> Result<()> {
        let item = self.work_items.get_mut(work_id)?;
        if item.state != WorkState::Stopped {
            return Ok(());
        }
        let now = Time::now();
        item.state = WorkState::Queued;
        item.queue_key = Some(now);
        item.runs.push(Run { queued_at: Some(now), ..Run::default() });
        if self.switches.requeue_resets_lease {
            item.last_heartbeat = None;
        }
        self.unpolled.insert(now, work_id.to_owned());
        self.work_queued.notify_waiters();
        Ok(())
    }

    /// Removes the work item from the queue if it is there, and returns it.
    pub fn dequeue(&mut self, work_id: &str) -> Result<&mut WorkItem> {
        let item = self.work_items.get_mut(work_id)?;
        if let Some(queue_key) = item.queue_key.take() {
            self.unpolled.remove(&queue_key);
            self.unacked.remove(&queue_key);
        }
        Ok(item)
    }

    /// Returns the next work item for a poll. It stays `queued`, and a later poll returns it again only if this
    /// delivery is older than that poll's `reclaim_older_than`.
    pub fn deliver_next_item(&mut self, reclaim_older_than: Duration, worker_id: Option<&str>) -> Option<&WorkItem> {
        let now = Time::now();
        if let Some(worker_id) = worker_id {
            self.last_poll_by_worker.insert(worker_id.to_owned(), now);
        }
        let (_, work_id) = match self.time_until_reclaim(reclaim_older_than) {
            Some(Duration::ZERO) => self.unacked.pop_first()?,
            _ => self.unpolled.pop_first()?,
        };
        let item = self.work_items.get_mut(&work_id).ok()?;
        item.queue_key = Some(now);
        let run = item.current_run_mut();
        run.polled_at.get_or_insert(now);
        run.delivery_count += 1;
        run.worker_id = worker_id.map(str::to_owned);
        self.unacked.insert(now, work_id);
        Some(item)
    }

    /// The time until a poll with `reclaim_older_than` would redeliver an unacked work item, if there is one.
    pub fn time_until_reclaim(&self, reclaim_older_than: Duration) -> Option<Duration> {
        let (delivered_at, _) = self.unacked.first_key_value()?;
        Some(reclaim_older_than.saturating_sub(delivered_at.elapsed()))
    }

    pub fn compute_queue_stats(&mut self) -> Value {
        self.last_poll_by_worker.retain(|_, polled_at| polled_at.elapsed() < POLLING_WORKER_WINDOW);
        let oldest_queued_at = self
            .unpolled
            .values()
            .take(1)
            .chain(self.unacked.values())
            .filter_map(|work_id| self.work_items.get(work_id).ok()?.current_run().queued_at)
            .min();
        json!({
            "type": "work_queue_stats",
            "depth": self.unpolled.len(),
            "pending": self.unacked.len(),
            "oldest_queued_at": oldest_queued_at.map(Time::to_rfc3339),
            "workers_polling": self.last_poll_by_worker.len(),
        })
    }

    /// Counts a work request against a leaky bucket whose capacity is one minute's limit. If the bucket is full,
    /// returns the time after which the request would be admitted.
    pub fn try_admit_request(&mut self) -> Result<(), Duration> {
        let Some(requests_per_minute) = self.switches.work_requests_per_minute else {
            return Ok(());
        };
        let capacity = f64::from(requests_per_minute.get());
        let leak_per_second = capacity / 60.0;
        let bucket = &mut self.rate_limit_bucket;
        let leaked = bucket.updated_at.elapsed().as_secs_f64() * leak_per_second;
        let level = (bucket.level - leaked).clamp(0.0, capacity) + 1.0;
        if level > capacity {
            return Err(Duration::from_secs_f64((level - capacity) / leak_per_second));
        }
        *bucket = LeakyBucket { level, updated_at: Time::now() };
        Ok(())
    }
}
