//! The CEL rules that must also hold once `environmentDefaults` are merged in, since the API server never sees those.

use std::collections::HashSet;

use ipnet::IpNet;
use runner_protocol::{MemoryConfig, ValidationError};

use super::{
    environment::{EnvironmentSpec, MIN_MAX_RUN_DURATION, MIN_START_DEADLINE},
    hooks::{Hooks, MIN_HOOK_TIMEOUT},
    network::Peer,
    pod_template::PodTemplate,
};

impl EnvironmentSpec {
    /// Checks a spec to which the defaults are applied. The path in an error is relative to `spec`.
    pub fn validate(&self) -> Result<(), ValidationError> {
        MIN_START_DEADLINE.validate(self.start_deadline)?;
        MIN_MAX_RUN_DURATION.validate(self.max_run_duration)?;
        let sync_interval = self.memory.as_ref().and_then(|memory| memory.sync_interval);
        MemoryConfig::MIN_SYNC_INTERVAL.validate(sync_interval).map_err(|error| error.nested_in("memory"))?;
        self.hooks.iter().try_for_each(validate_hooks).map_err(|error| error.nested_in("hooks"))?;
        self.pod_template.iter().try_for_each(validate_pod_template).map_err(|error| error.nested_in("podTemplate"))?;
        for (index, peer) in self.network.allow.iter().enumerate() {
            validate_peer(peer).map_err(|error| error.nested_in(&format!("network.allow[{index}]")))?;
        }
        let mut profile_names = HashSet::new();
        match self.profiles.iter().find(|profile| !profile_names.insert(&profile.name)) {
            Some(profile) => {
                Err(ValidationError::new("profiles", format!("the profile {:?} is declared twice", profile.name)))
            }
            None => Ok(()),
        }
    }
}

fn validate_hooks(hooks: &Hooks) -> Result<(), ValidationError> {
    for (field, hook) in [("setup", &hooks.setup), ("afterRun", &hooks.after_run)] {
        let timeout = hook.as_ref().and_then(|hook| hook.timeout);
        MIN_HOOK_TIMEOUT.validate(timeout).map_err(|error| error.nested_in(field))?;
    }
    Ok(())
}

/// An environment could otherwise inherit `runAsRoot`, and override the `hostUsers: false` that made it safe.
fn validate_pod_template(template: &PodTemplate) -> Result<(), ValidationError> {
    if template.runs_as_root() && template.runtime_class_name.is_none() && template.host_users != Some(false) {
        let message = "runAsRoot needs hostUsers: false or a runtimeClassName such as gVisor's";
        return Err(ValidationError::new("runAsRoot", message));
    }
    Ok(())
}

fn validate_peer(peer: &Peer) -> Result<(), ValidationError> {
    if peer.cidr.is_some() == (peer.namespace_selector.is_some() || peer.pod_selector.is_some()) {
        return Err(ValidationError::new("cidr", "give either cidr, or namespaceSelector and/or podSelector"));
    }
    match &peer.cidr {
        Some(cidr) if cidr.parse::<IpNet>().is_err() => {
            Err(ValidationError::new("cidr", format!("{cidr:?} is not a CIDR range, such as 10.1.2.3/32")))
        }
        _ => Ok(()),
    }
}
