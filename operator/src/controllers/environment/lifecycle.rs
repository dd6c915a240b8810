//! Registers each cached `SelfHostedEnvironment`, starts its tasks, and stops them when it is deleted.
//!
//! This is not part of `reconcile`, because a resource without a finalizer is not reconciled on deletion.

use std::{collections::HashMap, sync::Arc};

use kube::ResourceExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    abandoned_work,
    context::EnvironmentContext,
    handle::{EnvironmentHandle, ReconcileQueue},
    key_watcher, ownership, poller, reconciler,
};
use crate::{
    cache::CacheKey,
    controllers::{feed::ControllerFeed, supervisor::restart_on_panic},
    crd::SelfHostedEnvironment,
};

pub struct EnvironmentLifecycle {
    context: Arc<EnvironmentContext>,
    feed: ControllerFeed<SelfHostedEnvironment>,
    reconcile_queue: ReconcileQueue,
    /// By the resource's UID.
    tasks: HashMap<Option<String>, AbortOnDropHandle<()>>,
}

impl EnvironmentLifecycle {
    /// Also returns the future that runs the environment `Controller`.
    pub fn new(context: Arc<EnvironmentContext>) -> (Self, impl Future<Output = ()>) {
        let (feed, controller) = ControllerFeed::new();
        let (reconcile_queue, triggers) = mpsc::unbounded_channel();
        let run_controller = reconciler::run(controller, triggers, context.clone());
        (Self { context, feed, reconcile_queue, tasks: HashMap::new() }, run_controller)
    }

    /// Synchronizes the registry with the cached resources that have this key. Returns whether a resource was
    /// created or deleted, or its spec changed.
    pub fn sync_environments(&mut self, key: &CacheKey) -> bool {
        let context = self.context.clone();
        let resources = self.list_resources(key);
        let mut previous_handles = context.registry.get_handles(key);
        let mut has_changed = false;
        let mut handles = Vec::new();
        for resource in &resources {
            let existing = previous_handles.extract_if(.., |handle| handle.resource().uid() == resource.uid()).next();
            has_changed |= existing.as_ref().is_none_or(|handle| handle.replace_resource(resource.clone()));
            handles.push(existing.unwrap_or_else(|| self.start_tasks(key, resource.clone())));
        }
        // Removals go first, because a recreated resource has the name of the deleted one.
        for deleted in previous_handles {
            has_changed = true;
            self.tasks.remove(&deleted.resource().uid());
            let resource = deleted.resource();
            // The `Controller` stores resources by name. One that was recreated with another id may already be there.
            let others = context.registry.find_handles(|other| other.namespace == key.namespace && other != key);
            if !others.iter().any(|other| other.resource().metadata.name == resource.metadata.name) {
                self.feed.remove(Arc::unwrap_or_clone(resource));
            }
        }
        resources.into_iter().for_each(|resource| self.feed.apply(Arc::unwrap_or_clone(resource)));
        context.registry.set_handles(key, handles.clone());
        if has_changed {
            handles.iter().for_each(|handle| context.registry.notify_key_consumers(handle));
            context.registry.notify_duplicates(key);
        }
        has_changed
    }

    /// The resources with this key, in order of precedence, with the operator's `environmentDefaults` applied.
    fn list_resources(&self, key: &CacheKey) -> Vec<Arc<SelfHostedEnvironment>> {
        let operator = &self.context.operator;
        let mut resources: Vec<_> = (operator.caches.environments.snapshot(key).iter())
            .filter(|resource| resource.metadata.deletion_timestamp.is_none())
            .map(|resource| {
                let spec = operator.config.environment_defaults.apply_to(&resource.spec);
                Arc::new(SelfHostedEnvironment {
                    metadata: resource.metadata.clone(),
                    spec,
                    status: resource.status.clone(),
                })
            })
            .collect();
        resources.sort_by_key(|resource| ownership::get_precedence(resource));
        resources
    }

    fn start_tasks(&mut self, key: &CacheKey, resource: Arc<SelfHostedEnvironment>) -> Arc<EnvironmentHandle> {
        let span = tracing::info_span!("environment", namespace = key.namespace, name = resource.name_any());
        let uid = resource.uid();
        let handle = Arc::new(EnvironmentHandle::new(key.clone(), resource, self.reconcile_queue.clone()));
        let (context, task_handle) = (self.context.clone(), handle.clone());
        let tasks = async move {
            tokio::join!(
                restart_on_panic("key watcher", || key_watcher::run(&context, &task_handle)),
                context
                    .operator
                    .shutdown
                    .run_until_cancelled(restart_on_panic("poller", || poller::run(&context, &task_handle))),
                restart_on_panic("abandoned work count", || abandoned_work::run(&context, &task_handle)),
            );
        };
        self.tasks.insert(uid, AbortOnDropHandle::new(tokio::spawn(tasks.instrument(span))));
        handle
    }
}
