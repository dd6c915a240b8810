//! The operator's `environmentDefaults`: a partial spec that every environment inherits.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{environment::EnvironmentSpec, merge::merge_values, workspace::WorkspaceKind};

/// A partial [`EnvironmentSpec`] in which every field can be inherited.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Value")]
pub struct EnvironmentDefaults(Value);

impl EnvironmentDefaults {
    /// Returns `spec` merged over these defaults.
    pub fn apply_to(&self, spec: &EnvironmentSpec) -> EnvironmentSpec {
        // A list item is replaced whole and never merged, so each part is as valid as it was in its own layer.
        let mut merged: EnvironmentSpec = serde_json::from_value(merge_values(self.0.clone(), json!(spec)))
            .expect("both layers deserialize as a spec");
        remove_conflicting_defaults(&mut merged, spec);
        merged
    }
}

/// Changes each inherited value in `merged` that contradicts another field of the resource's own `spec`.
fn remove_conflicting_defaults(merged: &mut EnvironmentSpec, spec: &EnvironmentSpec) {
    // A resource that names a StorageClass expects a PVC. An inherited `Ephemeral` would delete its files.
    if spec.workspace.kind.is_none() && spec.workspace.storage_class_name.is_some() {
        merged.workspace.kind = Some(WorkspaceKind::Persistent);
    }
    if let Some(max_size) = spec.warm_pool.and_then(|pool| pool.max_size)
        && let Some(pool) = &mut merged.warm_pool
    {
        pool.size = pool.size.map(|size| size.min(max_size));
    }
    // Defaults such as `hooks.image` are for the environments that have a hook. The others need no hooks container.
    merged.hooks.take_if(|hooks| hooks.setup.is_none() && hooks.after_run.is_none());
}

impl TryFrom<Value> for EnvironmentDefaults {
    type Error = String;

    fn try_from(mut defaults: Value) -> Result<Self, String> {
        remove_null_fields(&mut defaults);
        let round_trip = |spec: Value| match serde_path_to_error::deserialize::<_, EnvironmentSpec>(spec) {
            Ok(spec) => Ok(json!(spec)),
            Err(error) => Err(format!("environmentDefaults: {error}")),
        };
        let minimal = round_trip(json!({"environmentId": "id", "environmentKeySecretRef": {"name": "key"}}))?;
        let parsed = round_trip(merge_values(minimal.clone(), defaults.clone()))?;
        check_inheritable(&defaults, &parsed, &minimal, "environmentDefaults")?;
        Ok(Self(defaults))
    }
}

/// `null` is how a Helm user unsets a value.
fn remove_null_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_null_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_null_fields),
        _ => {}
    }
}

/// Rejects a default that could never take effect. The three values are those at `path`:
///
/// - `default` in the operator's configuration.
/// - `parsed` after a round trip through [`EnvironmentSpec`], which drops unknown fields.
/// - `minimal` in a spec with only the required fields. A field that is set there is set in every environment.
fn check_inheritable(default: &Value, parsed: &Value, minimal: &Value, path: &str) -> Result<(), String> {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    match default {
        Value::Object(fields) => fields.iter().try_for_each(|(name, value)| {
            check_inheritable(value, &parsed[name], &minimal[name], &format!("{path}.{name}"))
        }),
        _ if is_empty(default) => Ok(()),
        _ if !is_empty(minimal) => Err(format!("{path} cannot be inherited, because every environment sets it")),
        _ if parsed.is_null() => Err(format!("{path} is not a field of an environment's spec")),
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_inheritable(item, &parsed[index], &Value::Null, &format!("{path}[{index}]"))
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_environment_inherits_what_it_does_not_set() {
        let defaults = json!({
            "workspace": {"storageClassName": "fast", "retention": "24h"},
            "podTemplate": {
                "runtimeClassName": "gvisor",
                "labels": {"cost-centre": "platform", "tier": "agents"},
                "env": [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}],
            },
        });
        let resource_spec = json!({
            "environmentId": "env_1",
            "environmentKeySecretRef": {"name": "key"},
            "workspace": {"storageClassName": "cheap"},
            "podTemplate": {"labels": {"cost-centre": "research"}, "env": [{"name": "B", "value": "2"}]},
        });
        let spec =
            EnvironmentDefaults::try_from(defaults).unwrap().apply_to(&serde_json::from_value(resource_spec).unwrap());
        assert_eq!(spec.workspace.storage_class_name.as_deref(), Some("cheap"));
        assert_eq!(spec.workspace.retention().as_secs(), 86_400);
        let template = &json!(spec)["podTemplate"];
        assert_eq!(template["runtimeClassName"], "gvisor");
        assert_eq!(template["labels"], json!({"cost-centre": "research", "tier": "agents"}));
        assert_eq!(template["env"], json!([{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]));
    }

    fn apply_defaults(defaults: Value, mut spec: Value) -> EnvironmentSpec {
        spec = merge_values(json!({"environmentId": "env_1", "environmentKeySecretRef": {"name": "key"}}), spec);
        EnvironmentDefaults::try_from(defaults).unwrap().apply_to(&serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn a_field_is_inherited_unless_the_environment_sets_it_even_to_its_built_in_default() {
        for (pointer, default, own_value) in [
            ("/maxIdle", json!("30s"), json!("600s")),
            ("/startDeadline", json!("60s"), json!("900s")),
            ("/suspend", json!(true), json!(false)),
            ("/environmentKeySecretRef/key", json!("token"), json!("environment-key")),
            ("/network/egress", json!("Restricted"), json!("Public")),
            ("/workspace/type", json!("Ephemeral"), json!("Persistent")),
            ("/warmPool/size", json!(2), json!(0)),
            ("/tools/logInputs", json!(true), json!(false)),
            ("/tools/allowedRoots", json!(["/data"]), json!([])),
            ("/customTools/mcpServers", json!([{"name": "a", "command": ["x"]}]), json!([])),
        ] {
            let nest_value =
                |value: &Value| pointer[1..].rsplit('/').fold(value.clone(), |inner, name| json!({name: inner}));
            for (resource_value, expected) in [(&Value::Null, &default), (&own_value, &own_value)] {
                let spec = json!(apply_defaults(nest_value(&default), nest_value(resource_value)));
                assert_eq!(spec.pointer(pointer), Some(expected), "{pointer}");
            }
        }
    }

    #[test]
    fn hook_settings_are_inherited_only_by_an_environment_that_has_a_hook() {
        let own_hook = json!({"hooks": {"setup": {"command": ["own"]}}});
        let defaults = json!({"hooks": {"image": "git"}});
        assert!(apply_defaults(defaults.clone(), json!({})).hooks.is_none());
        assert_eq!(apply_defaults(defaults, own_hook.clone()).hooks.unwrap().image.unwrap(), "git");

        let defaults = json!({"hooks": {"setup": {"command": ["default"], "timeout": "30s"}}});
        let setup = apply_defaults(defaults, own_hook).hooks.unwrap().setup;
        assert_eq!(json!(setup), json!({"command": ["own"], "timeout": "30s"}));
    }

    #[test]
    fn a_default_does_not_contradict_another_field_of_the_environment() {
        let spec = apply_defaults(
            json!({"workspace": {"type": "Ephemeral"}, "warmPool": {"size": 5}}),
            json!({"workspace": {"storageClassName": "fast"}, "warmPool": {"maxSize": 2}}),
        );
        assert!(spec.workspace.is_persistent());
        assert_eq!(spec.warm_pool.unwrap().size(), 2);
    }

    #[test]
    fn a_null_default_is_unset() {
        let defaults = json!({"maxSessions": null, "podTemplate": {"labels": {"a": null, "b": "1"}}});
        assert_eq!(json!(apply_defaults(defaults, json!({})))["podTemplate"]["labels"], json!({"b": "1"}));
    }

    #[test]
    fn a_default_that_could_never_apply_is_rejected() {
        for (defaults, expected) in [
            (json!({"maxSessions": 5}), "maxSessions cannot be inherited"),
            (json!({"network": {"enforcement": "Unchecked"}}), "network.enforcement cannot be inherited"),
            (json!({"podTemplate": {"runtimeClass": "gvisor"}}), "podTemplate.runtimeClass is not a field"),
            (json!({"podTemplate": {"tolerations": [{"kye": "a"}]}}), "tolerations[0].kye is not a field"),
            (json!({"image": 3}), "image: invalid type: integer `3`, expected a string"),
        ] {
            let error = EnvironmentDefaults::try_from(defaults).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
