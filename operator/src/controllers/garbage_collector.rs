//! Deletes the Secrets, Pods and NetworkPolicies that a crash or a deleted environment has left behind.
//!
//! It never deletes a PVC: only a session's retention rules delete data.

pub mod leftovers;

use std::time::Duration;

use jiff::Timestamp;

use self::leftovers::{is_leftover_pod, is_leftover_secret};
use crate::{
    builders,
    cache::{Cache, CacheKey, DeleteMode, EnvironmentObjects, View},
    context::Context,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn run(context: &Context) -> ! {
    let caches = &context.caches;
    loop {
        sweep(context, &caches.secrets, DeleteMode::IfUnchanged, |_, objects| {
            let leftovers =
                objects.secrets.iter().filter(|secret| is_leftover_secret(objects, secret, Timestamp::now()));
            leftovers.map(|secret| secret.name.clone()).collect()
        })
        .await;
        sweep(context, &caches.pods, DeleteMode::Graceful, |_, objects| {
            objects.pods.iter().filter(|pod| is_leftover_pod(objects, pod)).map(|pod| pod.name.clone()).collect()
        })
        .await;
        // A NetworkPolicy has no owner, because it must protect a deleted environment's Pods until they have ended.
        sweep(context, &caches.network_policies, DeleteMode::Graceful, |key, objects| {
            let is_unused =
                caches.environments.snapshot(key).is_empty() && !objects.pods.iter().any(|pod| pod.is_active());
            Vec::from_iter(is_unused.then(|| builders::get_network_policy_name(&key.id)))
        })
        .await;
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

/// Deletes the objects that `find_leftovers` names, in every environment. A failure does not end the sweep.
async fn sweep<V: View>(
    context: &Context,
    cache: &Cache<V>,
    mode: DeleteMode,
    find_leftovers: impl Fn(&CacheKey, &EnvironmentObjects) -> Vec<String>,
) {
    for key in cache.list_keys() {
        let list_leftovers = || find_leftovers(&key, &context.caches.snapshot(&key));
        for name in list_leftovers() {
            // An object can be replaced or reused during the previous deletion.
            if list_leftovers().contains(&name)
                && context.election.is_leader()
                && let Err(error) = cache.delete(&key, &name, mode).await
            {
                tracing::warn!(%error, "cannot delete a leftover object");
            }
        }
    }
}
