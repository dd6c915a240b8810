//! Everything that a decision about one environment depends on, at one point in time.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use super::{state::EnvironmentState, usage::SessionUsage};
use crate::{
    cache::{CacheKey, EnvironmentObjects, NetworkPolicyView, QuotaView, Store},
    clock::Now,
    crd::SelfHostedEnvironment,
};

/// A `SelfHostedEnvironment` with its in-memory state.
#[derive(Clone)]
pub struct Environment {
    pub key: CacheKey,
    /// Its spec includes the operator's `environmentDefaults`.
    pub resource: Arc<SelfHostedEnvironment>,
    /// The Secrets that the spec gives to a Pod.
    pub secret_names: Arc<BTreeSet<String>>,
    pub state: Arc<EnvironmentState>,
}

#[derive(Clone)]
pub struct Snapshot {
    pub now: Now,
    pub environment: Environment,
    pub objects: EnvironmentObjects,
    pub network_policy: Option<Arc<NetworkPolicyView>>,
    /// The other environments that have the same `spec.environmentId`. It also has the rest of the namespace if they
    /// can affect this one, which needs a ResourceQuota or an entry in [`Environment::secret_names`].
    pub peers: Vec<Environment>,
    /// A 429 response has paused this environment's polls.
    pub is_rate_limited: bool,
    /// `None` in a namespace without a ResourceQuota.
    pub quotas: Option<NamespaceQuotas>,
}

#[derive(Clone)]
pub struct NamespaceQuotas {
    pub quotas: Arc<Store<QuotaView>>,
    /// The other environments that compete for these quotas, one for each id.
    pub competitors: Vec<(Environment, EnvironmentObjects)>,
}

impl Environment {
    pub fn new(key: CacheKey, resource: Arc<SelfHostedEnvironment>, state: Arc<EnvironmentState>) -> Self {
        let mut secret_names = BTreeSet::new();
        collect_secret_names(&serde_json::json!(resource.spec), &mut secret_names);
        Self { key, resource, secret_names: Arc::new(secret_names), state }
    }

    pub fn generation(&self) -> i64 {
        self.resource.metadata.generation.unwrap_or_default()
    }
}

impl Snapshot {
    pub fn compute_usage(&self) -> SessionUsage<'_> {
        SessionUsage::compute(&self.objects, &self.environment.state.reserved_slots, self.now.wall)
    }

    /// This environment and its peers in the same namespace.
    pub fn list_namespace_environments(&self) -> impl Iterator<Item = &Environment> {
        let neighbours = self.peers.iter().filter(|peer| peer.key.namespace == self.environment.key.namespace);
        std::iter::once(&self.environment).chain(neighbours)
    }
}

fn collect_secret_names(value: &Value, names: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_secret_names(item, names)),
        Value::Object(fields) => {
            for (field, value) in fields {
                let name = match field.as_str() {
                    "secretName" => value.as_str(),
                    "secret" | "secretRef" | "secretKeyRef" => value["name"].as_str(),
                    _ => None,
                };
                names.extend(name.map(String::from));
                collect_secret_names(value, names);
            }
        }
        _ => {}
    }
}
