//! Deserializes an object even if one of its fields has a value that the Rust type cannot hold.
//!
//! The API server accepts such values, for example a `defaultMode` above `i32::MAX`. Ignoring the object would leave
//! its previous state in the cache, and failing would stop the list of every other object.

use std::borrow::Cow;

use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

use crate::crd::{SelfHostedEnvironment, annotation};

/// An object without its unreadable fields. If a required field is unreadable, only the metadata is left.
///
/// An unreadable field of the spec is recorded in [`annotation::PARSE_ERROR`].
#[derive(Clone, Debug)]
pub struct Decoded<K>(pub Result<K, Box<ObjectMeta>>);

impl SelfHostedEnvironment {
    /// Returns the field that could not be read, and why. The spec then lacks the top-level field that contains it.
    pub fn get_parse_error(&self) -> Option<&str> {
        self.annotations().get(annotation::PARSE_ERROR).map(String::as_str)
    }
}

impl<'de, K: Resource<DynamicType = ()> + DeserializeOwned> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut value = Value::deserialize(deserializer)?;
        remove_field(&mut value, "/metadata", "managedFields");
        remove_field(&mut value, "/metadata/annotations", annotation::PARSE_ERROR);
        // Tracking the path is slower, so it is left to the second attempt.
        Ok(Self(K::deserialize(&value).or_else(|_| decode_readable_fields(value))))
    }
}

fn decode_readable_fields<K: Resource<DynamicType = ()> + DeserializeOwned>(
    mut value: Value,
) -> Result<K, Box<ObjectMeta>> {
    let get_text = |field: &str| value["metadata"][field].as_str().map(String::from);
    let identity = Box::new(ObjectMeta {
        name: get_text("name"),
        namespace: get_text("namespace"),
        uid: get_text("uid"),
        resource_version: get_text("resourceVersion"),
        ..Default::default()
    });
    let mut spec_error = None;
    loop {
        let error = match serde_path_to_error::deserialize::<_, K>(&value) {
            Ok(mut object) => {
                if let Some(message) = spec_error {
                    object.annotations_mut().insert(annotation::PARSE_ERROR.into(), message);
                }
                return Ok(object);
            }
            Err(error) => error,
        };
        let (kind, path) = (K::kind(&()), error.path());
        tracing::warn!(%kind, namespace = identity.namespace, name = identity.name, field = %path, "cannot read a field");
        let Some((parent, field)) = select_field_to_drop(path) else { return Err(identity) };
        if parent == "/spec" {
            spec_error.get_or_insert_with(|| format!("{path} cannot be read: {}", error.inner()));
        }
        if !remove_field(&mut value, parent, field) {
            return Err(identity);
        }
    }
}

/// Returns the JSON pointer of the field's parent, and its name. A status is dropped whole, because its fields depend
/// on each other.
fn select_field_to_drop(path: &Path) -> Option<(&'static str, &str)> {
    let mut keys =
        path.iter().map(|segment| if let Segment::Map { key } = segment { Some(key.as_str()) } else { None });
    Some(match (keys.next()??, keys.next().flatten()) {
        ("spec", Some(field)) => ("/spec", field),
        ("metadata", Some(field)) => ("/metadata", field),
        (field, _) => ("", field),
    })
}

/// Returns whether the object at the JSON pointer `parent` had the field.
fn remove_field(value: &mut Value, parent: &str, field: &str) -> bool {
    value.pointer_mut(parent).and_then(|parent| parent.as_object_mut()?.remove(field)).is_some()
}

impl<K: Resource> Resource for Decoded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &Self::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.as_ref().map_or_else(|metadata| &**metadata, K::meta)
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.as_mut().map_or_else(|metadata| &mut **metadata, K::meta_mut)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::crd::SandboxSession;

    fn decode_environment(fields: Value, annotations: Value) -> Result<SelfHostedEnvironment, Box<ObjectMeta>> {
        let mut spec = json!({"environmentId": "env_1", "environmentKeySecretRef": {"name": "key"}});
        spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        Decoded::deserialize(json!({"metadata": {"name": "a", "annotations": annotations}, "spec": spec})).unwrap().0
    }

    #[test]
    fn an_unreadable_spec_field_is_dropped_and_named() {
        let volume = json!({"name": "data", "secret": {"defaultMode": u32::MAX}});
        let fields = json!({"maxSessions": 3, "podTemplate": {"volumes": [volume]}});
        let environment = decode_environment(fields, json!({})).unwrap();
        assert_eq!(environment.spec.max_sessions, 3);
        let error = environment.get_parse_error().unwrap();
        assert!(error.starts_with("spec.podTemplate.volumes[0].secret.defaultMode cannot be read"), "{error}");
    }

    #[test]
    fn a_stored_annotation_is_not_a_parse_error() {
        let environment = decode_environment(json!({}), json!({annotation::PARSE_ERROR: "forged"})).unwrap();
        assert_eq!(environment.get_parse_error(), None);
    }

    #[test]
    fn an_unreadable_required_field_leaves_only_the_metadata() {
        let metadata = decode_environment(json!({"environmentId": 1}), json!({})).unwrap_err();
        assert_eq!(metadata.name.as_deref(), Some("a"));
    }

    #[test]
    fn an_unreadable_status_is_dropped_whole() {
        let status = json!({"phase": "Running", "since": "2027-01-01T00:00:00Z", "runs": 1, "run": {"failures": -1}});
        let spec = json!({"environmentId": "env_1", "sessionId": "sesn_1"});
        let stored = json!({"metadata": {"name": "a"}, "spec": spec, "status": status});
        let session = Decoded::<SandboxSession>::deserialize(stored).unwrap().0.unwrap();
        assert!(session.status.is_none() && session.annotations().is_empty());
    }
}
