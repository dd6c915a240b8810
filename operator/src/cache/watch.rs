//! Fills a cache from a watch.

use std::{pin::pin, sync::Arc, time::Duration};

use backon::ExponentialBuilder;
use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::Instant,
};

use super::{
    decode::Decoded,
    shared::Cache,
    store::{Presence, TOMBSTONE_TTL},
    view::{Change, View},
};

/// The API server ends each watch after this time. kube replaces a watch that outlives it, which detects a dead
/// connection.
const WATCH_TIMEOUT_SECONDS: u32 = 25;
/// The most that one page of a list can hold. A page is in memory whole, as text and as objects.
const LIST_PAGE_BYTES: u32 = 64 << 20;

pub fn build_watch_config() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_TIMEOUT_SECONDS)
}

/// kube's default backoff grows to 30 s and more. A leader resumes within a second of an outage, and would decide from
/// outdated caches for that long.
pub fn build_watch_backoff() -> watcher::ExponentialBackoff {
    let delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(500))
        .with_max_delay(Duration::from_millis(2500));
    delays.with_jitter().without_max_times().into()
}

impl<V: View> Cache<V> {
    /// Starts one watch for each of `namespaces`, or one for the cluster, and returns once all have listed.
    pub(super) async fn start(
        client: &kube::Client,
        namespaces: &[String],
        changes: &mpsc::UnboundedSender<Change>,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let cache = Arc::new(Self::new(client.clone(), changes.clone()));
        tasks.spawn(cache.clone().expire_tombstones());
        tasks.spawn(cache.clone().repair_labels());
        for namespace in namespaces.iter().cloned().map(Some).chain(namespaces.is_empty().then_some(None)) {
            let (listed_sender, listed) = oneshot::channel();
            tasks.spawn(cache.clone().watch_objects(namespace, listed_sender));
            listed.await.expect("a watcher stream never ends");
        }
        cache
    }

    async fn watch_objects(self: Arc<Self>, namespace: Option<String>, listed: oneshot::Sender<()>) {
        let api: Api<Decoded<V::Object>> = match &namespace {
            Some(namespace) => Api::namespaced(self.client.clone(), namespace),
            None => Api::all(self.client.clone()),
        };
        let mut config = build_watch_config().page_size(LIST_PAGE_BYTES / V::MAX_OBJECT_BYTES);
        config.label_selector = V::LABEL_SELECTOR.map(String::from);
        let kind = V::Object::kind(&());
        let mut events = pin!(watcher(api, config).backoff(build_watch_backoff()));
        let mut listed = Some(listed);
        let mut list_started_at = Instant::now();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => list_started_at = Instant::now(),
                Ok(Event::InitApply(Decoded(Ok(object)))) if listed.is_some() => {
                    self.insert(object, None, Presence::Present);
                }
                Ok(Event::InitApply(Decoded(Ok(object))) | Event::Apply(Decoded(Ok(object)))) => {
                    let cached_key = self.find_key(&object);
                    self.insert(object, cached_key.as_ref(), Presence::Present);
                }
                Ok(Event::Delete(Decoded(Ok(object)))) => self.handle_delete_event(object),
                Ok(Event::InitDone) => {
                    self.handle_unlisted_objects(namespace.as_deref(), list_started_at);
                    listed.take().map(|listed| listed.send(()));
                }
                // An object without a required field counts as deleted, so that its previous state has no effect.
                Ok(Event::InitApply(unreadable) | Event::Apply(unreadable) | Event::Delete(unreadable)) => {
                    if let Some(key) = self.find_key(&unreadable) {
                        self.mark_missing(&key, &unreadable.name_any(), Instant::now());
                    }
                }
                Err(error) => {
                    tracing::warn!(%kind, %error, "watch failed; check that the CRDs and roles are installed")
                }
            }
        }
    }

    fn handle_delete_event(&self, object: V::Object) {
        // An object whose deletion was not under way may only have lost the label that the watch selects.
        let may_exist = V::LABEL_SELECTOR.is_some() && object.meta().deletion_grace_period_seconds != Some(0);
        match self.find_key(&object) {
            Some(key) if may_exist => self.request_repair(key, object.name_any()),
            cached_key => self.insert(object, cached_key.as_ref(), Presence::Deleted),
        }
    }

    /// Handles the objects that were deleted or lost their label while no watch was open. `None` means every namespace.
    fn handle_unlisted_objects(&self, namespace: Option<&str>, list_started_at: Instant) {
        for key in self.list_keys().iter().filter(|key| namespace.is_none_or(|name| name == key.namespace)) {
            let names = self.snapshot(key).find_unlisted(list_started_at);
            for name in names {
                match V::LABEL_SELECTOR {
                    Some(_) => self.request_repair(key.clone(), name),
                    None => self.mark_missing(key, &name, list_started_at),
                }
            }
        }
    }

    async fn expire_tombstones(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TOMBSTONE_TTL).await;
            self.remove_expired_tombstones();
        }
    }
}
