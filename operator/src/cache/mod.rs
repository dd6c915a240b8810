//! Watch-fed caches of the operator's objects, reduced to the fields that decisions need.
//!
//! kube's reflector would keep whole objects, and would show a write only after its watch event arrives.
//! Capacity is computed from these caches, so they also store the response to each of the operator's own requests.
//!
//! | Module | Contains |
//! |---|---|
//! | `view`, `views`, `pod`, `quota_usage` | what is kept of each kind |
//! | `store` | one environment's objects in memory, with no I/O |
//! | `shared`, `watch`, `requests` | [`Cache`]: the stores of one kind, their watch, and reads and writes through them |
//! | `decode`, `label_repair` | what happens to an object with an unreadable field, or without its labels |

mod decode;
mod label_repair;
mod pod;
mod quota_usage;
mod requests;
mod shared;
mod store;
#[cfg(test)]
mod tests;
mod view;
mod views;
mod watch;

use std::sync::Arc;

use tokio::{sync::mpsc, task::JoinSet};

pub use self::{
    decode::Decoded,
    pod::{NodeState, PodDeletion, PodLifecycle, PodView, StartProblem},
    quota_usage::PodQuotaUsage,
    requests::DeleteMode,
    shared::Cache,
    store::{ObjectVersion, Presence, Store},
    view::{CacheKey, Change, IdentityLabels, Role, View, get_creation_time},
    views::{AssignmentView, NetworkPolicyView, PvcView, QuotaLimit, QuotaView, SecretView},
    watch::{build_watch_backoff, build_watch_config},
};
use crate::crd::{SandboxSession, SelfHostedEnvironment};

/// The cache of each kind that the operator watches.
pub struct Caches {
    pub environments: Arc<Cache<SelfHostedEnvironment>>,
    pub sessions: Arc<Cache<SandboxSession>>,
    pub pods: Arc<Cache<PodView>>,
    pub secrets: Arc<Cache<SecretView>>,
    pub pvcs: Arc<Cache<PvcView>>,
    pub network_policies: Arc<Cache<NetworkPolicyView>>,
    pub quotas: Arc<Cache<QuotaView>>,
}

/// An immutable snapshot of one environment's objects.
///
/// Taking one copies no object. Do not hold it across an `.await`: while it exists, a write to the cache has to
/// copy the store that the snapshot shares.
#[derive(Clone, Default)]
pub struct EnvironmentObjects {
    pub sessions: Arc<Store<SandboxSession>>,
    pub pods: Arc<Store<PodView>>,
    pub secrets: Arc<Store<SecretView>>,
    pub pvcs: Arc<Store<PvcView>>,
}

impl Caches {
    /// Starts the watches in `tasks`, and returns once each has listed its objects. An empty `namespaces` means all.
    pub async fn start(
        client: &kube::Client,
        namespaces: &[String],
        changes: &mpsc::UnboundedSender<Change>,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        Self {
            environments: Cache::start(client, namespaces, changes, tasks).await,
            sessions: Cache::start(client, namespaces, changes, tasks).await,
            pods: Cache::start(client, namespaces, changes, tasks).await,
            secrets: Cache::start(client, namespaces, changes, tasks).await,
            pvcs: Cache::start(client, namespaces, changes, tasks).await,
            network_policies: Cache::start(client, namespaces, changes, tasks).await,
            quotas: Cache::start(client, namespaces, changes, tasks).await,
        }
    }

    pub fn snapshot(&self, key: &CacheKey) -> EnvironmentObjects {
        EnvironmentObjects {
            sessions: self.sessions.snapshot(key),
            pods: self.pods.snapshot(key),
            secrets: self.secrets.snapshot(key),
            pvcs: self.pvcs.snapshot(key),
        }
    }
}
