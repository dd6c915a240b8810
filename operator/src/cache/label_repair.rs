//! Restores the labels by which the operator finds its objects.
//!
//! A watch with a label selector reports an object that loses the label as deleted, and the event holds the object's
//! previous state. Only an uncached read tells the two cases apart, so the object stays cached until then.
//!
//! Every replica repairs labels, which also covers a failover. The patch is idempotent and conditional.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use agents_api::Backoff;
use futures::{StreamExt, stream};
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::{
    shared::Cache,
    view::{CacheKey, View},
};
use crate::error::RequestError;

const MAX_CONCURRENT_REPAIRS: usize = 8;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
enum RepairOutcome {
    /// The object has its labels, or does not exist.
    Settled,
    /// The object must be read again: an admission webhook may undo a patch of its labels, or a 404 was inconclusive.
    Unverified,
}

impl<V: View> Cache<V> {
    pub(super) async fn repair_labels(self: Arc<Self>) {
        let mut backoff = Backoff::new(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
        let (mut unsettled, mut retry_at) = (BTreeSet::new(), Instant::now());
        loop {
            tokio::select! {
                () = self.repair_requested.notified() => {}
                () = sleep_until(retry_at), if !unsettled.is_empty() => {
                    self.repair_queue.lock().unwrap().append(&mut unsettled);
                }
            }
            let queued = mem::take(&mut *self.repair_queue.lock().unwrap());
            let starts_retry_timer = unsettled.is_empty();
            let mut repairs = stream::iter(queued)
                .map(|(key, name)| self.clone().repair_and_log(key, name))
                .buffer_unordered(MAX_CONCURRENT_REPAIRS);
            while let Some(object) = repairs.next().await {
                unsettled.extend(object);
            }
            if unsettled.is_empty() {
                backoff.reset();
            } else if starts_retry_timer {
                retry_at = Instant::now() + backoff.next_delay();
            }
        }
    }

    /// Returns its arguments if the object must be read again.
    async fn repair_and_log(self: Arc<Self>, key: CacheKey, name: String) -> Option<(CacheKey, String)> {
        let result = self.repair_object(&key, &name).await;
        let outcome = result.inspect_err(|error| tracing::warn!(%error, "cannot verify or restore an object's labels"));
        (outcome != Ok(RepairOutcome::Settled)).then_some((key, name))
    }

    async fn repair_object(&self, key: &CacheKey, name: &str) -> Result<RepairOutcome, RequestError> {
        let Some(object) = self.read(key, name).await? else {
            // The store ignores a 404 that overlaps with a response or an event about the object, even an outdated one.
            let is_still_cached = self.get(key, name).is_some();
            return Ok(if is_still_cached { RepairOutcome::Unverified } else { RepairOutcome::Settled });
        };
        let Some(cached_key) = self.find_key(&object) else { return Ok(RepairOutcome::Settled) };
        let labels = self.find_missing_labels(&object, Some(&cached_key));
        if labels.is_empty() {
            return Ok(RepairOutcome::Settled);
        }
        tracing::warn!(namespace = key.namespace, name, ?labels, "restoring labels that were removed or changed");
        let patch = json!({"metadata": {"resourceVersion": object.resource_version(), "labels": labels}});
        self.patch(&cached_key, name, patch).await?;
        Ok(RepairOutcome::Unverified)
    }
}
