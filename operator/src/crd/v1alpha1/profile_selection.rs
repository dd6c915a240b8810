//! Selects a session's profile, and applies a profile to the environment's spec.

use std::collections::BTreeMap;

use serde_json::json;

use super::{environment::EnvironmentSpec, merge::merge_values, profile::Profile};
use crate::crd::labels::label;

const DEFAULT_PROFILE_KEY: &str = "sandbox_profile";

/// A session's metadata names a profile that the environment does not have.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("the session's {metadata_key} is {requested:?}, and the environment's profiles are {}", available.join(", "))]
pub struct UnknownProfileError {
    metadata_key: String,
    requested: String,
    available: Vec<String>,
}

impl EnvironmentSpec {
    /// Returns the profile that the session's `metadata` names, or else the first one that lists `agent_id`.
    pub fn select_profile(
        &self,
        metadata: &BTreeMap<String, String>,
        agent_id: Option<&str>,
    ) -> Result<Option<&Profile>, UnknownProfileError> {
        let metadata_key = self.profile_key.as_deref().unwrap_or(DEFAULT_PROFILE_KEY);
        let Some(requested) = metadata.get(metadata_key).map(|name| name.trim()).filter(|name| !name.is_empty()) else {
            let lists_agent =
                |profile: &&Profile| profile.agent_ids.iter().flatten().any(|id| Some(id.as_str()) == agent_id);
            return Ok(self.profiles.iter().find(lists_agent));
        };
        self.profiles.iter().find(|profile| profile.name == requested).map(Some).ok_or_else(|| UnknownProfileError {
            metadata_key: metadata_key.into(),
            requested: requested.into(),
            available: self.profiles.iter().map(|profile| profile.name.clone()).collect(),
        })
    }

    /// Returns the spec that applies to the sessions of `profile`.
    pub fn with_profile(&self, profile: &Profile) -> Self {
        let overlay = json!({
            "image": profile.image,
            "podTemplate": {
                "labels": {label::PROFILE: profile.name},
                "nodeSelector": profile.node_selector,
                "affinity": profile.affinity,
                "tolerations": profile.tolerations,
            },
        });
        let mut spec: Self = serde_json::from_value(merge_values(json!(self), overlay))
            .expect("a profile's fields have the same types as the spec's");
        if profile.resources.is_some() {
            // Resources are replaced and not merged: a profile's request could exceed the environment's limit.
            spec.pod_template.get_or_insert_default().resources.clone_from(&profile.resources);
        }
        spec.warm_pool = profile.warm_pool;
        spec
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_spec() -> EnvironmentSpec {
        let spec = json!({
            "environmentId": "env_1",
            "environmentKeySecretRef": {"name": "key"},
            "image": "small",
            "warmPool": {"size": 2},
            "podTemplate": {"nodeSelector": {"pool": "a", "zone": "1"}, "resources": {"limits": {"memory": "1Gi"}}},
            "profiles": [
                {"name": "big", "resources": {"requests": {"memory": "8Gi"}}, "nodeSelector": {"pool": "b"}},
                {"name": "data", "agentIds": ["agent_1"], "image": "pandas"},
            ],
        });
        serde_json::from_value(spec).unwrap()
    }

    #[test]
    fn metadata_takes_precedence_over_the_agent_and_an_unknown_name_is_an_error() {
        let select_name = |requested: &str, agent_id| {
            let metadata = [(DEFAULT_PROFILE_KEY.to_owned(), requested.to_owned())].into();
            build_spec()
                .select_profile(&metadata, Some(agent_id))
                .map(|found| found.map(|profile| profile.name.clone()))
        };
        assert_eq!(select_name("big\n", "agent_1"), Ok(Some("big".into())));
        assert_eq!(select_name("", "agent_1"), Ok(Some("data".into())));
        assert_eq!(select_name("", "agent_2"), Ok(None));
        let message = select_name("Big", "agent_1").unwrap_err().to_string();
        assert!(message.ends_with("\"Big\", and the environment's profiles are big, data"), "{message}");
    }

    #[test]
    fn a_profile_changes_only_the_fields_that_it_sets() {
        let spec = build_spec();
        let resolved = json!(spec.with_profile(&spec.profiles[0]));
        assert_eq!(resolved["image"], "small");
        assert_eq!(resolved["podTemplate"]["nodeSelector"], json!({"pool": "b", "zone": "1"}));
        assert_eq!(resolved["podTemplate"]["resources"], json!({"requests": {"memory": "8Gi"}}));
        assert!(resolved["warmPool"].is_null());
    }
}
