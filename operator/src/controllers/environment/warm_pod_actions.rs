//! Executes the planner's creations and deletions of warm Pods.

use jiff::Timestamp;
use kube::ResourceExt;

use super::{handle::EnvironmentHandle, state::StateEvent, usage::SessionUsage};
use crate::{
    builders::{self, Owner, Template},
    cache::{DeleteMode, Role},
    context::Context,
    error::{ErrorKind, RequestError},
};

/// Creates a PVC, a Pod and a Secret with one new name. If a step fails, it deletes the others again.
pub async fn create_warm_pod(
    operator: &Context,
    handle: &EnvironmentHandle,
    template: &Template,
) -> Result<(), RequestError> {
    let name = builders::generate_warm_name(&handle.key.id);
    let result = create_objects(operator, handle, template, &name).await;
    if let Err(error) = &result {
        handle.record(StateEvent::WarmPodFailed { template_hash: template.hash.clone() });
        // A request that was refused created nothing, and nothing else exists if it was the first.
        if error.kind() == ErrorKind::Indeterminate || has_cached_objects(operator, handle, &name) {
            delete_warm_pod(operator, handle, &name).await?;
        }
    }
    result
}

async fn create_objects(
    operator: &Context,
    handle: &EnvironmentHandle,
    template: &Template,
    name: &str,
) -> Result<(), RequestError> {
    let (caches, key, resource) = (&operator.caches, &handle.key, handle.resource());
    let owner = Owner::Environment(&resource);
    if template.is_persistent() {
        caches.pvcs.create(key, &template.build_pvc(owner, name)).await.inspect_err(|error| {
            if error.kind() == ErrorKind::QuotaExceeded {
                handle.record(StateEvent::WarmPvcOverQuota { template_hash: template.hash.clone() });
            }
        })?;
    }
    // The Secret is created last, because it names the Pod's UID.
    let pod = caches.pods.create(key, &template.build_pod_named(owner, name)).await?;
    caches.secrets.create(key, &builders::build_warm_secret(&resource, name, &pod.uid().unwrap_or_default())).await?;
    Ok(())
}

/// Deletes the Secret first, and only while it is still empty. An assignment writes the same Secret conditionally,
/// so an assignment and a deletion cannot both succeed.
pub async fn delete_warm_pod(operator: &Context, handle: &EnvironmentHandle, name: &str) -> Result<(), RequestError> {
    let (caches, key) = (&operator.caches, &handle.key);
    operator.election.wait_until_leader().await;
    if is_assigned(operator, handle, name) {
        return Ok(());
    }
    caches.secrets.refresh(key, name).await?;
    if caches.secrets.get(key, name).is_some_and(|secret| secret.session.is_some()) {
        // Either its session adopts the Pod, or the garbage collector deletes the Secret and a later plan the rest.
        return Ok(());
    }
    caches.secrets.delete(key, name, DeleteMode::IfUnchanged).await?;
    if caches.pods.get(key, name).is_some_and(|pod| pod.role == Role::Warm && pod.deletion.is_none()) {
        caches.pods.delete(key, name, DeleteMode::Graceful).await?;
    }
    caches.pvcs.refresh(key, name).await?;
    if caches.pvcs.get(key, name).is_some_and(|pvc| pvc.session.is_none()) {
        caches.pvcs.delete(key, name, DeleteMode::IfUnchanged).await?;
    }
    Ok(())
}

fn has_cached_objects(operator: &Context, handle: &EnvironmentHandle, name: &str) -> bool {
    operator.caches.pvcs.get(&handle.key, name).is_some() || operator.caches.pods.get(&handle.key, name).is_some()
}

/// Whether a session has reserved the Pod since the plan was made.
fn is_assigned(operator: &Context, handle: &EnvironmentHandle, pod_name: &str) -> bool {
    let (objects, state) = (operator.caches.snapshot(&handle.key), handle.get_current().state);
    SessionUsage::compute(&objects, &state.reserved_slots, Timestamp::now()).assigned_pods.contains(pod_name)
}
