//! Conflicts between environments: two resources for one work queue, and a key that a Pod would receive.

use kube::ResourceExt;

use super::{
    snapshot::{Environment, Snapshot},
    state::KeyState,
};
use crate::{
    cache::get_creation_time,
    crd::{Reason, SelfHostedEnvironment, StatusReason},
};

/// Orders the resources that name the same environment id. The first one serves it.
pub fn get_precedence(resource: &SelfHostedEnvironment) -> impl Ord + use<> {
    // Creation times are whole seconds. In a tie, the resource that is already Ready keeps the id.
    let is_ready = resource.status.as_ref().is_some_and(|status| status.is_ready());
    (get_creation_time(resource), !is_ready, resource.namespace(), resource.name_any())
}

/// Whether the objects with this namespace and environment id belong to this resource and not to an older one.
pub fn owns_objects(snapshot: &Snapshot) -> bool {
    !list_older_peers(snapshot).any(|peer| peer.key == snapshot.environment.key)
}

/// Returns why this resource may not serve its work queue, if an older resource does.
pub fn find_duplicate(snapshot: &Snapshot) -> Option<StatusReason> {
    let Environment { key, resource, .. } = &snapshot.environment;
    let older = list_older_peers(snapshot).find(|peer| {
        let can_share_queue = !resource.spec.workspace.is_persistent() && !peer.resource.spec.workspace.is_persistent();
        // A resource that names another team's id without holding its key must not lock that team out.
        let is_same_queue =
            resource.spec.base_url() == peer.resource.spec.base_url() && may_hold_key(&peer.state.credential);
        peer.key == *key || (is_same_queue && !can_share_queue)
    })?;
    let (namespace, name) = (&older.key.namespace, older.resource.name_any());
    let message = format!("{namespace}/{name} already serves {}, and its workspaces are stored there", key.id);
    Some(StatusReason::new(Reason::DuplicateEnvironment, message))
}

/// Finds a reference, anywhere in the spec, to a Secret that holds the key of an environment in this namespace. The
/// CRD's own rule covers only volumes with the environment's own key.
pub fn find_exposed_key(snapshot: &Snapshot) -> Option<StatusReason> {
    let secret_names = &snapshot.environment.secret_names;
    let key_owner = (snapshot.list_namespace_environments().map(|environment| &environment.resource))
        .find(|resource| secret_names.contains(&resource.spec.environment_key_secret_ref.name))?;
    let (secret, owner) = (&key_owner.spec.environment_key_secret_ref.name, key_owner.name_any());
    let message = format!(
        "the Pod would get Secret {secret}, which holds the key of environment {owner}; a key never enters a Pod"
    );
    Some(StatusReason::new(Reason::KeyInPod, message))
}

/// The resources with the same environment id that take precedence over this one.
fn list_older_peers(snapshot: &Snapshot) -> impl Iterator<Item = &Environment> {
    let Environment { key, resource, .. } = &snapshot.environment;
    snapshot
        .peers
        .iter()
        .filter(|peer| peer.key.id == key.id && get_precedence(&peer.resource) < get_precedence(resource))
}

fn may_hold_key(key: &KeyState) -> bool {
    match key {
        KeyState::Unread | KeyState::Unverified | KeyState::Accepted => true,
        KeyState::Invalid(_) => false,
        KeyState::Failing(failure) => failure.reason == Reason::ApiUnreachable,
    }
}
