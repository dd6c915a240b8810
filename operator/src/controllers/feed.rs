//! Feeds a kube-runtime `Controller` from the operator's cache instead of from a watch of its own.
//!
//! A second watch would double the traffic, lag behind the operator's own writes, and need one `Controller` for each
//! watched namespace.

use std::fmt::Debug;

use futures::{StreamExt, stream};
use kube::{
    Resource,
    runtime::{Controller, WatchStreamExt, reflector, watcher::Event},
};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

pub struct ControllerFeed<K>(mpsc::UnboundedSender<Event<K>>);

impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> ControllerFeed<K> {
    /// Returns a feed and the `Controller` that it feeds, whose store starts empty.
    pub fn new() -> (Self, Controller<K>) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let empty_list = stream::iter([Event::Init, Event::InitDone]);
        let events = empty_list.chain(stream::poll_fn(move |task| receiver.poll_recv(task))).map(Ok);
        let (store, writer) = reflector::store();
        (Self(sender), Controller::for_stream(reflector(writer, events).applied_objects(), store))
    }

    /// Stores `object` and queues its reconciliation.
    pub fn apply(&self, object: K) {
        self.0.send(Event::Apply(object)).ok();
    }

    /// Ends the reconciliation of `object`.
    pub fn remove(&self, object: K) {
        self.0.send(Event::Delete(object)).ok();
    }
}
